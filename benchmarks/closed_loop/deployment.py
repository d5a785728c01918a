"""The work of the rank, ingest, evaluate and train workers, with memory in place of Kafka and Redis."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from benchmarks.report import print_progress
from pathrank_models.arrays import FloatArray
from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation.replay import History
from pathrank_models.pipeline import Prediction, ScoredRequest, build_ranking, build_shadow_record
from pathrank_models.profile.entries import build_feedback_entry
from pathrank_models.profile.in_memory_store import InMemoryProfileStore
from pathrank_models.rollout.arms import RolloutState, WeightedModel, assign_group, build_group_ranking
from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.rollout.decisions import RolloutEvidence, decide_rollout
from pathrank_models.rollout.gates import HoldoutMetrics, RatedScore, ShadowMetrics, ShownResult, check_gates
from pathrank_models.rollout.holdout_metrics import measure_holdout
from pathrank_models.rollout.outcomes import ArmStatistics, measure_request, summarize_session
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.features.encoding import compute_memory_keys, encode_model_inputs
from pathrank_models.ssm.inference import ModelSession, predict_request
from pathrank_models.ssm.outputs import decode_logits
from pathrank_models.training.schedule import RetrainingConfig, should_retrain
from pathrank_models.training.trainer import InsufficientDataError, train_model
from pathrank_schemas.decoding import ValidatedFeedback
from pathrank_schemas.inbound import Request
from pathrank_schemas.outbound import Ranking

SCORING_CONFIG = ScoringConfig()
_ROLLOUT_CONFIG = RolloutConfig()
_RETRAINING_CONFIG = RetrainingConfig()
_MAX_SHADOW_SESSIONS = 1000


class _RatedResponse(NamedTuple):
    request: Request
    ranking: Ranking
    feedback: list[ValidatedFeedback]


@dataclass
class _Shadow:
    """A published model whose rollout has not started, and what was measured of it."""

    version: str
    holdout: HoldoutMetrics
    has_failed: bool = False
    suppressed_constraints: int = 0
    latencies_ms: list[float] = field(default_factory=list)
    rated_sessions: deque = field(default_factory=lambda: deque(maxlen=_MAX_SHADOW_SESSIONS))
    displays: deque = field(default_factory=lambda: deque(maxlen=_MAX_SHADOW_SESSIONS))


@dataclass
class _Rollout:
    state: RolloutState
    holdout: HoldoutMetrics
    current_step: ArmStatistics = field(default_factory=ArmStatistics)
    all_steps: ArmStatistics = field(default_factory=ArmStatistics)


class Deployment:
    """Serves requests, learns from their ratings, and rolls models out, all with the default settings.

    Each session is one request. `events` lists every training and decision.
    """

    def __init__(self, seed: int) -> None:
        self.models: dict[str, ModelArtifact] = {}
        self.events: list[dict] = []
        self.training_seconds = 0.0
        self._seed = seed
        self._request_count = 0
        self._sessions: dict[str, ModelSession] = {}
        self._profiles = defaultdict(lambda: InMemoryProfileStore(SCORING_CONFIG.affinity))
        self._responses: deque[_RatedResponse] = deque(maxlen=_RETRAINING_CONFIG.max_requests)
        self._new_count = 0
        self._trained_count = 0
        self._shadow: _Shadow | None = None
        # The completed rollouts, oldest first, followed by the one that is being tested, if any.
        self._rollouts: list[_Rollout] = []

    @property
    def live_model(self) -> ModelArtifact | None:
        """The model of the latest completed rollout."""
        versions = [rollout.state.model for rollout in self._rollouts if rollout.state.is_complete]
        return self.models[versions[-1]] if versions else None

    def serve_request(self, scored: ScoredRequest) -> Ranking:
        """Return the ranking of the request's arm."""
        self._request_count += 1
        if not self._rollouts:
            return build_ranking(scored)
        request = scored.traversal.request
        assignment = assign_group(
            self._rollouts[-1].state,
            agent_id=request.agent_id,
            session_id=request.session_id,
            request_id=request.request_id,
            requested_at=request.timestamp,
            holdback=_ROLLOUT_CONFIG.holdback,
        )
        versions = assignment.versions if len(scored.paths) else []
        path_memory = self._read_path_memory(scored) if versions else None
        predictions = {version: self._predict(version, scored, path_memory) for version in versions}
        return build_group_ranking(scored, assignment, predictions)

    def record_ratings(self, scored: ScoredRequest, ranking: Ranking, ratings: Mapping[int, float]) -> None:
        """Record a session that was served `ranking`. `ratings` is by index in `related`, and may be empty."""
        if self._rollouts:
            rollout = self._rollouts[-1]
            rated_results = [(index + 1, ranking.related[index].team, rating) for index, rating in ratings.items()]
            statistics = summarize_session(ranking.group, [measure_request(rated_results)] if ratings else [])
            rollout.current_step += statistics
            if not rollout.state.is_complete:
                rollout.all_steps += statistics
        if not ratings:
            return
        if self._shadow:
            self._score_in_shadow(scored, ranking, ratings)

        request = scored.traversal.request
        feedback = []
        for index, rating in ratings.items():
            result = ranking.related[index]
            message = ValidatedFeedback(
                request.agent_id, request.request_id, result.path, result.relations, rating, request.timestamp
            )
            self._profiles[request.agent_id].apply_entry(build_feedback_entry(message), message.timestamp)
            feedback.append(message)
        self._responses.append(_RatedResponse(request, ranking, feedback))
        self._new_count += 1

    def run_control_iteration(self) -> None:
        """Decide on the running rollout, start one if the gates pass, and retrain if that is due."""
        if self._rollouts:
            self._decide_rollout()
        if self._shadow:
            self._check_gates()
        is_testing = bool(self._rollouts) and not self._rollouts[-1].state.is_complete
        if should_retrain(
            new_count=self._new_count,
            trained_count=self._trained_count,
            is_testing=is_testing,
            config=_RETRAINING_CONFIG,
        ):
            started_at = time.process_time()
            self._train_model()
            self.training_seconds += time.process_time() - started_at

    def _read_path_memory(self, scored: ScoredRequest) -> FloatArray | None:
        request = scored.traversal.request
        profile = self._profiles.get(request.agent_id)
        return profile and profile.get_path_memory(compute_memory_keys(scored), request.timestamp)

    def _predict(self, version: str, scored: ScoredRequest, path_memory: FloatArray | None) -> Prediction:
        """Return the model's scores. Explanations, which cost more than the scores and change none, are left out."""
        batch = InferenceBatch([scored])
        inputs = encode_model_inputs(batch, self.models[version].card.vocabulary, [path_memory])
        (prediction,) = decode_logits(batch, self._sessions[version].compute_logits(inputs))
        prediction.explanations = [None] * len(scored.paths)
        return prediction

    def _score_in_shadow(self, scored: ScoredRequest, ranking: Ranking, ratings: Mapping[int, float]) -> None:
        shadow = self._shadow
        # CPU time keeps the latency gate, and so the entire run, nearly independent of the machine's load.
        started_at = time.thread_time()
        card = self.models[shadow.version].card
        prediction = predict_request(self._sessions[shadow.version], card, scored, self._read_path_memory(scored))
        shadow.latencies_ms.append(1000 * (time.thread_time() - started_at))

        record = build_shadow_record(scored, shadow.version, prediction)
        shadow.suppressed_constraints += record.suppressed_constraints
        path_scores = {(*path.path, *path.relations): path.score for path in record.paths}
        scores = [path_scores[*result.path, *result.relations] for result in ranking.related]
        shadow.displays.append(
            [ShownResult(index, score, ratings.get(index, 0.0)) for index, score in enumerate(scores)]
        )
        rated_scores = [RatedScore(scores[index], rating) for index, rating in ratings.items()]
        np.random.default_rng(self._request_count).shuffle(rated_scores)
        shadow.rated_sessions.append(rated_scores)

    def _train_model(self) -> None:
        self._new_count = 0
        self._trained_count = len(self._responses)
        history = History.from_messages(
            requests=(response.request for response in self._responses),
            feedback=(message for response in self._responses for message in response.feedback),
            rankings=(response.ranking for response in self._responses),
        )
        parent = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
        try:
            model = train_model(history, SCORING_CONFIG, agents=None, parent=parent, seed=self._seed)
        except InsufficientDataError as error:
            print_progress(error)
            return
        version = model.card.version
        self.models[version] = model
        self._sessions[version] = ModelSession(model.onnx)
        incumbents = [self.live_model] if self.live_model else []
        self._shadow = _Shadow(version, measure_holdout(model, incumbents, SCORING_CONFIG))
        self._record_event("train", version, f"on {self._trained_count} rated requests")

    def _check_gates(self) -> None:
        shadow = self._shadow
        if not shadow.latencies_ms:
            return
        shadow_metrics = ShadowMetrics(
            request_count=len(shadow.latencies_ms),
            suppressed_constraints=shadow.suppressed_constraints,
            timed_request_count=len(shadow.latencies_ms),
            latency_p95_ms=float(np.quantile(shadow.latencies_ms, 0.95)),
            rated_sessions=shadow.rated_sessions,
            displays=shadow.displays,
        )
        gates = check_gates(shadow.holdout, shadow_metrics, _ROLLOUT_CONFIG)
        unpassed_gates = [gate for gate in gates if not gate.passed]
        summary = "; ".join(f"{gate.name}: {gate.summary}" for gate in unpassed_gates or gates)
        if unpassed_gates:
            # As with `rollout.auto_start`, the model stays in shadow and is checked again, until a newer one exists.
            if not shadow.has_failed and not all(gate.waiting for gate in unpassed_gates):
                shadow.has_failed = True
                self._record_event("fail", shadow.version, summary)
            return
        self._shadow = None
        self._record_event("start", shadow.version, summary)
        state = RolloutState(
            id=f"rollout-{self._request_count}",
            model=shadow.version,
            blend=_ROLLOUT_CONFIG.steps[0],
            incumbent=self.live_model and WeightedModel(self.live_model.card.version, _ROLLOUT_CONFIG.steps[-1]),
        )
        self._rollouts.append(_Rollout(state, shadow.holdout))

    def _decide_rollout(self) -> None:
        rollout = self._rollouts[-1]
        state = rollout.state
        evidence = RolloutEvidence(rollout.current_step, rollout.all_steps, holdout=rollout.holdout)
        decision = decide_rollout(state.blend, evidence, _ROLLOUT_CONFIG, is_complete=state.is_complete)
        if decision.action == "hold":
            return
        self._record_event(decision.action, state.model, f"blend {decision.blend:g}: {decision.reason}")
        if decision.action in ("step", "complete"):
            rollout.state = replace(state, blend=decision.blend, is_complete=decision.action == "complete")
            rollout.current_step = ArmStatistics()
        else:
            self._rollouts.pop()

    def _record_event(self, action: str, version: str, reason: str) -> None:
        self.events.append({"requests": self._request_count, "action": action, "model": version, "reason": reason})
        print_progress(f"{self._request_count:>7} {action} {version}: {reason}")
