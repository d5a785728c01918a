"""Reads the paths in a result of the neo4j driver or of Ladybug, without importing either."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from pathrank_schemas.errors import InvalidMessage, format_excerpt

# The columns of a row that apply to the end node of its path.
_SCORE_COLUMNS = ("similarity", "distance")
# Converts an internal id of Ladybug, which is a dictionary, to a hashable value.
_get_ladybug_key = itemgetter("table", "offset")


class Entity(NamedTuple):
    """A node or a relationship."""

    # The sorted labels of a node, or the type of a relationship.
    labels: Sequence[str]
    properties: Mapping[str, Any]


class CypherResult:
    """The distinct nodes, relationships and paths of a query's result, in order of first occurrence.

    The databases' internal ids identify a node or a relationship within the result. They are not stable over time, so
    they do not leave this class.
    """

    def __init__(self, result: Any) -> None:
        """Read `result`: one path, or an iterable of paths or of rows that contain paths. Raises InvalidMessage."""
        self.nodes: list[Entity] = []
        self.relationships: list[Entity] = []
        # The indexes of the source node and the target node of each relationship.
        self.endpoints: list[tuple[int, int]] = []
        # Each path is the index of its start node and those of its relationships. The dictionary is an ordered set.
        self.paths: dict[tuple[int, tuple[int, ...]], None] = {}
        self.has_reversed_hop = False
        # The node index, the column name and the value of each score in the rows.
        self.scores: list[tuple[int, str, Any]] = []
        self._node_indexes: dict[Hashable, int] = {}
        self._relationship_indexes: dict[Hashable, int] = {}
        for row_index, row in enumerate(_iterate_rows(result)):
            self._add_row(row, row_index)

    def _add_row(self, row: Any, row_index: int) -> None:
        is_path = row is None or _is_path(row)
        has_column_names = not is_path and hasattr(row, "keys")
        paths = [row] if is_path else _find_paths(row.values() if has_column_names else row)
        if not paths:
            raise InvalidMessage(
                f"paths[{row_index}]",
                f"{format_excerpt(row)} contains no path: return `p` from `MATCH p = ...`, and pass the driver's "
                "result itself, since Neo4j's `data()` discards the labels and the directions",
            )
        for path in paths:
            if path is None:
                continue
            end_node = self._add_ladybug_path(path, row_index) if type(path) is dict else self._add_neo4j_path(path)
            if has_column_names:
                for column in _SCORE_COLUMNS:
                    if (score := row.get(column)) is not None:
                        self.scores.append((end_node, column, score))

    def _add_neo4j_path(self, path: Any) -> int:
        """Add a `neo4j.graph.Path`, and return the index of its end node."""
        start_node = self._add_neo4j_node(path.start_node)
        relationships = []
        for relationship in path.relationships:
            index = self._relationship_indexes.get(relationship.element_id)
            if index is None:
                source, target = map(self._add_neo4j_node, relationship.nodes)
                entity = Entity((relationship.type,), relationship)
                index = self._add_relationship(relationship.element_id, entity, source, target)
            relationships.append(index)
        return self._add_path(start_node, relationships)

    def _add_neo4j_node(self, node: Any) -> int:
        index = self._node_indexes.get(node.element_id)
        return self._add_node(node.element_id, Entity(sorted(node.labels), node)) if index is None else index

    def _add_ladybug_path(self, path: dict[str, Any], row_index: int) -> int:
        """Add a dictionary with `_NODES` and `_RELS`, and return the index of its end node.

        The nodes do not alternate with the relationships: a segment of length 0 lists its node twice.
        """
        nodes = path["_NODES"]
        if len(nodes) <= len(path["_RELS"]):
            reason = "is a recursive relationship, which lacks its end nodes: return the path"
            raise InvalidMessage(f"paths[{row_index}]", reason)
        node_indexes = self._node_indexes
        for node in nodes:
            if (key := _get_ladybug_key(node["_ID"])) not in node_indexes:
                self._add_node(key, Entity((node["_LABEL"],), node))
        relationships = []
        for relationship in path["_RELS"]:
            key = _get_ladybug_key(relationship["_ID"])
            index = self._relationship_indexes.get(key)
            if index is None:
                source = node_indexes[_get_ladybug_key(relationship["_SRC"])]
                target = node_indexes[_get_ladybug_key(relationship["_DST"])]
                index = self._add_relationship(key, Entity((relationship["_LABEL"],), relationship), source, target)
            relationships.append(index)
        return self._add_path(node_indexes[_get_ladybug_key(nodes[0]["_ID"])], relationships)

    def _add_node(self, key: Hashable, node: Entity) -> int:
        index = self._node_indexes[key] = len(self.nodes)
        self.nodes.append(node)
        return index

    def _add_relationship(self, key: Hashable, relationship: Entity, source: int, target: int) -> int:
        index = self._relationship_indexes[key] = len(self.relationships)
        self.relationships.append(relationship)
        self.endpoints.append((source, target))
        return index

    def _add_path(self, start_node: int, relationships: list[int]) -> int:
        """Add a path unless it is a duplicate, and return the index of its end node."""
        self.paths[start_node, tuple(relationships)] = None
        node = start_node
        for index in relationships:
            source, target = self.endpoints[index]
            if source == node:
                node = target
            else:
                node = source
                self.has_reversed_hop = True
        return node


def _iterate_rows(result: Any) -> Iterable[Any]:
    if _is_path(result) or isinstance(result, Mapping):
        return [result]
    # The `EagerResult` of neo4j's `execute_query` is a tuple of the records, the summary and the keys.
    if hasattr(result, "records"):
        return list(result.records)
    # The rows of a Ladybug `QueryResult` are lists by default, without the column names.
    if hasattr(result, "get_column_names"):
        column_names = result.get_column_names()
        return (row if type(row) is dict else dict(zip(column_names, row, strict=True)) for row in result)
    if isinstance(result, str | bytes) or not isinstance(result, Iterable):
        raise InvalidMessage("paths", f"{format_excerpt(result)} is not a query result, or a list of paths or rows")
    return result


def _find_paths(values: Any) -> list[Any]:
    """Return the paths among a row's `values`, also those that `collect` lists, and None for a null or empty list."""
    paths = []
    for value in values if hasattr(values, "__iter__") else ():
        if value is None or _is_path(value):
            paths.append(value)
        elif type(value) is list:
            paths += filter(_is_path, value) if value else [None]
    return paths


def _is_path(value: Any) -> bool:
    return "_RELS" in value if type(value) is dict else hasattr(value, "relationships")
