"""The layers that can run in INT8: convolutions, and matrix products with fixed weights."""

import math
from collections import defaultdict
from dataclasses import dataclass

import onnx

from amr_trt.core.errors import UserError
from amr_trt.model.description import Model

OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_PER_CHANNEL_OPSET = 13


@dataclass(frozen=True)
class QuantizableLayer:
    """`fed_by` names the layers whose output reaches its input with no other layer between."""

    name: str
    operator: str
    input: str
    multiply_adds: int
    fed_by: frozenset[str]


def prepared(model: Model) -> onnx.ModelProto:
    """The same function, with shapes, a name for each layer, and an opset that has our Q/DQ."""
    proto = onnx.load_from_string(model.read_graph())
    if any(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in proto.graph.node):
        raise UserError(
            f"{model.name} is quantized already. Run it as it is, or give the original."
        )
    opset = next(entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx"))
    if opset < _PER_CHANNEL_OPSET:
        try:
            proto = onnx.version_converter.convert_version(proto, _PER_CHANNEL_OPSET)
        except Exception as error:  # Its errors share no base class.
            raise UserError(
                f"{model.name} has opset {opset}, and INT8 needs {_PER_CHANNEL_OPSET}. Converting "
                f"it failed ({str(error).splitlines()[0][:160]}). Export it again, with opset 17."
            ) from None
    proto.ir_version = max(proto.ir_version, 7)
    _hoist_weights(proto.graph)
    taken = set()
    for index, node in enumerate(proto.graph.node):
        while not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_{index}"
        taken.add(node.name)
    return onnx.shape_inference.infer_shapes(proto, data_prop=True)


def find_layers(proto: onnx.ModelProto) -> tuple[list[QuantizableLayer], int]:
    """Also the whole graph's multiply-adds, which count attention's products too."""
    graph = proto.graph
    weights = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    shapes = weights | {
        tensor.name: tuple(max(axis.dim_value, 1) for axis in tensor.type.tensor_type.shape.dim)
        for tensor in (*graph.input, *graph.value_info, *graph.output)
    }
    layers, total = [], 0
    sources: defaultdict[str, frozenset[str]] = defaultdict(frozenset)  # By tensor.
    for node in graph.node:
        if node.op_type not in OPERATORS:
            if node.op_type != "Shape":  # It reads no values.
                reaching = frozenset[str]().union(*(sources[name] for name in node.input))
                sources.update((name, reaching) for name in node.output if name)
            continue
        first, second, result = (shapes.get(n) or (1,) for n in (*node.input[:2], node.output[0]))
        count = {
            "Conv": math.prod(result) * math.prod(second[1:]),
            "ConvTranspose": math.prod(first) * math.prod(second[1:]),
            "Gemm": math.prod(first) * result[-1],
            "MatMul": math.prod(result) * first[-1],
        }[node.op_type]
        total += count
        fixed = node.input[1] in weights and node.input[0] not in weights
        if fixed and (node.op_type != "MatMul" or len(second) == 2):
            fed_by = sources[node.input[0]]
            layers.append(QuantizableLayer(node.name, node.op_type, node.input[0], count, fed_by))
            sources[node.output[0]] = frozenset([node.name])
    return layers, total


def _hoist_weights(graph: onnx.GraphProto) -> None:
    """The quantizer knows weights only as initializers, and old exporters list those as inputs."""
    wanted = {name for n in graph.node if n.op_type in OPERATORS for name in n.input[1:]}
    for node in list(graph.node):
        constant = node.op_type == "Constant" and node.attribute[0].name == "value"
        if constant and node.output[0] in wanted:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            graph.node.remove(node)
    weights = {tensor.name for tensor in graph.initializer}
    for tensor in [tensor for tensor in graph.input if tensor.name in weights]:
        graph.input.remove(tensor)
