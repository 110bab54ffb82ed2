"""An export's inputs and outputs, made those that a slot holds: one colour image, and float32.

A graph that needs none of this is left byte for byte, since its hash finds its cached plans.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIZE_INPUT = "orig_target_sizes"
GREY = "amr_trt/grey"  # The node that makes grey of colour.
_FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
_LUMA = (0.299, 0.587, 0.114)  # Of red, green and blue, as in OpenCV and Pillow.
_CAST = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
# TensorRT computes in none of these, even to cast them.
_WIDENED = (
    *(TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64),
    *(TensorProto.INT8, TensorProto.INT16),
)


def fix_size_input(model: onnx.ModelProto, size: tuple[int, int]) -> None:
    """RT-DETR's own export also takes the image's size. This makes that a constant.

    Boxes then come in the network's pixels. Any other graph is left as it is.
    """
    if any(tensor.name == SIZE_INPUT for tensor in model.graph.initializer):
        return
    for tensor in [tensor for tensor in model.graph.input if tensor.name == SIZE_INPUT]:
        kind = helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)
        model.graph.initializer.append(numpy_helper.from_array(np.array([size], kind), SIZE_INPUT))
        model.graph.input.remove(tensor)
        _declare_outputs(model)


def _declare_outputs(model: onnx.ModelProto) -> None:
    """Shape inference loses its way in the decoder, but the last TopK says how many rows come."""
    if not (rows := _first_top_k(model.graph, "scores")):
        return
    shapes = {"labels": (1, rows), "boxes": (1, rows, 4), "scores": (1, rows)}
    for tensor in model.graph.output:
        if tensor.name in shapes:
            kind = tensor.type.tensor_type.elem_type
            tensor.type.CopyFrom(helper.make_tensor_type_proto(kind, shapes[tensor.name]))


def declare_queries(graph: onnx.GraphProto) -> None:
    """The same for a decoder's own scores and boxes. The first TopK chooses its queries."""
    shapes = {tensor.name: tensor.type.tensor_type.shape.dim for tensor in graph.output}
    if shapes.keys() & {"pred_boxes", "dets"} and (queries := _first_top_k(graph)):
        for axes in (axes for axes in shapes.values() if len(axes) > 2):
            for axis, length in zip(axes, (1, queries), strict=False):
                if axis.dim_value < 1:
                    axis.dim_value = length


def _first_top_k(graph: onnx.GraphProto, output: str = "") -> int:
    """Its k, or 0 if that is no constant. With an `output`, of the one that gives it."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            stored[node.output[0]] = node.attribute[0].t
        elif node.op_type == "TopK" and output in ("", node.output[0]):
            k = stored.get(node.input[-1])
            return 0 if k is None else int(numpy_helper.to_array(k).item())
    return 0


def without_half(graph: onnx.GraphProto) -> None:
    """An FP16 export with the same weights in FP32. `precision` then decides, as for any other."""
    stored = list(graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and (attribute.name, attribute.i) == ("to", HALF):
                attribute.i = _FLOAT
            stored.append(attribute.t)
            without_half(attribute.g)
    for tensor in (tensor for tensor in stored if tensor.data_type == HALF):
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for known in (*graph.input, *graph.value_info, *graph.output):
        if known.type.tensor_type.elem_type == HALF:
            known.type.tensor_type.elem_type = _FLOAT


def colour_input(graph: onnx.GraphProto, image: onnx.ValueInfoProto) -> None:
    """A graph that takes grey then takes RGB. The weights add up to 1, so it makes no difference
    that the pixels were normalised first."""
    grey, luma = _renamed(graph, image.name, GREY), f"{GREY}/luma"
    weights = np.array(_LUMA, np.float32).reshape(1, 3, 1, 1)
    # Not an initializer, which an old file would have to list among its inputs.
    graph.node.insert(
        0, helper.make_node("Constant", [], [luma], luma, value=numpy_helper.from_array(weights))
    )
    graph.node.insert(
        1, helper.make_node("Conv", [image.name, luma], [grey], grey, kernel_shape=[1, 1])
    )
    image.type.tensor_type.shape.dim[1].dim_value = 3


def float_outputs(graph: onnx.GraphProto) -> None:
    """Class numbers may come as integers of any width."""
    for tensor in graph.output:
        kind = tensor.type.tensor_type.elem_type
        if kind in _WIDENED:
            _widen(graph, kind)
        elif kind in _CAST:
            whole = _renamed(graph, tensor.name, f"{tensor.name}/whole")
            tensor.type.tensor_type.elem_type = _FLOAT
            graph.node.append(helper.make_node("Cast", [whole], [tensor.name], to=_FLOAT))


def _widen(graph: onnx.GraphProto, kind: int) -> None:
    """Every tensor of that type becomes float32, which holds any class number exactly."""
    quantizers = [node for node in graph.node if node.op_type.endswith("uantizeLinear")]
    kept = {name for node in quantizers for name in (*node.input, *node.output)}
    stored = [(tensor.name, tensor) for tensor in graph.initializer]
    for index, node in reversed(list(enumerate(graph.node))):
        for attribute in node.attribute:
            stored.append((node.output[0], attribute.t))
            if node.op_type == "Cast" and (attribute.name, attribute.i) == ("to", kind):
                attribute.i = TensorProto.INT32  # It still drops any fraction.
                name, node.output[0] = node.output[0], f"{node.output[0]}/whole"
                cast = helper.make_node("Cast", node.output, [name], to=_FLOAT)
                graph.node.insert(index + 1, cast)
    for name, tensor in stored:
        if tensor.data_type == kind and name not in kept:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    weights = {tensor.name for tensor in graph.initializer}
    listed = [tensor for tensor in graph.input if tensor.name in weights]
    for known in (*listed, *graph.value_info, *graph.output):
        if known.type.tensor_type.elem_type == kind and known.name not in kept:
            known.type.tensor_type.elem_type = _FLOAT


def _renamed(graph: onnx.GraphProto, old: str, new: str) -> str:
    """For every node, but not for the graph's own inputs and outputs."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            _renamed(attribute.g, old, new)
    for known in graph.value_info:
        if known.name == old:
            known.name = new
    return new
