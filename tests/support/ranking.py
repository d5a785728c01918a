"""Runs the ranking pipeline on requests that are given as dictionaries."""

import json

from pathrank_models import pipeline
from pathrank_models.config import ScoringConfig

NOW = 1_798_761_600.0


def score_static(request, interests=None, **settings):
    """Return the ScoredRequest for `request`, whose ids are optional. `settings` are sections of ScoringConfig."""
    config = ScoringConfig(**settings)
    raw = json.dumps({"request_id": "r", "agent_id": "ada", **request}).encode()
    parsed = pipeline.parse_message(raw, config, NOW)
    traversal = pipeline.find_candidate_paths(parsed)
    base_scores = pipeline.compute_base_scores(traversal)
    return pipeline.personalize_scores(base_scores, interests or pipeline.Interests())


def rank_static(request, interests=None, **settings):
    """Return the static Ranking for `request`. The parameters are those of `score_static`."""
    return pipeline.build_ranking(score_static(request, interests, **settings))
