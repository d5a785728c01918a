"""Size limits for one message, which bound the CPU time and memory that processing it can take."""

from dataclasses import dataclass, field

from pathrank_schemas.errors import InvalidMessage


def _define_limit(default: int, description: str) -> int:
    # `Limits` is also a section of the settings, where pydantic reads the range and description from this metadata.
    return field(default=default, metadata={"description": description, "ge": 1})


@dataclass(frozen=True)
class Limits:
    """The `limits` section of the settings. A message that exceeds any limit is rejected."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    message_bytes: int = _define_limit(4 * 1024 * 1024, "Limits the size of one message, in bytes.")
    nodes: int = _define_limit(50_000, "Limits the number of nodes in a request, and of its roots and excluded ids.")
    edges: int = _define_limit(50_000, "Limits the number of edges in a request.")
    paths: int = _define_limit(20_000, "Limits the number of entries in a request's `paths`.")
    features: int = _define_limit(256, "Limits the features of an event or node, and the signals of a node or edge.")
    id_length: int = _define_limit(1024, "Limits the length of an id, a feature name or a relation, in characters.")
    embedding: int = _define_limit(8192, "Limits the number of dimensions of a request's `query_embedding`.")

    def check_size(self, limit_name: str, field: str, size: int) -> None:
        """Raise InvalidMessage, naming `field` and the setting, if `size` exceeds the limit called `limit_name`."""
        max_size = getattr(self, limit_name)
        if size > max_size:
            raise InvalidMessage(field, f"size {size} is over the limit of {max_size} (limits.{limit_name})")
