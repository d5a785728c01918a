"""Runs the MuSiQue benchmark on generated passages, with a hashing encoder in place of the downloaded one."""

import json
from functools import cache
from itertools import product
from random import Random
from zlib import crc32

import networkx
import numpy as np
import pytest

pytest.importorskip("lightgbm", reason="requires the `benchmarks` extra")

from benchmarks.musique import __main__ as command
from benchmarks.musique.convert import convert_files
from benchmarks.musique.corpus import Corpus
from benchmarks.musique.dataset import Passage, Question, assign_folds, read_passages, read_questions
from benchmarks.musique.encoder import QuestionEmbedding
from benchmarks.musique.evaluation import MAIN_RANKERS
from benchmarks.musique.pagerank import PageRank
from benchmarks.musique.rankers import rank_by_static_score
from benchmarks.musique.retrieval import Retrieval
from benchmarks.musique.terms import split_words

FILM_COUNT = 70


@cache
def embed_word(word):
    return np.random.default_rng(crc32(word.encode())).standard_normal(128, np.float32)


def embed_question(text):
    words = [(word, embed_word(word)) for word in split_words(text)]
    total = sum(embedding for _, embedding in words)
    return QuestionEmbedding(total / np.linalg.norm(total), words)


def embed_texts(texts):
    return np.array([embed_question(text).sentence for text in texts])


@pytest.fixture(autouse=True)
def replace_encoder(monkeypatch):
    monkeypatch.setattr("benchmarks.musique.corpus.embed_question", embed_question)
    monkeypatch.setattr("benchmarks.musique.corpus.embed_texts", embed_texts)
    monkeypatch.setattr("benchmarks.musique.terms.embed_texts", embed_texts)


@pytest.fixture
def data_directory(tmp_path):
    """Convert generated HippoRAG files. Each question names a film, and also needs its director's passage."""
    names = ["".join(parts) for parts in product(["Bar", "Kol", "Mup", "Tiz", "Vex", "Zod"], "aoiu", "bkmptz")]
    Random(0).shuffle(names)
    extractions, samples = [], []
    for film, director in zip(names[:FILM_COUNT], names[-FILM_COUNT:], strict=True):
        texts = {film: f"{film} is a film directed by {director}.", director: f"{director} was born in a village."}
        triples = [[film, "directed by", director], ["malformed"]]
        for title, text in texts.items():
            passage = f"{title}\n{text}"
            extractions.append({"passage": passage, "extracted_entities": [title, None], "extracted_triples": triples})
        paragraphs = [{"title": title, "paragraph_text": text, "is_supporting": True} for title, text in texts.items()]
        paragraphs.append({"title": "Other", "paragraph_text": "Unrelated.", "is_supporting": False})
        samples.append({"id": film, "question": f"Where was the director of {film} born?", "paragraphs": paragraphs})
    (tmp_path / "musique.json").write_text(json.dumps(samples))
    (tmp_path / "openie.json").write_text(json.dumps({"docs": extractions}))
    convert_files(tmp_path / "musique.json", tmp_path / "openie.json", tmp_path)
    return tmp_path


def test_graph_rankers_find_second_passage_that_similarity_misses(data_directory, monkeypatch, capsys):
    lines = (data_directory / "questions.jsonl").read_text().splitlines()
    (data_directory / "train.jsonl").write_text("\n".join(lines[:60]))
    (data_directory / "test.jsonl").write_text("\n".join(lines[60:]))
    monkeypatch.chdir(data_directory)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("pathrank_models.training.optimizer.MAX_EPOCHS", 1)
    arguments = "musique corpus.jsonl.gz --train train.jsonl --test test.jsonl --seeds 1 --json"
    monkeypatch.setattr("sys.argv", arguments.split())
    command.main()
    recalls = json.loads(capsys.readouterr().out)
    assert tuple(recalls) == MAIN_RANKERS
    assert max(recalls["dense"], recalls["hybrid"]) < 0.7
    assert min(recalls["ppr"], recalls["static"], recalls["lightgbm"], recalls["ssm"]) > 0.9


def test_conversion_keeps_supporting_passages_and_drops_malformed_extractions(data_directory):
    passages = read_passages(data_directory / "corpus.jsonl.gz")
    questions = read_questions(data_directory / "questions.jsonl", range(len(passages)))
    film, director = passages[2:4]
    assert (questions[1].id, questions[1].hops, questions[1].supporting) == (film.title, 2, {2, 3})
    assert (film.entities, film.triples) == ([film.title], [(film.title, "directed by", director.title)])
    with pytest.raises(SystemExit, match=r"refers to passages \[3\]"):
        read_questions(data_directory / "questions.jsonl", range(3))


def test_folds_share_no_supporting_passage():
    passage_sets = [{1, 2}, {7}, {3, 4}, {2, 3}, {8}, {9}]
    questions = [Question("id", "?", 2, frozenset(passages)) for passages in passage_sets]
    assert assign_folds(questions, 2) == [[0, 2, 3], [1, 4, 5]]
    with pytest.raises(SystemExit, match="5 folds require"):
        assign_folds(questions, 5)


def make_corpus(entity_lists):
    return Corpus([Passage(index, "", "some common words", names, []) for index, names in enumerate(entity_lists)])


@pytest.mark.parametrize("text", ["Who knows Ada?", "Who is it?"])
def test_request_ranks_corpus_without_shared_entities(text):
    corpus = make_corpus([["Ada"], ["Bob"], []])
    assert sorted(rank_by_static_score(Retrieval(corpus, "id", text))) == [0, 1, 2]


def test_pagerank_matches_networkx():
    # Each entity is in two passages, so that all edges have the same weight.
    entity_lists = [["Ada", "Bob"], ["Ada", "Cy", "Di"], ["Bob", "Cy"], ["Di"]]
    graph = networkx.Graph((index, name) for index, names in enumerate(entity_lists) for name in names)
    expected_by_node = networkx.pagerank(graph, alpha=0.7, personalization={0: 0.8, 3: 0.2})
    expected = np.array([expected_by_node[index] for index in range(4)])
    pagerank = PageRank(make_corpus(entity_lists)).compute_pagerank(np.array([0.8, 0, 0, 0.2]), damping=0.7)
    assert pagerank / pagerank.sum() == pytest.approx(expected / expected.sum(), abs=0.005)
