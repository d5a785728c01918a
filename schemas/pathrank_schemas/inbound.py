"""The messages that applications send. A `null` field is the same as an absent one, and unknown fields are ignored.

The class docstrings and field descriptions are published in the JSON Schemas: run `schemas/generate.py` after a change.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_HOPS = 5
# The type of a node or an edge that has none.
UNKNOWN = "unknown"
# The built-in event types. The setting `affinity.event_weights` adds custom ones.
EVENT_TYPES = (
    "open",
    "save",
    "share",
    "dislike",
    "unsave",
    "unshare",
    "undislike",
    "forget",
    "mute",
    "unmute",
    "merge",
)
REVERSAL_PREFIX = "un"
# Matches the name of a custom event type, or of its reversal.
EVENT_TYPE_PATTERN = "[a-z][a-z0-9_]{0,63}"
MAX_CUSTOM_EVENT_TYPES = 32
# How far a number may be outside its range, as the rounding errors of 32-bit floats leave it. It is then clamped.
RANGE_TOLERANCE = 1e-4

# These types describe a decoded message. lenient.py converts other accepted forms to them.
# An integer id is the same id as its decimal string.
Id = Annotated[str, Meta(min_length=1)] | int
Time = float | Annotated[str, Meta(min_length=1)]
UnitFloat = Annotated[float, Meta(ge=0, le=1)]
SignedUnitFloat = Annotated[float, Meta(ge=-1, le=1)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]
NonNegativeInt = Annotated[int, Meta(ge=0, lt=2**31)]
FeatureScale = Annotated[float, Meta(gt=0, le=1)]
Features = list[str] | dict[str, FeatureScale | None]
EdgeIndexes = Annotated[list[NonNegativeInt], Meta(min_length=1)]
HopCount = Annotated[int, Meta(ge=0, le=MAX_HOPS)]
WalkStrategy = Literal["first", "strongest"]
Direction = Literal["out", "in", "both"]


def _describe(description: str) -> Meta:
    return Meta(description=description)


AgentId = Annotated[Id, _describe("The user or AI agent. All state is scoped by this id.")]
EventTime = Annotated[
    Time | None,
    _describe("RFC 3339, or epoch seconds or milliseconds. Default: the Kafka record's time. Required in a file."),
]


class Event(Struct, omit_defaults=True, gc=False):
    """An interaction of an agent with an item, an explicit mute, a merge of two agents, or an erasure."""

    agent_id: AgentId
    type: Annotated[
        str,
        Meta(
            description="A built-in type, a type in the workers' `affinity.event_weights`, or `un` and such a type. "
            "Workers ignore case and surrounding spaces.",
            extra_json_schema={"examples": list(EVENT_TYPES)},
        ),
    ]
    item_id: Annotated[
        Id | None,
        _describe("The item's node id. Required, except that forget, merge and a mute of `features` must have none."),
    ] = None
    timestamp: EventTime = None
    features: Annotated[Features | None, _describe("The item's features: a list of names, or scales by name.")] = None
    request_id: Annotated[
        str | int | None,
        _describe("The ranking that served the item. Unless this is empty, the event also counts as feedback on it."),
    ] = None
    # Other events may have a field of this name for the caller's own purposes, so only a merge validates it.
    source_id: Annotated[Any, _describe("For merge: the id of the agent whose history moves to `agent_id`.")] = None


class Feedback(Struct, omit_defaults=True, gc=False):
    """A `rating` of one result, named by `item_id` or by `path` and `relations`; or the ids that were `shown`."""

    agent_id: AgentId
    request_id: Annotated[Id, _describe("The request that the result was served for.")]
    path: Annotated[
        Annotated[list[Id], Meta(min_length=1, max_length=MAX_HOPS + 1)] | None,
        _describe("The node ids of the path. The path of a primary has one id."),
    ] = None
    rating: Annotated[
        SignedUnitFloat | None, _describe("From -1 (harmful) to 1 (useful). A result's latest rating applies.")
    ] = None
    relations: Annotated[list[str] | None, _describe("The type of each edge: one entry fewer than `path`.")] = None
    timestamp: EventTime = None
    item_id: Annotated[Id | None, _describe("The id of the rated result, in place of `path`.")] = None
    shown: Annotated[list[Id] | None, _describe("The ids that were displayed, in order. It takes no `rating`.")] = None


class Node(Struct, omit_defaults=True, gc=False):
    """A node of the caller's graph."""

    id: Annotated[Id, _describe("Equal to the `item_id` of the events about this node.")]
    type: Annotated[str | None, _describe("A model input. The type `decision` is boosted like a constraint.")] = None
    similarity: Annotated[
        float | None,
        _describe(
            "The similarity to the query. If any of a request is outside [-1, 1.05], all are mapped into (0, 1]."
        ),
    ] = None
    features: Annotated[Features | None, _describe("A list of names, or scales by name, as in events.")] = None
    published_at: Annotated[Time | None, _describe("The publication time. A recent node is boosted.")] = None
    text: Annotated[str | None, _describe("Compared with `query`, and searched for a date.")] = None
    community: Annotated[str | int | None, _describe("The node's cluster. Crossing clusters is a model input.")] = None
    density: Annotated[NonNegativeFloat | None, _describe("How densely the node is connected. A model input.")] = None
    mentions: Annotated[
        NonNegativeFloat | None, _describe("The mention count. The most mentioned nodes of a request are its hubs.")
    ] = None
    constraint: Annotated[
        bool | None, _describe("If true, the node is listed in `constraints` whenever it is reachable.")
    ] = None
    signals: Annotated[dict[str, float | None] | None, _describe("The caller's scores by name. Model inputs.")] = None
    distance: Annotated[
        float | None, _describe("The node's distance from the query, such as L2 or cosine, in place of `similarity`.")
    ] = None


