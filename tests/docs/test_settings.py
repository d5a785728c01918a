"""docs/settings.md matches the settings classes, and settings load as that page describes."""

import re

import pytest

from docs.write_settings import PAGE_PATH, render_page
from pathrank.settings import load_settings
from pathrank_schemas.errors import PathrankError


def test_settings_page_is_up_to_date():
    page = render_page()
    assert PAGE_PATH.read_text(encoding="utf-8") == page, "run: python -m docs.write_settings"
    assert "| None |" not in page, "a setting has no description"


def test_environment_variables_override_individual_file_settings(tmp_path, monkeypatch):
    example_toml = re.search(r"```toml\n(.*?)```", render_page(), re.DOTALL)[1]
    config_path = tmp_path / "pathrank.toml"
    byte_order_mark = "\ufeff"
    config_path.write_text(byte_order_mark + example_toml)
    monkeypatch.setenv("PATHRANK_DECAY_FLOOR", "0.2")
    monkeypatch.setenv("PATHRANK_KAFKA_SASL_PASSWORD", "007")
    settings = load_settings(config_path)
    assert settings.decay.floor == 0.2
    assert settings.decay.weights == {"part_of": 0.9}
    assert settings.kafka.servers == "broker-1:9092,broker-2:9092"
    assert settings.kafka.sasl_password.get_secret_value() == "007"


@pytest.mark.parametrize(
    ("toml_text", "expected_message"),
    [
        ("[decay]\nflor = 0.1", "decay.flor: no such setting"),
        ("[decay.weights]\nuses = 0", "decay.weights.uses: Input should be greater than 0"),
        ("[limits]\nnodes = 0", "limits.nodes: Input should be greater than or equal to 1"),
        ("[limits]\nnode = 5", "limits.node: no such setting"),
        ("[affinity]\nmute_threshold = -4", "would never mute"),
        ("[kafka]\nsecurity_protocol = 'SASL_SSL'", "needs sasl_username"),
        ("[decay", "cannot read the settings"),
    ],
)
def test_invalid_setting_raises_descriptive_error(tmp_path, toml_text, expected_message):
    config_path = tmp_path / "pathrank.toml"
    config_path.write_text(toml_text)
    with pytest.raises(PathrankError, match=expected_message):
        load_settings(config_path)
