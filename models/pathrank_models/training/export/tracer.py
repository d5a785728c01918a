"""Records array code as ONNX nodes and differentiates it, so that gradients are nodes of the same graph.

It supports only what `ssm.network` uses. Weights are constants here, so it differentiates only by the model inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

# A string names a dynamic dimension, whose size is known only when the graph runs.
Shape = tuple[int | str, ...]
# A vector-Jacobian product: it maps the gradient of an operation's result to the gradient of one operand.
Pullback = Callable[["Symbol"], "Symbol"]


class Operand(NamedTuple):
    """A differentiable input of an operation."""

    symbol: Symbol
    pullback: Pullback


@dataclass(eq=False)
class Symbol:
    """A tensor in the graph. Its operators append nodes to `tracer` and return the symbol of the result."""

    tracer: Tracer
    name: str
    shape: Shape
    operands: Sequence[Operand] = ()
    # If this is the product of two 2-D matrices, those matrices.
    factors: tuple[Symbol, Symbol] | None = None

    # Makes numpy defer `array @ symbol` to `__rmatmul__`.
    __array_ufunc__ = None

    def __add__(self, other: Any) -> Symbol:
        other = self.tracer.to_symbol(other)
        # A matrix product plus an addend becomes one Gemm node. onnxruntime fuses the two only for static shapes.
        for product, addend in (other, self), (self, other):
            if product.factors and addend._broadcasts_to(product):
                operands = [*product.operands, Operand(addend, partial(Symbol._unbroadcast, operand=addend))]
                return self.tracer.add_node("Gemm", [*product.factors, addend], product.shape, operands=operands)
        return self._apply_elementwise("Add", other, lambda gradient: gradient, lambda gradient: gradient)

    def __mul__(self, other: Any) -> Symbol:
        other = self.tracer.to_symbol(other)
        return self._apply_elementwise(
            "Mul", other, lambda gradient: gradient * other, lambda gradient: gradient * self
        )

    def __matmul__(self, other: Any) -> Symbol:
        """Return the matrix product. Only `other` is differentiable, as the network has constants on the left."""
        other = self.tracer.to_symbol(other)
        shape = (*other.shape[:-2], self.shape[-2], other.shape[-1])
        operand = Operand(other, lambda gradient: self.T @ gradient)
        product = self.tracer.add_node("MatMul", [self, other], shape, operands=[operand])
        if len(shape) == 2:
            product.factors = (self, other)
        return product

    def __rmatmul__(self, other: Any) -> Symbol:
        return self.tracer.to_symbol(other) @ self

    @property
    def T(self) -> Symbol:
        """This tensor with its last two axes swapped."""
        *leading_axes, row_axis, column_axis = range(len(self.shape))
        permutation = [*leading_axes, column_axis, row_axis]
        shape = tuple(self.shape[axis] for axis in permutation)
        operand = Operand(self, lambda gradient: gradient.T)
        return self.tracer.add_node("Transpose", [self], shape, operands=[operand], perm=permutation)

    def reshape(self, *shape: int | str) -> Symbol:
        """Return this tensor with the given shape, which may contain dynamic dimensions."""
        # Reshape infers a single dynamic dimension from -1, which saves computing the shape at run time.
        static_shape = tuple(-1 if isinstance(size, str) else size for size in shape)
        shape_tensor = self.tracer.get_shape_tensor(static_shape if static_shape.count(-1) == 1 else shape)
        operand = Operand(self, lambda gradient: gradient.reshape(*self.shape))
        return self.tracer.add_node("Reshape", [self, shape_tensor], shape, operands=[operand], allowzero=1)

    def sum(self, axis: int, keepdims: bool) -> Symbol:
        """Return the sum along `axis`.

        The gradient keeps size 1 along `axis`. It is therefore correct only if this tensor is an elementwise product,
        whose pullback broadcasts it.
        """
        keepdims_shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        shape = keepdims_shape if keepdims else self.shape[:axis] + self.shape[axis + 1 :]
        operand = Operand(self, lambda gradient: gradient if keepdims else gradient.reshape(*keepdims_shape))
        return self.tracer.add_node(
            "ReduceSum", [self, np.array([axis])], shape, operands=[operand], keepdims=int(keepdims)
        )

    def _apply_elementwise(
        self, operator: str, other: Symbol, left_pullback: Pullback, right_pullback: Pullback
    ) -> Symbol:
        """Add a binary operator with broadcasting. `other` is a scalar or has as many axes as this tensor."""
        shape = self.shape
        if len(other.shape) == len(shape):
            shape = tuple(right if left == 1 else left for left, right in zip(shape, other.shape, strict=True))
        operands = [
            Operand(self, lambda gradient: left_pullback(gradient)._unbroadcast(self)),
            Operand(other, lambda gradient: right_pullback(gradient)._unbroadcast(other)),
        ]
        return self.tracer.add_node(operator, [self, other], shape, operands=operands)

    def _broadcasts_to(self, target: Symbol) -> bool:
        return all(size in (1, target_size) for size, target_size in zip(self.shape, target.shape, strict=False))

    def _unbroadcast(self, operand: Symbol) -> Symbol:
        """Sum this gradient over the axes along which `operand` was broadcast."""
        gradient = self
        for axis, size in enumerate(operand.shape):
            if size == 1 and self.shape[axis] != 1:
                gradient = gradient.sum(axis, keepdims=True)
        return gradient


class Tracer:
    """Collects the nodes and constants of one graph. It implements `network.Operations` for symbols."""

    def __init__(self) -> None:
        self.constants: list[TensorProto] = []
        self._nodes: list[NodeProto] = []
        self._node_outputs: list[Symbol] = []
        self._inputs: dict[str, Symbol] = {}
        self._shape_tensors: dict[Shape, Symbol] = {}

    def add_input(self, name: str, shape: Shape) -> Symbol:
        """Declare a graph input. The first input that has a dynamic dimension provides its size at run time."""
        symbol = Symbol(self, name, shape)
        self._inputs[name] = symbol
        for axis, size in enumerate(shape):
            if isinstance(size, str) and (size,) not in self._shape_tensors:
                self._shape_tensors[size,] = self.add_node("Shape", [symbol], (1,), start=axis, end=axis + 1)
        return symbol

    def add_constant(self, value: NDArray[Any], name: str | None = None) -> Symbol:
        """Store `value` as an initializer, under `name` or a generated name."""
        name = name or f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return Symbol(self, name, value.shape)

    def to_symbol(self, value: Symbol | NDArray[Any]) -> Symbol:
        """Return `value` if it is a symbol, and otherwise add it as a constant."""
        return value if isinstance(value, Symbol) else self.add_constant(value)

    def add_node(
        self,
        operator: str,
        inputs: Sequence[Any],
        shape: Shape,
        *,
        operands: Sequence[Operand] = (),
        name: str | None = None,
        **attributes: Any,
    ) -> Symbol:
        """Append a node of the ONNX `operator` and return its output, which has the given `shape` and `name`.

        `inputs` are symbols or arrays. Gradients flow only to `operands`. Other keyword arguments are ONNX attributes.
        """
        output = Symbol(self, name or f"v{len(self._nodes)}", shape, operands)
        input_names = [self.to_symbol(value).name for value in inputs]
        self._nodes.append(helper.make_node(operator, input_names, [output.name], **attributes))
        self._node_outputs.append(output)
        return output

    def get_shape_tensor(self, shape: Shape) -> Symbol:
        """Return an int64 vector that holds `shape` at run time. It is added to the graph on first use."""
        if shape not in self._shape_tensors:
            if any(isinstance(size, str) for size in shape):
                dimensions = [self.get_shape_tensor((size,)) for size in shape]
                self._shape_tensors[shape] = self.add_node("Concat", dimensions, (len(shape),), axis=0)
            else:
                self._shape_tensors[shape] = self.add_constant(np.array(shape, np.int64))
        return self._shape_tensors[shape]

    def collect_nodes(self, outputs: Sequence[Symbol]) -> list[NodeProto]:
        """Return the nodes that `outputs` depend on, in execution order."""
        required_names = {output.name for output in outputs}
        for node in reversed(self._nodes):
            if node.output[0] in required_names:
                required_names.update(node.input)
        return [node for node in self._nodes if node.output[0] in required_names]

    def add_gradients(self, output: Symbol, sources: Sequence[Symbol]) -> list[Symbol]:
        """Add the backward pass, and return the gradient of the sum of `output` with respect to each of `sources`."""
        # A copy, because the backward pass appends nodes.
        forward_symbols = list(self._node_outputs)
        requires_gradient = set(sources)
        for symbol in forward_symbols:
            if any(operand.symbol in requires_gradient for operand in symbol.operands):
                requires_gradient.add(symbol)

        ones = self.add_node("Expand", [np.float32(1), self.get_shape_tensor(output.shape)], output.shape)
        gradients = {output: ones}
        for symbol in reversed(forward_symbols):
            if symbol not in gradients:
                continue
            for operand, pullback in symbol.operands:
                if operand in requires_gradient:
                    gradient = pullback(gradients[symbol])
                    gradients[operand] = gradients[operand] + gradient if operand in gradients else gradient
        return [gradients[source] for source in sources]

    def relu(self, x: Symbol) -> Symbol:
        def pullback(gradient: Symbol) -> Symbol:
            # A very steep HardSigmoid gives the same 0 or 1 as Sign, which is many times slower in onnxruntime.
            return gradient * self.add_node("HardSigmoid", [y], y.shape, alpha=1e30, beta=0.0)

        y: Symbol = self.add_node("Relu", [x], x.shape, operands=[Operand(x, pullback)])
        return y

    def sigmoid(self, x: Symbol) -> Symbol:
        def pullback(gradient: Symbol) -> Symbol:
            derivative = y * self.add_node("Sub", [np.float32(1), y], y.shape)
            return gradient * derivative

        y: Symbol = self.add_node("Sigmoid", [x], x.shape, operands=[Operand(x, pullback)])
        return y

    def exp(self, x: Symbol) -> Symbol:
        y: Symbol = self.add_node("Exp", [x], x.shape, operands=[Operand(x, lambda gradient: gradient * y)])
        return y

    def gather_rows(self, table: Symbol, indexes: Symbol) -> Symbol:
        return self.add_node("Gather", [table, indexes], (*indexes.shape, table.shape[1]))

    def select_last_hop(self, x: Symbol) -> Symbol:
        channel_count, hop_count, path_count = x.shape
        hop_axis = 1

        def pullback(gradient: Symbol) -> Symbol:
            # The gradient of every earlier hop is zero, so pad with `hop_count - 1` zeros in front and none behind.
            leading_padding = self.add_node("Sub", [self.get_shape_tensor((hop_count,)), np.array([1])], (1,))
            padding = self.add_node("Concat", [leading_padding, np.array([0])], (2,), axis=0)
            last_hop_gradient = gradient.reshape(channel_count, 1, path_count)
            return self.add_node("Pad", [last_hop_gradient, padding, np.float32(0), np.array([hop_axis])], x.shape)

        return self.add_node(
            "Gather", [x, np.array(-1)], (channel_count, path_count), operands=[Operand(x, pullback)], axis=hop_axis
        )

    def slice_top_left(self, matrices: Any, size: str) -> Symbol:
        starts = np.array([0, 0])
        ends = self.get_shape_tensor((size, size))
        axes = np.array([-2, -1])
        return self.add_node("Slice", [matrices, starts, ends, axes], (*matrices.shape[:-2], size, size))

    def broadcast_to_paths(self, by_request: Symbol) -> Symbol:
        # The `owners` input is a (request, path) matrix with a 1 where the path belongs to the request.
        return by_request @ self._inputs["owners"]
