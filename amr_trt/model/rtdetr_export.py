"""RT-DETR's own export, which also takes the image's size, as a graph of one input."""

import numpy as np
import onnx
from onnx import numpy_helper

SIZE_INPUT = "orig_target_sizes"


def fix_size_input(model: onnx.ModelProto, size: tuple[int, int]) -> None:
    """Boxes then come in the network's pixels. Any other graph is left as it is."""
    if any(tensor.name == SIZE_INPUT for tensor in model.graph.initializer):
        return
    for tensor in [tensor for tensor in model.graph.input if tensor.name == SIZE_INPUT]:
        kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)
        model.graph.initializer.append(numpy_helper.from_array(np.array([size], kind), SIZE_INPUT))
        model.graph.input.remove(tensor)
        _declare_outputs(model)


def _declare_outputs(model: onnx.ModelProto) -> None:
    """Shape inference loses its way in the decoder, but the last TopK says how many rows come."""
    makers = {name: node for node in model.graph.node for name in node.output}
    top = makers.get("scores")
    if top is None or top.op_type != "TopK" or len(top.input) != 2:
        return
    values = [tensor for tensor in model.graph.initializer if tensor.name == top.input[1]]
    if (maker := makers.get(top.input[1])) is not None and maker.op_type == "Constant":
        values = [attribute.t for attribute in maker.attribute if attribute.name == "value"]
    if not values:
        return
    rows = int(numpy_helper.to_array(values[0]).item())
    shapes = {"labels": (1, rows), "boxes": (1, rows, 4), "scores": (1, rows)}
    for tensor in model.graph.output:
        if tensor.name in shapes:
            kind = tensor.type.tensor_type.elem_type
            tensor.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shapes[tensor.name]))
