"""Collects ONNX nodes and constants. It knows nothing of DETR."""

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
