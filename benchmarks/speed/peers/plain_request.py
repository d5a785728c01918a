"""The plain ranker's schema for a request, which pydantic validates in one pass over the JSON."""

from itertools import pairwise
from typing import Annotated, Self

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, model_validator

Id = Annotated[str, Field(min_length=1, max_length=1024)]
UnitFloat = Annotated[float, Field(ge=0, le=1)]


class Node(BaseModel):
    id: Id
    type: str | None = None
    similarity: UnitFloat = 0.0
    features: Annotated[tuple[Id, ...], Field(max_length=256)] = ()
    published_at: float | None = None
    community: int | None = None
    density: NonNegativeFloat = 0.0
    mentions: NonNegativeFloat | None = None
    constraint: bool = False


class Edge(BaseModel):
    source: Id
    target: Id
    type: Id = "unknown"
    confidence: UnitFloat = 1.0
    strength: UnitFloat = 1.0
    association_weight: Annotated[float, Field(ge=-1, le=1)] = 1.0
    created_at: float | None = None
    traversal_count: NonNegativeFloat = 0.0


class Request(BaseModel):
    request_id: Id
    agent_id: Id
    session_id: Id | None = None
    roots: Annotated[list[Id], Field(max_length=50_000)]
    nodes: Annotated[list[Node], Field(max_length=50_000)]
    edges: Annotated[list[Edge], Field(max_length=50_000)]
    paths: Annotated[list[Annotated[list[NonNegativeInt], Field(min_length=1)]], Field(max_length=20_000)] | None = None
    max_hops: Annotated[int, Field(ge=0, le=5)] = 5
    limit: NonNegativeInt = 20
    exclude: frozenset[Id] = frozenset()

    @model_validator(mode="after")
    def validate_paths(self) -> Self:
        """Raise ValueError unless each path is a connected sequence of indexes into `edges`."""
        edges = self.edges
        for path in self.paths or ():
            if max(path) >= len(edges):
                raise ValueError(f"path {path} has an edge index that is out of range for {len(edges)} edges")
            for edge_index, next_edge_index in pairwise(path):
                if edges[edge_index].target != edges[next_edge_index].source:
                    raise ValueError(f"path {path} is not connected between edges {edge_index} and {next_edge_index}")
        return self
