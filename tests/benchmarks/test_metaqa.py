from random import Random

from benchmarks.metaqa.__main__ import RequestBuilder
from benchmarks.metaqa.dataset import read_graph, read_questions
from benchmarks.ranking_quality import build_complete_history


def test_request_through_a_hub_retains_the_rare_pattern_and_rates_only_the_answer(tmp_path):
    triples = [("Start", "has_genre", "Drama"), ("Start", "directed_by", "Ada")]
    triples += [("Other", "directed_by", "Ada"), ("Other", "written_by", "Bob")]
    for index in range(300):
        triples += [(f"Film {index}", "has_genre", "Drama"), (f"Film {index}", f"relation{index % 40}", f"{index}")]
    (tmp_path / "kb.txt").write_text("\n".join(map("\t".join, triples)))
    (tmp_path / "3-hop-test.txt").write_text("who wrote the films by the director of [Start]\tBob\n")

    (question,) = read_questions(tmp_path, "test", 3)
    request = RequestBuilder(read_graph(tmp_path), Random(0)).build_request(question)
    (rating,) = build_complete_history([(request, question.answers)]).feedback
    assert rating.path == ["Start", "Ada", "Other", "Bob"]
    assert rating.relations == ["directed_by", "directed_by_inverse", "written_by"]
