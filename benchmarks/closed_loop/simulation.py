"""Drives a workload through a deployment, and measures what was served against the true labels."""

from collections.abc import Sequence
from random import Random
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.closed_loop.deployment import SCORING_CONFIG, Deployment
from benchmarks.closed_loop.users import User
from benchmarks.closed_loop.workload import SHOWN_COUNT, Query, Workload
from pathrank_models.evaluation.examples import LabeledExample, rank_examples, score_without_profile
from pathrank_models.pipeline import ScoredRequest
from pathrank_models.ssm.artifact import ModelArtifact

_START_TIMESTAMP = 1_700_100_000.0
_SECONDS_PER_REQUEST = 1.0
_REQUESTS_PER_CONTROL_ITERATION = 50
_WINDOW_COUNT = 10


class _Quality(NamedTuple):
    """The true quality of the shown results of one request."""

    reciprocal_rank: float
    relevant_count: int


class _Observation(NamedTuple):
    served: _Quality
    static: _Quality
    is_model_served: bool
    # Whether a completed rollout was live when the request was served.
    is_after_completion: bool


def run_simulation(workload: Workload, user: User, request_count: int, seed: int) -> dict:
    """Serve `request_count` requests, which `user` rates, and return the report."""
    rng = Random(seed)
    deployment = Deployment(seed)
    observations = []
    for index in range(request_count):
        query = workload.draw_query()
        agent_number = index if workload.agent_count is None else rng.randrange(workload.agent_count)
        request = replace(
            query.request,
            request_id=f"request-{index}",
            agent_id=f"agent-{agent_number}",
            session_id=f"session-{index}",
            timestamp=_START_TIMESTAMP + index * _SECONDS_PER_REQUEST,
            limit=SHOWN_COUNT,
        )
        scored = score_without_profile(request, SCORING_CONFIG)
        ranking = deployment.serve_request(scored)
        shown_ids = [result.id for result in ranking.related]
        ratings = user([item_id in query.relevant_ids for item_id in shown_ids], rng)
        deployment.record_ratings(scored, ranking, ratings)
        observations.append(
            _Observation(
                served=_measure_quality(shown_ids, query),
                static=_measure_quality(_get_related_ids(scored), query),
                is_model_served=ranking.arm != "static",
                is_after_completion=deployment.live_model is not None,
            )
        )
        # A model that is trained after the last request could serve none.
        if (index + 1) % _REQUESTS_PER_CONTROL_ITERATION == 0 and index + 1 < request_count:
            deployment.run_control_iteration()
    return _build_report(deployment, observations, workload.test_queries)


def _build_report(deployment: Deployment, observations: list[_Observation], test_queries: Sequence[Query]) -> dict:
    test_examples = [
        LabeledExample.from_feedback(
            score_without_profile(query.request, SCORING_CONFIG), path_memory=None, feedback=[]
        )
        for query in test_queries
    ]

    def measure_on_test_queries(model: ModelArtifact | None) -> dict[str, float]:
        rankings = rank_examples(test_examples, model)
        qualities = [
            _measure_quality(_get_related_ids(example.scored)[ranked.order], query)
            for example, ranked, query in zip(test_examples, rankings, test_queries, strict=True)
        ]
        return _average_qualities(qualities, "test")

    window_size = max(len(observations) // _WINDOW_COUNT, 1)
    windows = []
    for end in reversed(range(len(observations), 0, -window_size)):
        window = observations[max(end - window_size, 0) : end]
        windows.append(
            {"requests": end}
            | _average_qualities([observation.served for observation in window], "served")
            | _average_qualities([observation.static for observation in window], "static")
            | {"model_share": fmean(observation.is_model_served for observation in window)}
        )
    served_by_model = [observation.is_model_served for observation in observations if observation.is_after_completion]
    return {
        "windows": windows,
        "static": measure_on_test_queries(None),
        "models": {version: measure_on_test_queries(model) for version, model in deployment.models.items()},
        "live_model": deployment.live_model and deployment.live_model.card.version,
        "rollouts_completed": sum(event["action"] == "complete" for event in deployment.events),
        "model_share_after_completion": fmean(served_by_model) if served_by_model else None,
        "training_cpu_seconds": round(deployment.training_seconds),
        "events": deployment.events,
    }


def _get_related_ids(scored: ScoredRequest) -> Sequence[str]:
    return scored.graph.node_id_array[scored.related]


def _measure_quality(ranked_ids: Sequence[str], query: Query) -> _Quality:
    ranks = [rank for rank, item_id in enumerate(ranked_ids[:SHOWN_COUNT], 1) if item_id in query.relevant_ids]
    return _Quality(reciprocal_rank=1 / ranks[0] if ranks else 0.0, relevant_count=len(ranks))


def _average_qualities(qualities: list[_Quality], prefix: str) -> dict[str, float]:
    reciprocal_ranks, relevant_counts = zip(*qualities, strict=True)
    return {f"{prefix}_mrr": fmean(reciprocal_ranks), f"{prefix}_relevant": fmean(relevant_counts)}
