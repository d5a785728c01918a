"""The model card: a model's vocabulary, the agents that it serves, and a summary of its training."""

import math
from functools import cached_property

from msgspec import Struct

from pathrank_models.graph.normalization import normalize_name
from pathrank_models.ssm.pattern_statistics import PatternStatistics

# Increment this whenever the meaning or the layout of the model's inputs or outputs changes.
FEATURE_FORMAT = 2
# Format 1 is format 2 with the default value in each optional field of `Vocabulary`.
SUPPORTED_FEATURE_FORMATS = (1, FEATURE_FORMAT)
# The embedding row of padding, and of every node type and relation that is not in the vocabulary.
UNKNOWN_ROW = 0
# The vocabulary entry of a relation that is followed from target to source has this prefix, as in SPARQL.
REVERSED_PREFIX = "^"


# Omitting the defaults preserves the version digest of a card of format 1.
class Vocabulary(Struct, frozen=True, dict=True, omit_defaults=True):
    """What the encoding of a request depends on: the names, query terms and statistics of a model's training data.

    The rows of the embedding table are `UNKNOWN_ROW`, then the node types, then the relations.
    """

    node_types: list[str]
    relations: list[str]
    signals: list[str]
    # The length of the `query_embedding` that conditions the model, or 0 if it was trained without one.
    embedding_size: int
    edge_signals: list[str] = []
    # Whether the model reads how much of `query` the texts along a path cover.
    has_coverage: bool = False
    # The hashes of the words and word pairs of `query` that condition a model without a `query_embedding`.
    query_terms: list[int] = []
    patterns: PatternStatistics | None = None

    @cached_property
    def query_term_indexes(self) -> dict[int, int]:
        """The dimension of each query term in the query vector."""
        return {term: index for index, term in enumerate(self.query_terms)}

    @cached_property
    def node_type_rows(self) -> dict[str | None, int]:
        """The embedding row of each node type."""
        return {name: row for row, name in enumerate(self.node_types, start=UNKNOWN_ROW + 1)}

    @cached_property
    def relation_rows(self) -> dict[str | None, int]:
        """The embedding row of each relation, by its NFC name."""
        first_row = UNKNOWN_ROW + 1 + len(self.node_types)
        return {normalize_name(name): row for row, name in enumerate(self.relations, start=first_row)}

    @cached_property
    def reversed_relation_rows(self) -> dict[str | None, int]:
        """The embedding row of each relation in a reversed hop: that of its reversed entry, or else its own."""
        reversed_rows: dict[str | None, int] = {
            name.removeprefix(REVERSED_PREFIX): row
            for name, row in self.relation_rows.items()
            if name and name.startswith(REVERSED_PREFIX)
        }
        return self.relation_rows | reversed_rows

    @cached_property
    def has_reversed_relations(self) -> bool:
        """Whether the model distinguishes a reversed hop of any relation from a forward one."""
        return self.reversed_relation_rows != self.relation_rows

    @property
    def row_count(self) -> int:
        """The number of rows in the embedding table."""
        return 1 + len(self.node_types) + len(self.relations)


class ModelCard(Struct, frozen=True, kw_only=True):
    """The contents of card.json."""

    # A digest of the other fields. As they include `checksums`, it identifies all of the model's files.
    version: str = ""
    feature_format: int = FEATURE_FORMAT
    vocabulary: Vocabulary
    # The agents that the model serves, or None for all agents. With exactly one agent, it is a per-agent model.
    agents: list[str] | None = None
    # For each agent in the training data, the epoch time of its earliest feedback there.
    first_feedback_at: dict[str, float] = {}
    # Describes the training run: request counts, time range, seed and parent model.
    data: dict[str, int | float | str] = {}
    # The validation loss and the ranking metrics on the holdout set.
    metrics: dict[str, float] = {}
    # The SHA-256 digest of each of the model's other files, by file name.
    checksums: dict[str, str] = {}

    @property
    def owner(self) -> str | None:
        """The agent of a per-agent model, or None for a model that several agents share."""
        return self.agents[0] if self.agents and len(self.agents) == 1 else None

    def serves_agent(self, agent_id: str, forgotten_at: float) -> bool:
        """Return whether the model may score the requests of `agent_id`.

        `forgotten_at` is the epoch time of the agent's latest `forget` event. One at or after the agent's
        `first_feedback_at` withdraws a per-agent model. It does not withdraw a shared model.
        """
        if self.owner == agent_id:
            return forgotten_at < self.first_feedback_at.get(agent_id, math.inf)
        return self.agents is None or agent_id in self.agents
