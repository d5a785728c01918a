"""Runs docs/graphrag.md against an api worker and Ladybug."""

from tests.docs.test_examples import REPOSITORY_ROOT, assert_output_contains, find_code_blocks


def test_guide_is_under_30_lines_and_prints_expected_output(api, monkeypatch, capsys):
    monkeypatch.chdir(REPOSITORY_ROOT)
    monkeypatch.setenv("PATHRANK_API_TOKEN", api.token)
    blocks = list(find_code_blocks("docs/graphrag.md", ["python"], api))
    assert len(blocks[0][1].splitlines()) < 30
    namespace = {}
    for _, code, expected_output in blocks:
        exec(compile(code, "docs/graphrag.md", "exec"), namespace)
        assert_output_contains(capsys.readouterr().out, expected_output)
