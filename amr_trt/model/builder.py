"""Collects ONNX nodes and constants. It knows nothing of any one model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

# The first opset with LayerNormalization, and the last that TensorRT 8.6 reads.
OPSET = 17
IR_VERSION = 8

_SPLIT = (0, 2, 1, 3)  # Swaps tokens and heads.


@dataclass(frozen=True)
class Value:
    """A tensor in the graph. Its shape is known here, as the whole graph is static."""

    name: str
    shape: tuple[int, ...]


Operand = Value | NDArray[Any]


class GraphBuilder:
    """Nodes are named after the checkpoint's modules, so that a profile reads like the model."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._uses: Counter[str] = Counter()

    def node(
        self,
        scope: str,
        op: str,
        operands: Sequence[Operand],
        shape: tuple[int, ...] | None = None,
        **attributes: Any,
    ) -> Value:
        """Adds a node; arrays become constants. `shape` defaults to that of the first operand."""
        name = self._unique(f"{scope}/{op}")
        inputs = [self._input_name(name, operand) for operand in operands]
        self._nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        return Value(name, shape or operands[0].shape)

    def linear(self, scope: str, x: Operand, weight: NDArray[Any], bias: NDArray[Any]) -> Value:
        product = self.node(scope, "MatMul", [x, weight], (*x.shape[:-1], weight.shape[1]))
        return self.node(scope, "Add", [product, bias])

    def reshape(self, scope: str, x: Value, *shape: int) -> Value:
        return self.node(scope, "Reshape", [x, np.array(shape, dtype=np.int64)], shape)

    def transpose(self, scope: str, x: Value, *order: int) -> Value:
        shape = tuple(x.shape[axis] for axis in order)
        return self.node(scope, "Transpose", [x], shape, perm=order)

    def attend(self, scope: str, query: Value, key: Value, value: Value) -> Value:
        """Attention over what `heads` gave, with the heads joined again.

        Scale the queries' weights beforehand, and not the product: that keeps it in FP16's range.
        """
        batch, heads, tokens, width = query.shape
        scores = self.node(scope, "MatMul", [query, key], (batch, heads, tokens, key.shape[3]))
        shares = self.node(scope, "Softmax", [scores], axis=-1)
        y = self.transpose(scope, self.node(scope, "MatMul", [shares, value], query.shape), *_SPLIT)
        return self.reshape(scope, y, batch, tokens, heads * width)

    def heads(self, scope: str, x: Value, count: int, *, keys: bool = False) -> Value:
        y = self.reshape(scope, x, *x.shape[:2], count, x.shape[2] // count)
        return self.transpose(scope, y, *((0, 2, 3, 1) if keys else _SPLIT))

    def layer_norm(
        self, scope: str, x: Value, gain: NDArray[Any], bias: NDArray[Any], epsilon: float
    ) -> Value:
        # As one op, TensorRT sums the squares in FP32. Spelt out, they overflow FP16.
        return self.node(scope, "LayerNormalization", [x, gain, bias], axis=-1, epsilon=epsilon)

    def gelu(self, scope: str, x: Value) -> Value:
        y = self.node(scope, "Erf", [self.node(scope, "Div", [x, np.array(2**0.5)])])
        y = self.node(scope, "Mul", [x, self.node(scope, "Add", [y, np.array(1.0)])])
        return self.node(scope, "Mul", [y, np.array(0.5)])

    def slice(self, scope: str, x: Value, axis: int, start: int, stop: int) -> Value:
        bounds = [np.array([number], np.int64) for number in (start, stop, axis)]
        shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
        return self.node(scope, "Slice", [x, *bounds], shape)

    def tokens(self, scope: str, x: Value) -> Value:
        """A feature map as one vector for each cell, in row order."""
        _, channels, rows, columns = x.shape
        return self.transpose(scope, self.reshape(scope, x, 1, channels, rows * columns), 0, 2, 1)

    def finish(self, name: str, source: Value, outputs: Mapping[str, Value]) -> onnx.ModelProto:
        """The model. Each output takes its key as its name, so no node may read an output."""
        public_names = {value.name: public for public, value in outputs.items()}
        for node in self._nodes:
            node.output[0] = public_names.get(node.output[0], node.output[0])
        graph = helper.make_graph(
            self._nodes,
            name,
            [_declare(source.name, source)],
            [_declare(public, value) for public, value in outputs.items()],
            self._constants,
        )
        return helper.make_model(
            graph,
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="amr_trt",
        )

    def _input_name(self, node_name: str, operand: Operand) -> str:
        if isinstance(operand, Value):
            return operand.name
        # NumPy 1 and 2 promote differently, so folded weights can arrive as float64.
        values = operand.astype(np.float32) if operand.dtype.kind == "f" else operand
        name = self._unique(f"{node_name}/constant")
        self._constants.append(numpy_helper.from_array(values, name))
        return name

    def _unique(self, name: str) -> str:
        earlier = self._uses[name]
        self._uses[name] += 1
        return f"{name}_{earlier}" if earlier else name


def _declare(name: str, value: Value) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, value.shape)
