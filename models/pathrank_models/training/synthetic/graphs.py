"""Generates a random knowledge graph and requests over it."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from random import Random

from msgspec.structs import replace

from pathrank_models.config import SECONDS_PER_DAY
from pathrank_schemas.inbound import Edge, Node, Request

NODE_TYPES = ["person", "project", "system", "tool", "concept", "skill", "task"]
RELATIONS = [
    "uses", "requires", "owned_by", "blocks", "informs", "built", "depends_on", "related_to", "learned_from",
    "teaches", "knows", "assumes", "contradicts", "supersedes", "part_of", "precedes", "follows", "triggers",
    "impacts", "produces", "consumes",
]  # fmt: skip
# The epoch time at which the simulation starts.
START_TIMESTAMP = 1_750_000_000.0

# The relations of consecutive edges.
RelationPattern = tuple[str, ...]
Walk = list[Edge]

_ATTRIBUTE_PROBABILITY = 0.8
_CONVERGING_PROBABILITY = 0.35
_COMMUNITY_COUNT = 3
_OUT_DEGREE = 6


class RandomGraph:
    """A graph with integer node ids, whose nodes and edges are generated on first use.

    Each instance samples its size, its range of edge qualities, and which optional attributes its requests provide.
    """

    def __init__(self, rng: Random, *, relations: Sequence[str], node_types: Sequence[str], max_hops: int) -> None:
        self._rng = rng
        self._relations = relations
        self._node_types = node_types
        self._max_hops = max_hops

        attribute_names = (*Node.__struct_fields__, *Edge.__struct_fields__)
        self._provides_attribute = {name: rng.random() < _ATTRIBUTE_PROBABILITY for name in attribute_names}
        self._min_edge_quality = rng.choice([0.02, 0.1, 0.3, 0.5, 0.8])
        self._similarity_range = rng.choice([(0.05, 0.7), (0.2, 0.6), (0.2, 0.95), (0.5, 0.9)])
        self._max_root_count = rng.choice([1, 1, 3, 8])
        # A converging graph resembles document search: walks from several roots end at the same results, and only
        # complete walks are candidates. In other graphs, every prefix of a walk is a candidate too.
        self._is_converging = rng.random() < _CONVERGING_PROBABILITY
        self._mean_log_density = rng.uniform(1, 4)
        self._node_count = rng.choice([40, 80, 300, 2000])
        # Roots are sampled from the ids below this, and the other nodes of injected walks from the remaining ids.
        self._root_id_limit = self._node_count // 4

        self._get_node = cache(self._generate_node)
        self._get_outgoing_edges = cache(self._generate_outgoing_edges)

    def generate_request(
        self, *, agent_id: str, request_id: str, timestamp: float, injected_patterns: Sequence[RelationPattern]
    ) -> Request:
        """Return a request whose paths are random walks from a few roots, plus a walk for each injected pattern."""
        rng = self._rng
        root_count = rng.randint(1, self._max_root_count)
        roots = rng.sample(range(self._root_id_limit), root_count)
        walks = self._generate_converging_walks(roots) if self._is_converging else self._generate_diverging_walks(roots)
        walks += [self._generate_pattern_walk(roots, pattern) for pattern in injected_patterns]

        # Walks share Edge objects, which are not hashable, so they are deduplicated by identity.
        edges_by_identity = {id(edge): edge for walk in walks for edge in walk}
        edge_indexes = {identity: index for index, identity in enumerate(edges_by_identity)}
        edges = list(edges_by_identity.values())
        paths = {tuple(edge_indexes[id(edge)] for edge in walk) for walk in walks}
        if not self._is_converging:
            paths = {path[:hop_count] for path in paths for hop_count in range(1, len(path) + 1)}

        node_ids = sorted({*roots, *(int(edge.target) for edge in edges)})
        return Request(
            request_id,
            agent_id,
            session_id=request_id,
            timestamp=timestamp,
            roots=list(roots),
            nodes=[self._generate_request_node(node_id) for node_id in node_ids],
            edges=edges,
            paths=[list(path) for path in sorted(paths)],
        )

    def _generate_diverging_walks(self, roots: list[int]) -> list[Walk]:
        rng = self._rng
        walk_count = rng.randint(8, 24)
        return [self._generate_walk(rng.choice(roots), rng.randint(1, self._max_hops)) for _ in range(walk_count)]

    def _generate_converging_walks(self, roots: list[int]) -> list[Walk]:
        rng = self._rng
        walks = []
        result_count = rng.randint(10, 30)
        for result_id in rng.sample(range(self._node_count), result_count):
            connected_root_count = rng.randint(1, len(roots))
            for root in rng.sample(roots, connected_root_count):
                walk = self._generate_walk(root, rng.randrange(self._max_hops))
                last_node_id = int(walk[-1].target) if walk else root
                final_edge = self._generate_edge(last_node_id, result_id, rng.choice(self._relations))
                walks.append([*walk, final_edge])
        return walks

    def _generate_walk(self, root: int, hop_count: int) -> Walk:
        """Return a random walk from `root` that visits no node twice."""
        walk: Walk = []
        visited_ids = [root]
        for _ in range(hop_count):
            candidates = [edge for edge in self._get_outgoing_edges(visited_ids[-1]) if edge.target not in visited_ids]
            next_edge = self._rng.choice(candidates)
            walk.append(next_edge)
            visited_ids.append(int(next_edge.target))
        return walk

    def _generate_pattern_walk(self, roots: list[int], pattern: RelationPattern) -> Walk:
        """Return a walk from one of `roots` along new edges that have the relations of `pattern`."""
        root = self._rng.choice(roots)
        targets = self._rng.sample(range(self._root_id_limit, self._node_count), len(pattern))
        hops = zip(pairwise([root, *targets]), pattern, strict=True)
        return [self._generate_edge(source, target, relation) for (source, target), relation in hops]

    def _generate_outgoing_edges(self, source: int) -> list[Edge]:
        targets = self._rng.sample(range(self._node_count), _OUT_DEGREE)
        return [self._generate_edge(source, target, self._rng.choice(self._relations)) for target in targets]

    def _generate_edge(self, source: int, target: int, relation: str) -> Edge:
        rng = self._rng
        attributes = self._filter_attributes(
            confidence=round(rng.uniform(self._min_edge_quality, 1), 2),
            strength=round(rng.uniform(self._min_edge_quality, 1), 2),
            association_weight=round(rng.uniform(self._min_edge_quality, 1), 2),
            created_at=START_TIMESTAMP - round(rng.lognormvariate(4, 1.5)) * SECONDS_PER_DAY,
            traversal_count=int(rng.lognormvariate(1, 1.2)),
        )
        return replace(Edge(source, target, relation), **attributes)

    def _generate_node(self, node_id: int) -> Node:
        rng = self._rng
        attributes = self._filter_attributes(
            density=round(rng.lognormvariate(self._mean_log_density, 1.2)),
            type=rng.choice(self._node_types),
            community=rng.randrange(_COMMUNITY_COUNT),
        )
        return replace(Node(node_id), **attributes)

    def _generate_request_node(self, node_id: int) -> Node:
        """Return the node with a new similarity, which depends on the request."""
        node = self._get_node(node_id)
        similarity = round(self._rng.uniform(*self._similarity_range), 2)
        return replace(node, **self._filter_attributes(similarity=similarity))

    def _filter_attributes(self, **attributes: object) -> dict[str, object]:
        """Return only the attributes that this graph provides."""
        return {name: value for name, value in attributes.items() if self._provides_attribute[name]}
