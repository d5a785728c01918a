"""Loads a model's ONNX graph into onnxruntime and runs it."""

from functools import cached_property, partial

import numpy as np
import onnx
from onnx.utils import Extractor

from pathrank_models.arrays import Float32Array, FloatArray
from pathrank_models.config import ScoringConfig
from pathrank_models.pipeline import Prediction, ScoredRequest, score_request
from pathrank_models.ssm.artifact import ONNX_FILE_NAME, ModelArtifact, ModelError
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.card import ModelCard
from pathrank_models.ssm.features.context import PathMemories
from pathrank_models.ssm.features.encoding import ModelInputs, compute_memory_keys, encode_model_inputs
from pathrank_models.ssm.outputs import ModelOutputs, decode_predictions
from pathrank_models.ssm.padding import run_in_length_buckets
from pathrank_models.ssm.runtime import onnxruntime
from pathrank_schemas.inbound import Edge, Request

_SUBGRAPH_ATTRIBUTE_TYPES = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)
_LOG_SEVERITY_FATAL = 4


class ModelSession:
    """One loaded model. It runs on the calling thread and uses no CPU between calls.

    The constructor raises ModelError if `onnx_bytes` is not a loadable, self-contained graph.
    """

    def __init__(self, onnx_bytes: bytes) -> None:
        self._onnx_bytes = onnx_bytes
        try:
            _check_graph_is_self_contained(onnx_bytes)
            self._session = _create_session(onnx_bytes)
        # The exceptions of protobuf and onnxruntime have no narrower common base class.
        except Exception as error:
            raise ModelError(f"{ONNX_FILE_NAME} does not load: {error}") from None

    def run(self, inputs: ModelInputs) -> ModelOutputs:
        """Return the scores and their attribution, which `outputs.decode_predictions` decodes."""
        return run_in_length_buckets(partial(self._session.run, None), inputs)

    def compute_logits(self, inputs: ModelInputs) -> Float32Array:
        """Return the logit terms without the cost of attribution. `outputs.decode_logits` decodes them."""
        logits: Float32Array = self._logits_session.run(None, inputs)[0]
        return logits

    def compute_gradients(self, inputs: ModelInputs) -> Float32Array:
        """Return the gradients from which explanations are derived, with the shape (edge feature, hop, path)."""
        gradients: Float32Array = self._gradients_session.run(None, inputs)[0]
        return gradients

    @cached_property
    def _logits_session(self) -> onnxruntime.InferenceSession:
        return self._create_subgraph_session("logits")

    @cached_property
    def _gradients_session(self) -> onnxruntime.InferenceSession:
        return self._create_subgraph_session("gradients")

    def _create_subgraph_session(self, output_name: str) -> onnxruntime.InferenceSession:
        # onnxruntime runs every node of a graph, regardless of which outputs are requested.
        model = onnx.load_model_from_string(self._onnx_bytes)
        input_names = [value.name for value in model.graph.input]
        submodel = Extractor(model).extract_model(input_names, [output_name])
        return _create_session(submodel.SerializeToString())


def predict_batch(
    session: ModelSession, card: ModelCard, batch: InferenceBatch, path_memories: PathMemories = ()
) -> list[Prediction]:
    """Encode `batch`, run the model in this process, and return one prediction for each request.

    Raises NonFiniteScoreError if the model returns NaN or an infinity.
    """
    inputs = encode_model_inputs(batch, card.vocabulary, path_memories)
    return decode_predictions(batch, session.run(inputs))


def predict_request(
    session: ModelSession, card: ModelCard, scored_request: ScoredRequest, path_memory: FloatArray | None
) -> Prediction:
    """Return the prediction for one request, as `predict_batch` does for several."""
    (prediction,) = predict_batch(session, card, InferenceBatch([scored_request]), [path_memory])
    return prediction


def load_verified_session(artifact: ModelArtifact) -> ModelSession:
    """Return a session for `artifact`. Raises ModelError unless it is intact, loads, and scores a probe request."""
    artifact.verify()
    session = ModelSession(artifact.onnx)
    probe = _build_probe_request(artifact.card)
    path_memory = np.ones((*compute_memory_keys(probe).shape, 2))
    try:
        prediction = predict_request(session, artifact.card, probe, path_memory)
    except Exception as error:
        raise ModelError(f"the model loads but does not score: {error}") from None
    if len(prediction.path_scores) != len(probe.paths):
        raise ModelError(f"the model returned {len(prediction.path_scores)} scores for {len(probe.paths)} paths")
    return session


def register_shared_allocator() -> None:
    """Make all sessions of this process share one memory arena. Call it before creating any session.

    Otherwise each session retains the memory of its largest call, which adds up in a process with many models.
    """
    arena_allocator = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory_info = onnxruntime.OrtMemoryInfo("Cpu", arena_allocator, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory_info, None)


def _build_probe_request(card: ModelCard) -> ScoredRequest:
    # The last relation has the last embedding row, so it detects a table that is smaller than the vocabulary.
    relation = next(reversed(card.vocabulary.relations), None)
    edges = [Edge("a", "b", relation), Edge("b", "c", relation), Edge("c", "d", relation)]
    request = Request("probe", "probe", roots=["a"], edges=edges)
    return score_request(request, ScoringConfig(), now=0.0)


def _create_session(onnx_bytes: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Uses the arena of `register_shared_allocator`, if there is one.
    options.add_session_config_entry("session.use_env_allocators", "1")
    # onnxruntime would cache a memory pattern for each input shape, and nearly every request has a different shape.
    options.enable_mem_pattern = False
    # This runs the nodes in file order, which is slightly faster than the default depth-first order.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.log_severity_level = _LOG_SEVERITY_FATAL
    return onnxruntime.InferenceSession(onnx_bytes, options, providers=["CPUExecutionProvider"])


def _check_graph_is_self_contained(onnx_bytes: bytes) -> None:
    """Raise ValueError if the graph has custom operators, control flow, or tensors that are stored in other files."""
    model = onnx.load_model_from_string(onnx_bytes)
    if model.functions or any(node.domain for node in model.graph.node):
        raise ValueError("it has custom operators")

    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    if any(attribute.type in _SUBGRAPH_ATTRIBUTE_TYPES for attribute in attributes):
        raise ValueError("it has loops or branches")

    tensors = [*model.graph.initializer, *(attribute.t for attribute in attributes)]
    sparse_tensors = [*model.graph.sparse_initializer, *(attribute.sparse_tensor for attribute in attributes)]
    for sparse_tensor in sparse_tensors:
        tensors += [sparse_tensor.values, sparse_tensor.indices]
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
        raise ValueError("it refers to data in other files")
