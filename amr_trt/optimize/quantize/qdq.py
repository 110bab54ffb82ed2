"""Q/DQ graphs as TensorRT wants them: symmetric, on each layer's inputs, with float biases."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

from amr_trt.model.graph import state_kernel_shapes
from amr_trt.optimize.quantize.calibrate import InputSteps, rounded
from amr_trt.optimize.quantize.layers import OPERATORS, QuantizableLayer
from amr_trt.optimize.quantize.rounding import Floats, compensated


class Variants:
    """ONNX Runtime quantizes every layer once. A variant takes some layers from that graph."""

    def __init__(
        self,
        original: onnx.ModelProto,
        layers: Sequence[QuantizableLayer],
        calibration: Mapping[str, InputSteps],
        feed: dict[str, Floats],
    ) -> None:
        self._original = original
        graph = _quantize_all(original, layers, calibration, feed).graph
        self._weights = {t.name: t for t in (*graph.initializer, *original.graph.initializer)}
        producers = {name: node for node in graph.node for name in node.output}
        nodes = {node.name: node for node in original.graph.node}
        quantized = {node.name: node for node in graph.node}
        self._replacements: dict[str, list[onnx.NodeProto]] = {}
        for layer in layers:
            node, pairs = _copy(nodes[layer.name]), []
            for index, role in enumerate(("input", "weight")):
                dq = _copy(producers[quantized[layer.name].input[index]])
                q = _copy(producers[dq.input[0]])
                # Each layer gets pairs of its own, as a shared pair can keep TensorRT from fusing.
                q.name, dq.name = f"{layer.name}/{role}_q", f"{layer.name}/{role}_dq"
                q.input[0], q.output[0], dq.input[0] = node.input[index], q.name, q.name
                node.input[index] = dq.output[0] = dq.name
                pairs += [q, dq]
            if layer.operator == "Conv":
                self._round_weights(node, pairs[2], calibration[layer.input])
            self._replacements[layer.name] = [*pairs, node]

    def graph(self, int8: Collection[str]) -> bytes:
        proto = onnx.ModelProto()
        proto.CopyFrom(self._original)
        graph = proto.graph
        del graph.node[:], graph.initializer[:], graph.value_info[:]
        for node in self._original.graph.node:
            graph.node.extend(self._replacements[node.name] if node.name in int8 else [node])
        # Weights that no node at this level read before may be read by a subgraph.
        read_before = {name for node in self._original.graph.node for name in node.input}
        used = {t.name for t in self._original.graph.initializer} - read_before
        used |= {name for node in graph.node for name in node.input}
        graph.initializer.extend(t for name, t in self._weights.items() if name in used)
        state_kernel_shapes(proto)
        return bytes(proto.SerializeToString())

    def _round_weights(
        self, node: onnx.NodeProto, weight_q: onnx.NodeProto, inputs: InputSteps
    ) -> None:
        """Rounding shifts each output channel's mean, and the bias takes that back at no cost."""
        bias_name = node.input[2] if len(node.input) > 2 else ""
        computed = bias_name and bias_name not in self._weights
        if computed or inputs.mean is None or inputs.rounded_mean is None:
            return
        weights, steps = (numpy_helper.to_array(self._weights[n]) for n in weight_q.input[:2])
        if node.name in inputs.covariances:
            int8 = compensated(weights, steps, inputs.covariances[node.name])
            name = weight_q.input[0] = f"{node.name}/rounded_weight"
            self._weights[name] = numpy_helper.from_array(int8, name)
        else:
            int8 = rounded(weights, steps.reshape(-1, *[1] * (weights.ndim - 1)))

        def mean_output(kernel: Floats, mean: Floats) -> Floats:
            by_group = mean.reshape(-1, kernel.shape[1])
            seen = np.repeat(by_group, len(kernel) // len(by_group), axis=0)
            sums = kernel.reshape(*kernel.shape[:2], -1).sum(axis=2)
            return np.asarray((sums * seen).sum(axis=1), np.float32)

        bias = mean_output(weights, inputs.mean) - mean_output(int8, inputs.rounded_mean)
        if bias_name:
            bias += numpy_helper.to_array(self._weights[bias_name])
        name = f"{node.name}/corrected_bias"
        self._weights[name] = numpy_helper.from_array(bias, name)
        del node.input[2:]
        node.input.append(name)


def _quantize_all(
    proto: onnx.ModelProto,
    layers: Sequence[QuantizableLayer],
    calibration: Mapping[str, InputSteps],
    feed: dict[str, Floats],
) -> onnx.ModelProto:
    class OneFrame:
        """It insists on calibrating, though every range that it finds is overridden."""

        feeds = iter([feed])

        def get_next(self) -> dict[str, Floats] | None:
            return next(self.feeds, None)

    overrides = {
        name: [{"scale": np.array(c.step, np.float32), "zero_point": np.array(0, np.int8)}]
        for name, c in calibration.items()
    }
    with tempfile.TemporaryDirectory() as folder, _without_its_advice():
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(proto, source)
        quantization.quantize_static(
            source,
            result,
            OneFrame(),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=list(OPERATORS),
            nodes_to_quantize=[layer.name for layer in layers],
            per_channel=True,
            activation_type=quantization.QuantType.QInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={
                "ActivationSymmetric": True,
                "WeightSymmetric": True,
                "AddQDQPairToWeight": True,
                "QuantizeBias": False,
                "QDQDisableWeightAdjustForInt32Bias": True,
                "OpTypesToExcludeOutputQuantization": list(OPERATORS),
                "TensorQuantOverrides": overrides,
            },
        )
        return onnx.load(result)


@contextmanager
def _without_its_advice() -> Iterator[None]:
    """It logs to the root logger, which would gain a handler and repeat each line of ours."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


def _copy(node: onnx.NodeProto) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    return copy
