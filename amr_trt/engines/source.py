"""What the builder needs to know of an ONNX graph, and to change in it."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
import onnx
from onnx import numpy_helper

from amr_trt.core.errors import UserError, suggest
from amr_trt.engines.recipe import Shape
from amr_trt.model.graph import constants_of, image_inputs, readers_of

_SMALLEST_SPARSE = 256  # Fewer values fit the pattern by chance.


def matching_nodes(
    model: onnx.ModelProto, patterns: Sequence[str], key: str = "fp32_layers"
) -> set[str]:
    """A node with no name takes that of its output."""
    if not patterns:
        return set()
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    names, matched = [node.name for node in model.graph.node], set()
    for pattern in patterns:
        if not (found := {name for name in names if fnmatchcase(name, pattern)}):
            raise UserError(
                f"`{key}` names `{pattern}`, which matches no node. {suggest(pattern, names)}"
            )
        matched |= found
    return matched


def norm_nodes(model: onnx.ModelProto) -> set[str]:
    """Those of each norm that is spelt out, from its squares to its root, which must stay in FP32.

    FP16 ends at 65504, which 64 values of 32 pass when squared and summed. The norm then gives
    zeros, and no NaN shows it. RMSNorm is exported so, as is LayerNorm before opset 17.
    """
    stored, readers = constants_of(model.graph), readers_of(model.graph)

    def after(nodes: list[onnx.NodeProto], *operators: str) -> list[onnx.NodeProto]:
        return [n for node in nodes for n in readers[node.output[0]] if n.op_type in operators]

    def squares(node: onnx.NodeProto) -> bool:
        if node.op_type == "Pow" and node.input[1] in stored:
            return bool(np.all(numpy_helper.to_array(stored[node.input[1]]) == 2))
        return node.op_type == "Mul" and node.input[0] == node.input[1]

    found = [node for node in model.graph.node if node.op_type == "ReduceL2"]
    for square in filter(squares, model.graph.node):
        sums = after([square], "ReduceMean", "ReduceSum")
        guarded = after(sums, "Add", "Clip", "Max")
        if roots := after(sums + guarded, "Sqrt", "Pow"):
            found += [square, *sums, *guarded, *roots]
    for node in found:
        node.name = node.name or node.output[0]
    return {node.name for node in found}


def is_pruned(model: onnx.ModelProto) -> bool:
    """Whether any weight has at most two non-zeros in every four input channels."""
    for tensor in model.graph.initializer:
        if len(tensor.dims) in (2, 4) and np.prod(tensor.dims) >= _SMALLEST_SPARSE:
            kept = numpy_helper.to_array(tensor) != 0
            for axis in (0, 1) if kept.ndim == 2 else (1,):
                if kept.shape[axis] % 4 == 0 and kept.any():
                    fours = np.moveaxis(kept, axis, -1).reshape(-1, 4)
                    if fours.sum(1).max() <= 2:
                        return True
    return False


def free_axes(model: onnx.ModelProto, profile: Sequence[Shape]) -> None:
    """Make dynamic the input's axes that the profile varies, and forget what followed from them."""
    (tensor,) = image_inputs(model)
    for index, axis in enumerate(tensor.type.tensor_type.shape.dim):
        if profile[0][index] != profile[-1][index]:
            axis.dim_param = f"axis_{index}"
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
