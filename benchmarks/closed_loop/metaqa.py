"""MetaQA as a workload. A question's candidates are sampled from the graph without its answers or hop count."""

from functools import cache
from itertools import pairwise
from pathlib import Path
from random import Random
from zlib import crc32

from benchmarks.closed_loop.workload import Query, Workload
from benchmarks.metaqa.dataset import HOP_COUNTS, Question, read_graph, read_questions
from benchmarks.metaqa.walks import sample_walks
from pathrank_schemas.inbound import Edge, Request

_PATHS_PER_PATTERN = 2
_WALKS_PER_PATTERN = 6
_EMBEDDING_SIZE = 256
_TEST_QUERY_COUNT = 900
_AGENT_COUNT = 2000


def load_workload(directory: Path, rng: Random) -> Workload:
    """Return the training questions of all hop counts as traffic, in random order, and a sample of the test ones."""
    graph = read_graph(directory)

    def read_split(split: str) -> list[Question]:
        return [question for hop_count in HOP_COUNTS for question in read_questions(directory, split, hop_count)]

    @cache
    def sample_candidates(entity: str) -> tuple[list[Edge], list[list[int]]]:
        return sample_walks(
            graph, entity, rng, walks_per_pattern=_WALKS_PER_PATTERN, paths_per_pattern=_PATHS_PER_PATTERN
        )

    def build_query(question: Question) -> Query:
        entity = question.entity
        edges, paths = sample_candidates(entity)
        embedding = _embed_words(question.text.replace(f"[{entity}]", " ENTITY "))
        request = Request("", "", roots=[entity], edges=edges, paths=paths, query_embedding=embedding, min_score=0.5)
        return Query(request, question.answers)

    test_questions = read_split("test")
    test_sample = rng.sample(test_questions, min(_TEST_QUERY_COUNT, len(test_questions)))
    training_questions = read_split("train")
    return Workload(
        draw_query=lambda: build_query(rng.choice(training_questions)),
        test_queries=list(map(build_query, test_sample)),
        agent_count=_AGENT_COUNT,
    )


@cache
def _embed_words(text: str) -> list[float]:
    """Return the hashed counts of the words of `text` and of its pairs of successive words."""
    words = text.lower().split()
    embedding = [0.0] * _EMBEDDING_SIZE
    for term in (*words, *map(" ".join, pairwise(words))):
        embedding[crc32(term.encode()) % _EMBEDDING_SIZE] += 1
    return embedding
