"""Reads MetaQA's graph and questions."""

import gzip
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from pathrank_schemas.inbound import Edge

HOP_COUNTS = (1, 2, 3)

# By entity and relation: the edges that leave the entity.
type Graph = dict[str, dict[str, list[Edge]]]


class Question(NamedTuple):
    # The start entity is in brackets.
    text: str
    answers: frozenset[str]

    @property
    def entity(self) -> str:
        return self.text[self.text.index("[") + 1 : self.text.rindex("]")]


def read_graph(directory: Path) -> Graph:
    """Return the triples of kb.txt, each as an edge and its inverse."""
    graph: Graph = defaultdict(lambda: defaultdict(list))
    for head, relation, tail in _read_rows(directory / "kb.txt"):
        graph[head][relation].append(Edge(head, tail, relation))
        graph[tail][f"{relation}_inverse"].append(Edge(tail, head, f"{relation}_inverse"))
    return graph


def read_questions(directory: Path, split: str, hop_count: int) -> list[Question]:
    """Return the questions of `hop_count` hops in `split`, which is "train" or "test"."""
    rows = _read_rows(directory / f"{hop_count}-hop-{split}.txt")
    return [Question(text, frozenset(answers.split("|"))) for text, answers in rows]


def _read_rows(path: Path) -> list[list[str]]:
    """Return the tab-separated rows of `path`, or of the same file with the suffix .gz."""
    content = path.read_bytes() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes())
    return [line.split("\t") for line in content.decode().splitlines() if line]
