"""The messages that pathrank publishes.

The class docstrings are published in the JSON Schemas: run `schemas/generate.py` after a change.
"""

from typing import Literal

from msgspec import Struct, field

# The treatment of a session in a rollout: the static scorer alone, or blended with the model.
Arm = Literal["static", "blended"]
# A session's group: `control` or `interleaved` during a rollout's live test, `holdback` or `model` after it completes.
Group = Literal["control", "interleaved", "holdback", "model"]
# The order that contributed a result to an interleaved ranking.
Team = Literal["control", "candidate"]


class Parts(Struct, gc=False):
    """The factors of a score: `score = relevance * affinity * freshness * dampening`."""

    similarity: float | None
    decay: float
    structure: float
    relevance: float
    affinity: float
    freshness: float
    dampening: float


class Explanation(Struct, gc=False):
    """The inputs that most influenced the model's score for a path."""

    dominant_edge: int
    dominant_feature: str
    community_crossing_penalty: float
    hop_count_factor: float


class Result(Struct, omit_defaults=True, gc=False):
    """One ranked node. `model_score` and `explanation` appear in the blended arm only."""

    id: str
    path: list[str]
    relations: list[str]
    score: float
    static_score: float
    parts: Parts
    model_score: float | None = None
    explanation: Explanation | None = None
    team: Team | None = None


class Stats(Struct, gc=False):
    """What was omitted or adjusted.

    `pruned_by_floor`, `too_long`, `over_bound` and `ends_at_start` count omitted paths. `other_type`,
    `excluded_by_feature`, `seen`, `explicitly_muted`, `muted` and `excluded` count omitted nodes, each under the first
    of these that applies. `displaced_by_diversity` counts the nodes that would be results without `diversity`.
    `suspended_mutes` counts the muted features that were allowed in order to reach `limit`.
    `similarity_rescaled` is true if the request's similarities were mapped into (0, 1].
    """

    pruned_by_floor: int = 0
    muted: int = 0
    excluded: int = 0
    too_long: int = 0
    over_bound: int = 0
    ends_at_start: int = 0
    suspended_mutes: int = 0
    similarity_rescaled: bool = False
    other_type: int = 0
    excluded_by_feature: int = 0
    seen: int = 0
    explicitly_muted: int = 0
    displaced_by_diversity: int = 0


class Ranking(Struct, gc=False):
    """The response to one request. If the request was rejected, `error` is set and the lists are empty."""

    request_id: str
    agent_id: str | None
    session_id: str | None = None
    arm: Arm = "static"
    rollout: str | None = None
    model: str | None = None
    blend: float | None = None
    fallback: str | None = None
    personalised: bool = True
    partial: bool = False
    error: str | None = None
    primaries: list[Result] = []
    related: list[Result] = []
    constraints: list[str] = []
    stats: Stats = field(default_factory=Stats)
    group: Group | None = None
    incumbent: str | None = None


class ShadowPath(Struct, gc=False):
    """One candidate path, with the model's `score` and the `static_score` of its end node."""

    path: list[str]
    relations: list[str]
    score: float
    static_score: float
    explanation: Explanation


class Signals(Struct, gc=False):
    """Features of a node's best path, for downstream scorers."""

    best_path_ssm_score: float
    path_hop_count: int
    min_edge_confidence: float
    community_crossings: int


class ShadowRecord(Struct, gc=False):
    """The static order and the model's order of the same candidates. If `fallback` is set, both are static."""

    request_id: str
    agent_id: str
    model: str | None
    fallback: str | None = None
    latency_ms: float | None = None
    suppressed_constraints: int = 0
    static_order: list[str] = []
    model_order: list[str] = []
    paths: list[ShadowPath] = []
    signals: dict[str, Signals] = {}
