"""Tunes or trains each ranker on a split's training questions, and measures it on the test questions."""

import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import batched
from statistics import fmean, stdev
from typing import NamedTuple

from benchmarks.musique import rankers
from benchmarks.musique.cross_encoder import CrossEncoder
from benchmarks.musique.pagerank import PageRank
from benchmarks.musique.retrieval import LabeledQuestion, Ranker
from benchmarks.ranking_quality import MetricTable
from benchmarks.report import print_progress

MAIN_RANKERS = ("dense", "hybrid", "ppr", "static", "lightgbm", "ssm")
_TIMED_QUESTION_COUNT = 30
_TIMED_BATCH_SIZE = 5
_Z_SCORE_95 = 1.96


class Split(NamedTuple):
    training: list[LabeledQuestion]
    test: list[LabeledQuestion]


@dataclass
class Evaluation:
    """The recall of each ranker on each test question."""

    splits: list[Split]
    # The values are a question's recall for each seed.
    _recalls: dict[str, dict[LabeledQuestion, list[float]]] = field(init=False, default_factory=dict)
    # The instance of each ranker that last ranked each question.
    _rankers: dict[str, dict[LabeledQuestion, Ranker]] = field(init=False, default_factory=dict)

    @property
    def questions(self) -> list[LabeledQuestion]:
        return [question for split in self.splits for question in split.test]

    def evaluate_main_rankers(self, seed_count: int) -> dict[str, float]:
        """Return the mean recall of each of `MAIN_RANKERS`. Raises InsufficientDataError."""
        pagerank = PageRank(self.questions[0].retrieval.corpus)
        for fold_number, (training, test) in enumerate(self.splits, 1):
            print_progress(f"fold {fold_number} of {len(self.splits)}: {len(training)} training, {len(test)} test")
            for seed in range(seed_count):
                print_progress(f"training with seed {seed}")
                self._evaluate_ranker("ssm", rankers.train_ssm_ranker(training, seed), test)
                self._evaluate_ranker("lightgbm", rankers.train_lightgbm_ranker(training, seed), test)
            self._evaluate_ranker("dense", rankers.rank_by_similarity, test)
            self._evaluate_ranker("hybrid", rankers.tune_hybrid_ranker(training), test)
            self._evaluate_ranker("ppr", pagerank.tune_ranker(training), test)
            self._evaluate_ranker("static", rankers.rank_by_static_score, test)
        return {name: fmean(self._get_recalls(name, self.questions)) for name in MAIN_RANKERS}

    def evaluate_details(self, cross_encoder: CrossEncoder, sample_size: int) -> MetricTable:
        """Return one row for each ranker. Call `evaluate_main_rankers` first.

        The cross-encoder ranks only `sample_size` evenly spaced questions, and `sample` is the recall on those.
        """
        questions = self.questions
        self._evaluate_ranker("beam_search", rankers.rank_by_chain_probability, questions)
        sample = _select_evenly(questions, sample_size)
        print_progress(f"running the cross-encoder on {len(sample)} questions")
        self._evaluate_ranker("cross_encoder", cross_encoder.rank_with_cache, sample)
        self._rankers["cross_encoder"] = dict.fromkeys(questions, cross_encoder.rank_passages)
        cpu_times = _measure_cpu_times(self._rankers, _select_evenly(questions, _TIMED_QUESTION_COUNT))
        self._evaluate_ranker("all_candidates", lambda retrieval: retrieval.candidates, questions)

        subsets = self._group_questions() | {"sample": sample}
        table: MetricTable = {}
        for name in dict.fromkeys((*MAIN_RANKERS, *self._recalls)):
            ranked_subsets = {"sample": sample} if name == "cross_encoder" else subsets
            table[name] = {
                subset: fmean(self._get_recalls(name, members)) for subset, members in ranked_subsets.items()
            }
        for name, cpu_time in cpu_times.items():
            table[name]["cpu_ms"] = cpu_time
            if name not in ("ssm", "cross_encoder") and len(questions) > 1:
                table[name]["margin_to_ssm"] = self._compute_margin_of_error(name)
        return table

    def _evaluate_ranker(self, name: str, ranker: Ranker, questions: list[LabeledQuestion]) -> None:
        self._rankers.setdefault(name, {}).update(dict.fromkeys(questions, ranker))
        recalls = self._recalls.setdefault(name, defaultdict(list))
        for question in questions:
            recalls[question].append(question.compute_recall(ranker(question.retrieval)))

    def _get_recalls(self, name: str, questions: list[LabeledQuestion]) -> list[float]:
        """Return the recall of the ranker `name` on each of `questions`, as the mean over the seeds."""
        return [fmean(self._recalls[name][question]) for question in questions]

    def _group_questions(self) -> dict[str, list[LabeledQuestion]]:
        """Return all test questions, those of each hop count, and those with and without a passage from training."""
        subsets = defaultdict(list, all=self.questions)
        for question in sorted(self.questions, key=lambda question: question.hop_count):
            subsets[f"{question.hop_count}_hops"].append(question)
        for training, test in self.splits:
            training_passages = {passage for question in training for passage in question.supporting}
            for question in test:
                subsets["shared_passage" if question.supporting & training_passages else "new_passages"].append(
                    question
                )
        return subsets

    def _compute_margin_of_error(self, name: str) -> float:
        """Return the half-width of the 95% confidence interval of the paired difference between `name` and `ssm`."""
        pairs = zip(self._get_recalls("ssm", self.questions), self._get_recalls(name, self.questions), strict=True)
        differences = [ssm_recall - recall for ssm_recall, recall in pairs]
        return _Z_SCORE_95 * stdev(differences) / len(differences) ** 0.5


def _measure_cpu_times(
    rankers_by_name: dict[str, dict[LabeledQuestion, Ranker]], questions: list[LabeledQuestion]
) -> dict[str, float]:
    """Return each ranker's mean CPU time in milliseconds, from a question's text to its top passages.

    The rankers alternate in short batches, so that a change in the machine's load affects all of them.
    """
    cpu_times = dict.fromkeys(rankers_by_name, 0.0)
    for batch in batched(questions, _TIMED_BATCH_SIZE, strict=False):
        for name, ranker_by_question in rankers_by_name.items():
            start_time = time.process_time()
            for question in batch:
                # The copy has none of the cached stages.
                ranker_by_question[question](replace(question.retrieval))
            cpu_times[name] += 1000 * (time.process_time() - start_time) / len(questions)
    return cpu_times


def _select_evenly(questions: list[LabeledQuestion], count: int) -> list[LabeledQuestion]:
    return questions[:: max(len(questions) // count, 1)][:count]
