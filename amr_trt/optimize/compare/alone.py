"""Each INT8 layer's own error: it runs alone, on the CPU, on the reference's input to it."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx
from numpy.typing import NDArray

from amr_trt.cpu.backend import open_session
from amr_trt.model.description import Model

_ROUNDING = ("QuantizeLinear", "DequantizeLinear", "Constant")


def own_errors(
    reference: Model,
    candidate: Model,
    tensors: Iterable[str],
    inputs: Sequence[NDArray[np.float32]],
) -> dict[str, float]:
    """By output tensor. In a whole run, a sound layer that magnifies an error looks as guilty."""
    whole = onnx.load_from_string(reference.read_graph())
    known = {name for node in whole.graph.node for name in node.output} | {reference.input_name}
    apart, names = _taken_apart(onnx.load_from_string(candidate.read_graph()), tensors, known)
    if not names:
        return {}
    fed = [tensor.name for tensor in apart.graph.input]
    needed = list(dict.fromkeys(fed + names))
    del whole.graph.output[:]
    whole.graph.output.extend(onnx.ValueInfoProto(name=name) for name in needed)
    first = open_session(reference.name, whole.SerializeToString())
    second = open_session(candidate.name, apart.SerializeToString())
    signal, noise = np.zeros(len(names)), np.zeros(len(names))
    for pixels in inputs:
        exact = dict(zip(needed, first.run(needed, {reference.input_name: pixels}), strict=True))
        for index, values in enumerate(second.run(None, {name: exact[name] for name in fed})):
            # Variance, since a large bias would hide the loss of all that the layer adds to it.
            signal[index] += exact[names[index]].var(dtype=np.float64)
            noise[index] += np.square(values - exact[names[index]], dtype=np.float64).mean()
    errors = np.sqrt(noise / np.maximum(signal, 1e-12)).tolist()
    return {name: error for name, error in zip(names, errors, strict=True) if np.isfinite(error)}


def _taken_apart(
    proto: onnx.ModelProto, tensors: Iterable[str], known: set[str]
) -> tuple[onnx.ModelProto, list[str]]:
    """A graph of unconnected layers, each with its Q/DQ; and the tensors that they mirror."""
    graph = proto.graph
    producers = {name: node for node in graph.node for name in node.output}
    weights = {tensor.name: tensor for tensor in graph.initializer}

    def sources(node: onnx.NodeProto) -> set[str]:
        found = set(filter(None, node.input))
        for name in list(found):
            if name in producers and producers[name].op_type in _ROUNDING:
                found |= sources(producers[name])
        return found

    rounding = {node.output[0] for node in graph.node if node.op_type in _ROUNDING}
    available = known | rounding | weights.keys()
    names = [name for name in tensors if sources(producers[name]) <= available]
    used = {source for name in names for source in sources(producers[name])}
    nodes = [node for node in graph.node if node.output[0] in used & rounding]
    for name in names:
        nodes.append(onnx.NodeProto())
        nodes[-1].CopyFrom(producers[name])
        nodes[-1].output[:] = [f"{output}/alone" for output in producers[name].output]
    fed = sorted(used - rounding - weights.keys())
    apart = onnx.helper.make_graph(
        nodes,
        "alone",
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in fed],
        [onnx.ValueInfoProto(name=f"{name}/alone") for name in names],
        [tensor for name, tensor in weights.items() if name in used],
    )
    versions = {"opset_imports": proto.opset_import, "ir_version": proto.ir_version}
    return onnx.helper.make_model(apart, **versions), names
