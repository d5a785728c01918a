"""What the serving process hands to the shadow process for one request, and its serialization."""

import pickle
from collections.abc import Sequence
from functools import cached_property
from types import NoneType
from typing import Any

from msgspec import Struct

from pathrank.serving.predictor import InferenceResult
from pathrank.serving.subprocesses.frames import serialize_message
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileSnapshot
from pathrank_models.config import RankingConfig
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_models.pipeline import ScoredRequest

_CACHED_GRAPH_ATTRIBUTES = [name for name, member in vars(RequestGraph).items() if isinstance(member, cached_property)]


class ShadowJob(Struct):
    """The static scores of a served ranking, and the state that they were computed on."""

    scored: ScoredRequest
    # The clock that the request was parsed with, in epoch seconds.
    parsed_at: float
    requested_at_ms: int
    # Its `interests` may be empty, because `scored` reflects them.
    snapshot: ProfileSnapshot
    # The estimated memory that the job holds until it is serialized.
    memory_bytes: int = 0
    # The model of the agent's rollout, if there is one and it may serve the agent.
    rollout_model_version: str | None = None
    # The results that the ranking was built from. Their models do not run again.
    served_results: list[InferenceResult] = []

    def get_served_result(self, model_version: str) -> InferenceResult | None:
        """Return the result of the model `model_version` that the ranking was built from, or None."""
        return next((result for result in self.served_results if result.model_version == model_version), None)


def serialize_jobs(jobs: Sequence[ShadowJob]) -> bytes:
    """Pickle everything that `jobs` refer to, except the settings. It first deletes what only static scoring uses."""
    for job in jobs:
        _release_unused_data(job.scored)
    return serialize_message(jobs, {type(job.scored.traversal.config): _reduce_config for job in jobs})


def deserialize_jobs(data: bytes, settings: Settings) -> list[ShadowJob]:
    """Return the jobs of a `serialize_jobs` result, with read-only arrays. `settings` must equal the sender's."""
    jobs: list[ShadowJob] = pickle.loads(data)
    for job in jobs:
        traversal = job.scored.traversal
        traversal.config = settings.presets.get(traversal.request.preset or "", settings)
    return jobs


def _release_unused_data(scored: ScoredRequest) -> None:
    """Delete the unused paths and graph attributes. Their strings are about a third of the cost of pickling."""
    scored.release_unused_paths()
    graph_attributes = vars(scored.graph)
    for name in (*_CACHED_GRAPH_ATTRIBUTES, "node_index_by_id"):
        graph_attributes.pop(name, None)
    if not scored.traversal.request.diversity:
        graph_attributes.pop("features", None)


def _reduce_config(_config: RankingConfig) -> tuple[Any, ...]:
    return NoneType, ()
