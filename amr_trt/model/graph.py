"""An ONNX file as a static, batch-1 graph with one image input."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import onnx

from amr_trt.core.errors import UserError
from amr_trt.core.task import Shapes
from amr_trt.model import rewrites
from amr_trt.model.manifest import MAX_INPUT_SIDE
from amr_trt.model.quantized import fit_for_tensorrt
from amr_trt.model.rewrites import SIZE_INPUT, fix_size_input


def make_static(
    model: onnx.ModelProto, path: Path, input_size: tuple[int, int] | None
) -> onnx.ModelProto:
    """It may change `model`, which was read from `path`."""
    fit_for_tensorrt(model.graph, path)
    inputs = [tensor for tensor in image_inputs(model) if tensor.name != SIZE_INPUT]
    if len(inputs) != 1 or len(_shape(inputs[0])) != 4 or _shape(inputs[0])[1] not in (0, 1, 3):
        found = listed({tensor.name: _shape(tensor) for tensor in inputs}) or "none"
        raise UserError(
            f"{path} has inputs: {found}. Export it with one, 1 x 3 x height x width, or with 1 "
            "channel for grey."
        )
    batch, channels, height, width = _shape(inputs[0])
    if batch > 1:
        raise UserError(f"{path} has a batch size of {batch}. Export it with batch 1.")
    if input_size is None and not (width and height):
        raise UserError(f"{path} takes any image size. Give `input_size` in a manifest.")
    size = input_size or (width, height)
    if width not in (0, size[0]) or height not in (0, size[1]):
        raise UserError(
            f"{path} takes {width}x{height}, but `input_size` is {size[0]}x{size[1]}. "
            "Correct or remove `input_size`."
        )
    if max(size) > MAX_INPUT_SIDE:
        raise UserError(
            f"{path} takes {width}x{height}, over the limit of {MAX_INPUT_SIDE} a side."
        )
    ends = (*model.graph.input, *model.graph.output)
    if any(tensor.type.tensor_type.elem_type == rewrites.HALF for tensor in ends):
        rewrites.without_half(model.graph)
    fix_size_input(model, size)
    rewrites.float_outputs(model.graph)
    if channels == 1:
        rewrites.colour_input(model.graph, inputs[0])
    static = (1, 3, size[1], size[0])
    if _shape(inputs[0]) != static or not all(map(all, output_shapes(model).values())):
        for axis, length in zip(inputs[0].type.tensor_type.shape.dim, static, strict=True):
            axis.dim_value = length
        del model.graph.value_info[:]
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        rewrites.declare_queries(model.graph)
    return checked_static(model, path)


def checked_static(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    if len(inputs := image_inputs(model)) != 1:
        raise UserError(f"{path} has {len(inputs)} inputs. Export it with one.")
    for tensor in (*image_inputs(model), *model.graph.output):
        if tensor.type.tensor_type.elem_type != onnx.TensorProto.FLOAT or not all(_shape(tensor)):
            raise UserError(
                f"{path}: {listed({tensor.name: _shape(tensor)})} is not float32 of fixed shape. "
                "Export the model in FP32 with static axes; the engine is still built in FP16."
            )
    return model


def takes_grey(model: onnx.ModelProto) -> bool:
    return any(node.name == rewrites.GREY for node in model.graph.node)


def image_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [tensor for tensor in model.graph.input if tensor.name not in weights]


def input_of(model: onnx.ModelProto) -> tuple[str, tuple[int, ...]]:
    """Its name and its shape."""
    (tensor,) = image_inputs(model)
    return tensor.name, _shape(tensor)


def output_shapes(model: onnx.ModelProto) -> Shapes:
    return {tensor.name: _shape(tensor) for tensor in model.graph.output}


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def operators(model: onnx.ModelProto) -> frozenset[str]:
    """The exporter's."""
    return frozenset(node.op_type for node in model.graph.node if node.name != rewrites.GREY)


def last_operators(model: onnx.ModelProto) -> frozenset[str]:
    """What is done to the last layers' values on the way out, which no shape shows."""
    makers = {name: node for node in model.graph.node for name in node.output}
    waiting, found = [tensor.name for tensor in model.graph.output], set()
    while waiting:
        node = makers.pop(waiting.pop(), None)
        if node is not None and node.op_type not in ("Conv", "Gemm", "MatMul", "Sigmoid", "Shape"):
            found.add(node.op_type)
            waiting.extend(name for name in node.input if name)
    return frozenset(found)


def stem_px(model: onnx.ModelProto) -> int:
    """The side of the largest kernel that reads colours. A vision transformer's is its patch."""
    shapes = {name: tensor.dims for name, tensor in constants_of(model.graph).items()}
    sides = [0]
    for node in model.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        if node.op_type == "Conv" and len(shape := shapes.get(node.input[1], ())) == 4:
            sides.append(shape[2] * (shape[1] == 3))
    return max(sides)


def ranked_classes(model: onnx.ModelProto) -> int:
    """RT-DETR's postprocessor, which D-FINE and DEIM share, ranks all pairs of query and class,
    and divides a pair's place by the number of classes. Any other graph gives 0."""
    stored, readers = constants_of(model.graph), readers_of(model.graph)
    ranks = [n for n in model.graph.node if n.op_type == "TopK" and n.output[0] == "scores"]
    waiting = [node.output[1] for node in ranks if SIZE_INPUT in stored]
    while waiting:
        for node in readers[waiting.pop()]:
            if node.op_type == "Cast":
                waiting.append(node.output[0])
            elif node.op_type in ("Div", "Mod") and node.input[1] in stored:
                count = onnx.numpy_helper.to_array(stored[node.input[1]])
                return int(count.item()) if count.size == 1 and 0 < count < 2**16 else 0
    return 0


def constants_of(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    return {tensor.name: tensor for tensor in graph.initializer} | {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if node.op_type == "Constant" and node.attribute[0].name == "value"
    }


def read_inside(node: onnx.NodeProto) -> Iterator[str]:
    """The tensors that its subgraphs read."""
    for attribute in node.attribute:
        yield from (tensor.name for tensor in attribute.g.output)
        for inner in attribute.g.node:
            yield from (*inner.input, *read_inside(inner))


def readers_of(graph: onnx.GraphProto) -> defaultdict[str, list[onnx.NodeProto]]:
    """By tensor."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in (*node.input, *read_inside(node)):
            readers[name].append(node)
    return readers


def state_kernel_shapes(model: onnx.ModelProto) -> None:
    """ONNX lets a convolution leave it out. TensorRT 8.6 needs it where weights pass Q/DQ."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        stated = any(attribute.name == "kernel_shape" for attribute in node.attribute)
        if node.op_type in ("Conv", "ConvTranspose") and node.input[1] in shapes and not stated:
            sides = shapes[node.input[1]][2:]
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", sides))


def is_quantized(model: onnx.ModelProto) -> bool:
    return "QuantizeLinear" in operators(model)


def listed(shapes: Shapes) -> str:
    return ", ".join(
        f"`{name}` {'x'.join(str(n or '?') for n in shape)}" for name, shape in shapes.items()
    )


def _shape(tensor: onnx.ValueInfoProto) -> tuple[int, ...]:
    """A dynamic axis reads 0."""
    return tuple(max(axis.dim_value, 0) for axis in tensor.type.tensor_type.shape.dim)
