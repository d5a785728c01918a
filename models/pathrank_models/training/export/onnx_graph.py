"""Converts weights to an ONNX model that computes scores and their attribution, and reads the weights back.

`ssm.features.encoding` describes the inputs of the graph, and `ssm.outputs` its outputs.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pathrank_models.arrays import Float32Array
from pathrank_models.ssm import network
from pathrank_models.ssm.features.edges import CATEGORICAL_FEATURES, EDGE_FEATURES, NUMERIC_FEATURES, NumericRow
from pathrank_models.ssm.outputs import DOMINANT_ROW_COUNT, TERM_ROW_COUNT
from pathrank_models.training.export.tracer import Shape, Symbol, Tracer

Weights = dict[str, Float32Array]

# Distinguishes trained weights from the other initializers of the graph.
_WEIGHT_PREFIX = "weight."
# The names of the dynamic dimensions.
_HOPS = "hops"
_PATHS = "paths"
_REQUESTS = "requests"
# The element types of the declared tensors that are not float32.
_INTEGER_TENSOR_TYPES = {"names": TensorProto.INT32, "dominant": TensorProto.INT64}
# Every onnxruntime version that pathrank accepts supports these.
_OPSET_VERSION = 18
_IR_VERSION = 9


def export_onnx(weights: Weights) -> bytes:
    """Trace the network with `weights` as constants, and return the serialized ONNX model."""
    tracer = Tracer()
    input_shapes: dict[str, Shape] = {
        "names": (_HOPS, _PATHS, len(CATEGORICAL_FEATURES)),
        "numbers": (len(NUMERIC_FEATURES), _HOPS, _PATHS),
        "present": (1, _HOPS, _PATHS),
        "context": (weights["direct"].shape[1], _PATHS),
        "query": (weights["query"].shape[1], _REQUESTS),
        "owners": (_REQUESTS, _PATHS),
    }
    inputs = {name: tracer.add_input(name, shape) for name, shape in input_shapes.items()}
    weight_symbols = {name: tracer.add_constant(value, _WEIGHT_PREFIX + name) for name, value in weights.items()}

    embedded = network.embed_categories(tracer, weight_symbols, inputs["names"])
    logit_terms = network.compute_logit_terms(tracer, weight_symbols, embedded, inputs)
    logits = tracer.add_node("Identity", [logit_terms], logit_terms.shape, name="logits")

    embedding_gradients, numeric_gradients = tracer.add_gradients(logit_terms, [embedded, inputs["numbers"]])
    # A category has no gradient, so it gets the gradient of a scale factor of 1 on its embedding.
    gradients = _add_edge_gradients(tracer, embedding_gradients * embedded, numeric_gradients, inputs["present"])
    terms = _add_terms_output(tracer, logits, numeric_gradients * inputs["numbers"])
    dominant = _add_dominant_output(tracer, gradients)

    outputs = [terms, dominant]
    graph = helper.make_graph(
        nodes=tracer.collect_nodes(outputs),
        name="pathrank",
        inputs=[_declare_tensor(symbol) for symbol in inputs.values()],
        outputs=[_declare_tensor(symbol) for symbol in outputs],
        initializer=tracer.constants,
        # `ModelSession` extracts subgraphs that end in these intermediate tensors, which requires their types.
        value_info=[_declare_tensor(logits), _declare_tensor(gradients)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET_VERSION)], ir_version=_IR_VERSION)
    onnx_bytes: bytes = model.SerializeToString()
    return onnx_bytes


def read_weights(onnx_bytes: bytes) -> Weights:
    """Return writable copies of the weights that `export_onnx` stored in `onnx_bytes`."""
    return {
        initializer.name.removeprefix(_WEIGHT_PREFIX): numpy_helper.to_array(initializer).copy()
        for initializer in onnx.load_model_from_string(onnx_bytes).graph.initializer
        if initializer.name.startswith(_WEIGHT_PREFIX)
    }


def _declare_tensor(symbol: Symbol) -> onnx.ValueInfoProto:
    element_type = _INTEGER_TENSOR_TYPES.get(symbol.name, TensorProto.FLOAT)
    return helper.make_tensor_value_info(symbol.name, element_type, symbol.shape)


def _add_edge_gradients(
    tracer: Tracer, embedding_effects: Symbol, numeric_gradients: Symbol, present: Symbol
) -> Symbol:
    """Add the `gradients` tensor: the logit's gradient for each edge feature, with the shape (feature, hop, path).

    `embedding_effects` is each embedding times its gradient. The result is zero for padding hops.
    """
    effects_by_feature = embedding_effects.reshape(len(CATEGORICAL_FEATURES), network.EMBEDDING_WIDTH, _HOPS, _PATHS)
    categorical_gradients = effects_by_feature.sum(axis=1, keepdims=False)
    masked_numeric_gradients = numeric_gradients * present
    shape = (len(EDGE_FEATURES), _HOPS, _PATHS)
    return tracer.add_node("Concat", [categorical_gradients, masked_numeric_gradients], shape, name="gradients", axis=0)


def _add_terms_output(tracer: Tracer, logits: Symbol, numeric_effects: Symbol) -> Symbol:
    """Add the `terms` output: the two logit terms, then the effects of community crossings and of path length.

    `numeric_effects` is each numeric feature times its gradient, which is its first-order contribution to the logit.
    """
    explained_rows = [NumericRow.IS_COMMUNITY_BOUNDARY, NumericRow.HOP_POSITION]
    row_selector = np.eye(len(NUMERIC_FEATURES), dtype=np.float32)[explained_rows]
    explained_effects = row_selector @ numeric_effects.sum(axis=1, keepdims=False)
    return tracer.add_node("Concat", [logits, explained_effects], (TERM_ROW_COUNT, _PATHS), name="terms", axis=0)


def _add_dominant_output(tracer: Tracer, gradients: Symbol) -> Symbol:
    """Add the `dominant` output: the hop and the feature of each path's largest absolute gradient."""
    feature_axis = np.array([0])
    hop_axis = np.array([1])
    magnitudes = tracer.add_node("Abs", [gradients], gradients.shape)
    max_by_hop = tracer.add_node("ReduceMax", [magnitudes, feature_axis], (_HOPS, _PATHS), keepdims=0)
    max_by_feature = tracer.add_node("ReduceMax", [magnitudes, hop_axis], (len(EDGE_FEATURES), _PATHS), keepdims=0)
    # A tie selects the last hop, which is never padding.
    hop = tracer.add_node("ArgMax", [max_by_hop], (1, _PATHS), axis=0, select_last_index=1)
    feature = tracer.add_node("ArgMax", [max_by_feature], (1, _PATHS), axis=0)
    return tracer.add_node("Concat", [hop, feature], (DOMINANT_ROW_COUNT, _PATHS), name="dominant", axis=0)
