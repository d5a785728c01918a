"""Named overrides of the ranking parameters."""

import pytest

from pathrank.settings import load_settings
from pathrank_models.pipeline import Interests
from pathrank_schemas.errors import InvalidMessage, PathrankError
from tests.support.ranking import NOW, rank_static

REQUEST = {
    "roots": ["root"],
    "nodes": [{"id": "b", "type": "decision", "features": ["x"], "published_at": NOW - 86_400}],
    "edges": [{"source": source, "target": target} for source, target in (("root", "a"), ("a", "b"), ("b", "c"))],
}


@pytest.mark.parametrize(
    "sections",
    [
        {"decay": {"default_weight": 0.3}},
        {"decay": {"fusion_alpha": 0.1, "floor": 0.4}},
        {"freshness": {"half_life_days": 0.5}},
        {"dampening": {"resolution": 3}},
        {"bounds": {"max_hops": 2}},
        {"bounds": {"limit": 1}},
        {"bounds": {"max_paths": 1}},
        {"affinity": {"max_factor": 5, "prior": 1}},
    ],
)
def test_preset_ranks_as_the_same_top_level_settings_do(sections):
    interests = Interests({"x": 2.0})
    default_ranking = rank_static(REQUEST, interests)
    presets = {"custom": sections}
    preset_ranking = rank_static(REQUEST | {"preset": "custom"}, interests, presets=presets)
    assert preset_ranking == rank_static(REQUEST, interests, **sections) != default_ranking
    assert rank_static(REQUEST, interests, presets=presets) == default_ranking


def test_preset_inherits_from_the_file_and_the_variables(tmp_path, monkeypatch):
    config_path = tmp_path / "pathrank.toml"
    config_path.write_text("[decay.weights]\na = 0.1\nb = 0.2\n[presets.news]\ndecay.weights.b = 0.9\n")
    monkeypatch.setenv("PATHRANK_DECAY_FLOOR", "0.2")
    monkeypatch.setenv("PATHRANK_PRESETS_SHOP", '{"bounds": {"limit": 3}}')
    settings = load_settings(config_path)
    news, shop = settings.presets["news"], settings.presets["shop"]
    assert (news.decay.weights, news.decay.floor, news.bounds.limit) == ({"a": 0.1, "b": 0.9}, 0.2, 20)
    assert (shop.decay, shop.bounds.limit) == (settings.decay, 3)


@pytest.mark.parametrize(
    ("override", "expected_error"),
    [
        ("affinity.half_life_days = 1", "news overrides affinity.half_life_days, which all presets share"),
        ("affinity.event_weights.click = 1", "news overrides affinity.event_weights"),
        ("affinity.mute_threshold = -1", "news overrides affinity.mute_threshold"),
        ("bounds.request_ttl_seconds = 1", "news overrides bounds.request_ttl_seconds"),
        ("limits.nodes = 1", "presets.news.limits: no such setting"),
        ("decay.flor = 0.1", "presets.news.decay.flor: no such setting"),
        ("decay.floor = 2", "presets.news.decay.floor: Input should be less than 1"),
        ("decay = 2", "presets.news.decay: Input should be a valid dictionary"),
        ("[decay]\nfloor = 2", "decay.floor: Input should be less than 1$"),
    ],
)
def test_invalid_override_names_the_setting(tmp_path, override, expected_error):
    config_path = tmp_path / "pathrank.toml"
    config_path.write_text(f"[presets.news]\n{override}")
    with pytest.raises(PathrankError, match=expected_error):
        load_settings(config_path)


def test_unknown_preset_is_rejected_with_the_known_ones():
    with pytest.raises(InvalidMessage, match="preset: 'new' is not one of news, shop"):
        rank_static({"preset": "new"}, presets={"shop": {}, "news": {}})
    with pytest.raises(InvalidMessage, match="the settings define no presets"):
        rank_static({"preset": "new"})
