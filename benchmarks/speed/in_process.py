"""Runs pathrank from request bytes to response bytes without Kafka or Redis, and compares responses with a peer's."""

import math
from typing import Any

import msgspec

from pathrank_models import pipeline
from pathrank_models.config import ScoringConfig
from pathrank_models.pipeline import Interests, ScoredRequest
from pathrank_models.ssm.batch import InferenceBatch, split_into_batches
from pathrank_models.ssm.card import ModelCard
from pathrank_models.ssm.inference import ModelSession, predict_batch

_CONFIG = ScoringConfig()


def score_requests(raw_requests: list[bytes], interests: Interests, now: float) -> list[ScoredRequest]:
    """Score the requests of one fetch with the default settings. Raises InvalidMessage for an invalid request."""
    parsed_requests = [pipeline.parse_message(raw_request, _CONFIG, now) for raw_request in raw_requests]
    traversals = (pipeline.find_candidate_paths(parsed) for parsed in parsed_requests)
    base_scores = [pipeline.compute_base_scores(traversal) for traversal in traversals]
    return [pipeline.personalize_scores(scores, interests) for scores in base_scores]


def compute_responses(
    raw_requests: list[bytes], interests: Interests, now: float, *, session: ModelSession, card: ModelCard
) -> list[tuple[bytes, bytes]]:
    """Return each request's ranking and shadow record as JSON, using the steps of a rank worker for one fetch."""
    scored_requests = score_requests(raw_requests, interests, now)
    rankings = [msgspec.json.encode(pipeline.build_ranking(scored)) for scored in scored_requests]

    # A rank worker runs a few requests per second unbatched, to sample model latency. One per fetch is an upper bound.
    batches = [scored_requests[:1], *split_into_batches(scored_requests[1:], lambda scored: scored)]
    shadow_records = []
    for batch in batches:
        predictions = predict_batch(session, card, InferenceBatch(batch))
        for scored, prediction in zip(batch, predictions, strict=True):
            shadow_records.append(msgspec.json.encode(pipeline.build_shadow_record(scored, "", prediction)))
    return list(zip(rankings, shadow_records, strict=True))


def assert_responses_match(actual: Any, expected: Any) -> None:
    """Assert that two decoded JSON values are equal within float32 tolerance. Extra keys in `actual` are ignored."""
    if isinstance(expected, dict):
        for key, expected_value in expected.items():
            assert_responses_match(actual[key], expected_value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_responses_match(actual_item, expected_item)
    else:
        assert actual == expected or math.isclose(actual, expected, rel_tol=1e-3, abs_tol=1e-5), (actual, expected)
