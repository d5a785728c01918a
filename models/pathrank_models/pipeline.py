"""The ranking pipeline. The workers, the offline ranker, file validation and training all rank through this module.

1. `parse_request` or `parse_message` validates the request, resolves its preset and builds its graph.
2. `find_candidate_paths` takes the request's explicit paths, or expands its roots.
3. `compute_base_scores` computes relevance, freshness and dampening.
4. `personalize_scores` applies the agent's affinity and the filters, sorts the candidates and selects the results.
5. `blend_scores` blends the static scores with a model's prediction, if there is one, and selects again.
6. `build_ranking` and `build_shadow_record` build the responses; `build_error_ranking` builds one for a rejection.

`score_request` runs steps 1 to 4, and `build_ranking` runs steps 5 and 6. The rank worker calls steps 1 to 4
individually: step 1 determines what to read from Redis, and steps 2 and 3 run while that read is in flight.

Only steps 1 and 2 reject a request, by raising InvalidMessage. No step does I/O or runs a model: the caller supplies
the agent's `Interests` and the model's `Prediction`.
"""

from pathrank_models.blending import BlendedScores, blend_scores
from pathrank_models.config import ScoringConfig
from pathrank_models.graph.parsed_request import ParsedRequest
from pathrank_models.graph.traversal import Traversal, estimate_max_paths, find_candidate_paths
from pathrank_models.parsing import parse_message, parse_request
from pathrank_models.prediction import Prediction
from pathrank_models.profile.affinity import Interests
from pathrank_models.profile.in_memory_store import InMemoryProfileStore
from pathrank_models.responses import (
    build_blended_ranking,
    build_error_ranking,
    build_shadow_record,
    build_static_ranking,
)
from pathrank_models.scoring.base_scores import BaseScores, compute_base_scores
from pathrank_models.scoring.personalization import ScoredRequest, personalize_scores
from pathrank_schemas.inbound import Request
from pathrank_schemas.outbound import Ranking

__all__ = [
    "BaseScores",
    "BlendedScores",
    "Interests",
    "ParsedRequest",
    "Prediction",
    "ScoredRequest",
    "Traversal",
    "blend_scores",
    "build_error_ranking",
    "build_ranking",
    "build_shadow_record",
    "compute_base_scores",
    "estimate_max_paths",
    "find_candidate_paths",
    "parse_message",
    "parse_request",
    "personalize_scores",
    "score_request",
    "validate_request",
]


def score_request(
    request: Request, config: ScoringConfig, *, now: float | None, profile_store: InMemoryProfileStore | None = None
) -> ScoredRequest:
    """Compute the static scores of a decoded request.

    `now` is the current time in epoch seconds, or None to replay a recorded request. `profile_store` holds the profile
    of the request's agent; without it, the scores are not personalized. Raises InvalidMessage.
    """
    parsed = parse_request(request, config, now)
    base_scores = compute_base_scores(find_candidate_paths(parsed))
    interests = Interests()
    if profile_store is not None:
        graph = parsed.graph
        interests = profile_store.get_interests(
            set(graph.features.names), graph.node_ids, parsed.timestamp, parsed.seen_kinds
        )
    return personalize_scores(base_scores, interests)


def build_ranking(scored: ScoredRequest, prediction: Prediction | None = None, blend_weight: float = 1.0) -> Ranking:
    """Return the static ranking or, given a `prediction`, the ranking in which the model has `blend_weight`.

    The fields that describe how the request was served, such as `arm` and `model`, are left for the caller to set.
    """
    if prediction is None:
        return build_static_ranking(scored)
    blended = blend_scores(scored, prediction, blend_weight)
    return build_blended_ranking(scored, prediction, blended)


def validate_request(request: Request, config: ScoringConfig, now: float | None) -> None:
    """Raise InvalidMessage if `score_request` would reject `request`, without computing any scores."""
    find_candidate_paths(parse_request(request, config, now))
