"""Runs a model in the caller's process, with the same scope and fallback rules as the workers."""

from collections.abc import Sequence
from itertools import compress

from pathrank.files.reader import FilePath
from pathrank_models.arrays import FloatArray
from pathrank_models.pipeline import Prediction, ScoredRequest, build_shadow_record
from pathrank_models.profile.in_memory_store import InMemoryProfileStore
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact, ModelError
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.fallback import FallbackReason, get_fallback_reason
from pathrank_models.ssm.features.encoding import compute_memory_keys
from pathrank_models.ssm.inference import load_verified_session, predict_batch
from pathrank_schemas.outbound import ShadowRecord

# A statically scored request, and the state of the agent that sent it.
type ShadowInput = tuple[ScoredRequest, InMemoryProfileStore]


class OfflineModel:
    """The model in `directory`, or the pretrained model if that is None.

    A model failure never raises. If the model cannot be loaded, `load_error` describes the cause, and every shadow
    record has a fallback reason instead of model scores.
    """

    def __init__(self, directory: FilePath | None) -> None:
        self.load_error: str | None = None
        artifact = None
        try:
            artifact = ModelArtifact.read(str(directory or PRETRAINED_MODEL_DIRECTORY))
            self._card = artifact.card
            self._session = load_verified_session(artifact)
        except ModelError as error:
            self.load_error = str(error)
            self._load_fallback = FallbackReason.MODEL_MISSING if artifact is None else FallbackReason.MODEL_UNUSABLE

    def compute_shadow_records(self, inputs: Sequence[ShadowInput]) -> list[ShadowRecord]:
        """Return one shadow record for each of `inputs`, in order. The model scores them in a single batch."""
        if self.load_error:
            return [build_shadow_record(scored, None, self._load_fallback.value) for scored, _ in inputs]
        scope_mask = [
            self._card.serves_agent(scored.traversal.agent_id, profile_store.forgotten_at)
            for scored, profile_store in inputs
        ]
        inputs_in_scope = list(compress(inputs, scope_mask))
        outcomes = iter(self._predict(inputs_in_scope) if inputs_in_scope else ())
        records = []
        for (scored, _), is_in_scope in zip(inputs, scope_mask, strict=True):
            if is_in_scope:
                records.append(build_shadow_record(scored, self._card.version, next(outcomes)))
            else:
                records.append(build_shadow_record(scored, None, FallbackReason.OUT_OF_SCOPE.value))
        return records

    def _predict(self, inputs: Sequence[ShadowInput]) -> Sequence[Prediction | str]:
        """Return a prediction or a fallback reason for each of `inputs`."""
        batch = InferenceBatch([scored for scored, _ in inputs])
        path_memories = [_read_path_memory(scored, profile_store) for scored, profile_store in inputs]
        try:
            return predict_batch(self._session, self._card, batch, path_memories)
        # The exceptions of onnxruntime have no common base class other than Exception.
        except Exception as error:
            if len(inputs) == 1:
                return [get_fallback_reason(error).value]
            # Each request is retried alone, so that only the one that caused the error falls back.
            return [outcome for shadow_input in inputs for outcome in self._predict([shadow_input])]


def _read_path_memory(scored: ScoredRequest, profile_store: InMemoryProfileStore) -> FloatArray | None:
    if not profile_store.has_path_memory:
        return None
    return profile_store.get_path_memory(compute_memory_keys(scored), scored.traversal.timestamp)
