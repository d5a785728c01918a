"""Reads the corpus and the questions, and splits the questions into folds."""

import gzip
from collections.abc import Container
from pathlib import Path
from typing import Annotated

import msgspec
import networkx


class Passage(msgspec.Struct, gc=False):
    """One line of the corpus file."""

    id: int
    title: str
    text: str
    entities: list[str]
    # Subject, predicate and object.
    triples: list[tuple[str, str, str]]

    @property
    def full_text(self) -> str:
        return f"{self.title}\n{self.text}"


class Question(msgspec.Struct, gc=False):
    """One line of a questions file."""

    id: str
    question: str
    hops: int
    # The ids of the passages that together answer the question.
    supporting: Annotated[frozenset[int], msgspec.Meta(min_length=1)]


def read_passages(path: Path) -> list[Passage]:
    """Return the passages in `path`. Raises SystemExit if the file is invalid or repeats an id."""
    passages = _read_json_lines(path, Passage)
    if len({passage.id for passage in passages}) < len(passages):
        raise SystemExit(f"{path} contains duplicate passage ids")
    return passages


def read_questions(path: Path, passage_ids: Container[int]) -> list[Question]:
    """Return the questions in `path`. Raises SystemExit if the file is invalid or refers to an unknown passage."""
    questions = _read_json_lines(path, Question)
    for question in questions:
        if unknown_ids := sorted(passage_id for passage_id in question.supporting if passage_id not in passage_ids):
            raise SystemExit(f"{path}: question {question.id} refers to passages {unknown_ids}, not in the corpus")
    return questions


def assign_folds(questions: list[Question], fold_count: int) -> list[list[int]]:
    """Return the question indexes of each fold. Questions that share a supporting passage are in the same fold.

    Raises SystemExit if that leaves a fold empty.
    """
    groups = networkx.utils.UnionFind(range(len(questions)))
    first_question_by_passage: dict[int, int] = {}
    for index, question in enumerate(questions):
        for passage_id in question.supporting:
            groups.union(index, first_question_by_passage.setdefault(passage_id, index))

    folds: list[list[int]] = [[] for _ in range(fold_count)]
    for group in sorted(groups.to_sets(), key=lambda group: (-len(group), min(group))):
        min(folds, key=len).extend(group)
    if not all(folds):
        raise SystemExit(f"{fold_count} folds require {fold_count} questions that share no supporting passage")
    return [sorted(fold) for fold in folds]


def _read_json_lines[Record](path: Path, record_type: type[Record]) -> list[Record]:
    """Decode a JSON Lines file, which is gzipped if its name ends in `.gz`."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        records = msgspec.json.Decoder(record_type).decode_lines(content)
    except (OSError, EOFError, msgspec.DecodeError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    if not records:
        raise SystemExit(f"{path} is empty")
    return records