class Edge(Struct, omit_defaults=True, gc=False):
    """A directed edge of the caller's graph."""

    source: Annotated[Id, _describe("The id of the source node, which need not be in `nodes`.")]
    target: Annotated[Id, _describe("The id of the target node, which need not be in `nodes`.")]
    type: Annotated[str | None, _describe("The relation, which selects the decay weight. Default: unknown.")] = None
    confidence: Annotated[
        UnitFloat | None, _describe("The lowest confidence on a path multiplies its score. Default: 1.")
    ] = None
    strength: Annotated[UnitFloat | None, _describe("Multiplies a path's score. Default: 1.")] = None
    association_weight: Annotated[
        SignedUnitFloat | None,
        _describe("Normalized pointwise mutual information (NPMI). Multiplies a path's score. Default: 1."),
    ] = None
    created_at: Annotated[Time | None, _describe("The creation time. The edge's age is a model input.")] = None
    traversal_count: Annotated[
        NonNegativeFloat | None, _describe("How often the edge has been followed. A model input.")
    ] = None
    signals: Annotated[
        dict[str, float | None] | None, _describe("The caller's scores for this hop, by name. Model inputs.")
    ] = None


class Request(Struct, omit_defaults=True, gc=False):
    """The candidates to rank: `paths` over `edges`, `roots` to expand over `edges`, or a flat list of `nodes`."""

    request_id: Annotated[Id, _describe("Identifies the ranking, together with `agent_id`. Do not reuse it.")]
    agent_id: AgentId
    session_id: Annotated[Id | None, _describe("In a rollout, all requests of a session get the same arm.")] = None
    timestamp: Annotated[Time | None, _describe("The time at which decay is evaluated. Default: now.")] = None
    query: Annotated[str | None, _describe("The agent's query, which is compared with each node's `text`.")] = None
    query_embedding: Annotated[
        list[float] | None, _describe("An input of a model that was trained on embeddings of the same size.")
    ] = None
    roots: Annotated[list[Id] | None, _describe("The start nodes of the expansion, ranked as `primaries`.")] = None
    nodes: Annotated[list[Node] | None, _describe("The attributes of the nodes.")] = None
    edges: Annotated[list[Edge] | None, _describe("The edges to expand over, or that `paths` refers to.")] = None
    paths: Annotated[
        list[EdgeIndexes] | None,
        _describe(
            "Each path is a list of indexes into `edges`, in the order walked. "
            "With `direction` in or both, a hop may run against its edge."
        ),
    ] = None
    max_hops: Annotated[HopCount | None, _describe("The maximum path length. Default: 3, or 5 with `paths`.")] = None
    walk: Annotated[
        WalkStrategy | None, _describe("Whether expansion keeps the first path to a node (default) or the strongest.")
    ] = None
    direction: Annotated[Direction | None, _describe("The direction in which edges are followed. Default: out.")] = None
    alpha: Annotated[UnitFloat | None, _describe("The weight of similarity against structure. Default: 0.6.")] = None
    min_score: Annotated[UnitFloat | None, _describe("The similarity of a node that has none. Default: 0.")] = None
    limit: Annotated[NonNegativeInt | None, _describe("The maximum number of results per list. Default: 20.")] = None
    exclude: Annotated[list[Id] | None, _describe("Node ids to omit. Paths may still pass through them.")] = None
    path_starts: Annotated[
        list[Id] | None,
        _describe("The id of the first node of each path. With `direction` in or both, it sets the orientation."),
    ] = None
    exclude_seen: Annotated[
        list[str] | None,
        _describe("Event types. Omits the items on which the agent has an active interaction of one of these types."),
    ] = None
    exclude_features: Annotated[
        list[str] | None, _describe("Omits the nodes that have one of these features. Paths may pass through them.")
    ] = None
    result_types: Annotated[
        list[str] | None, _describe("Only nodes of these types are results. Paths may pass through the others.")
    ] = None
    diversity: Annotated[
        UnitFloat | None,
        _describe("How much a result is penalized for sharing features with the results above it. Default: 0."),
    ] = None
    preset: Annotated[str | None, _describe("The name of a `[presets.NAME]` section of the workers' settings.")] = None
