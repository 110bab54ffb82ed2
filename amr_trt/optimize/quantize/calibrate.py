"""The INT8 step for each layer's input: the one with the least squared error on the samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from numpy.typing import NDArray

from amr_trt.backends.cpu.backend import open_session
from amr_trt.core.errors import UserError
from amr_trt.core.progress import Progress
from amr_trt.model.description import Model
from amr_trt.optimize.quantize.layers import QuantizableLayer
from amr_trt.optimize.quantize.rounding import Floats, Patches
from amr_trt.optimize.quantize.samples import CalibrationSample

_BINS = 4096
_MIN_PEAK = 1e-2  # So that the step of a dead tensor is still a normal number in FP16.


@dataclass(frozen=True)
class InputSteps:
    """The means are by channel, before and after rounding; only a convolution's input has them.

    `covariances` holds those of its patches, by the name of each convolution that reads it.
    """

    step: float
    mean: Floats | None
    rounded_mean: Floats | None
    covariances: Mapping[str, Floats] = field(default_factory=dict)


def rounded(values: Floats, step: float | Floats) -> Floats:
    """What Q and then DQ make of `values`."""
    result: Floats = np.clip(np.rint(values / step), -128, 127) * step
    return result


def calibrate(
    model: Model,
    proto: onnx.ModelProto,
    layers: Sequence[QuantizableLayer],
    samples: Sequence[CalibrationSample],
    progress: Progress,
) -> dict[str, InputSteps]:
    """ONNX Runtime's own calibrators hold every sample's tensors at once; this holds one's."""
    names = list(dict.fromkeys(layer.input for layer in layers))
    probed = onnx.ModelProto()
    probed.CopyFrom(proto)
    del probed.graph.output[:]
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(model.name, probed.SerializeToString())

    def tensors(what: str) -> Iterator[tuple[str, Floats]]:
        for sample in progress(samples, len(samples), what):
            # Asked for the graph's input, ONNX Runtime gives a view that does not keep this alive.
            pixels = sample.tensor()
            values = session.run(names, {model.input.name: pixels})
            yield from zip(names, values, strict=True)

    peaks = dict.fromkeys(names, _MIN_PEAK)
    for name, values in tensors("Finding ranges"):
        if not np.isfinite(peak := float(np.abs(values).max())):
            raise UserError(f"`{name}` holds NaN or infinity in FP32. Check `preprocess`.")
        peaks[name] = max(peaks[name], peak)
    counts = {name: np.zeros(_BINS + 1) for name in names}
    for name, values in tensors("Calibrating"):
        bins = (np.abs(values).ravel() * np.float32(_BINS / peaks[name])).astype(np.intp)
        counts[name] += np.bincount(bins, minlength=_BINS + 1)
    steps = {name: _best_step(counts[name], peaks[name]) for name in names}
    convolved = _patches(proto, layers)
    means: dict[str, Floats] = {}
    for name, values in tensors("Measuring bias"):
        if name in convolved:
            axes = (0, *range(2, values.ndim))
            both = np.stack([values.mean(axes), rounded(values, steps[name]).mean(axes)])
            means[name] = means.get(name, 0) + both / len(samples)
            for patches in convolved[name].values():
                patches.add(values)
    calibration = {name: InputSteps(steps[name], None, None) for name in names}
    for name, (mean, rounded_mean) in means.items():
        covariances = {
            layer: covariance
            for layer, patches in convolved.pop(name).items()
            if (covariance := patches.covariance(steps[name])) is not None
        }
        calibration[name] = InputSteps(steps[name], mean, rounded_mean, covariances)
    return calibration


def _patches(
    proto: onnx.ModelProto, layers: Sequence[QuantizableLayer]
) -> dict[str, dict[str, Patches]]:
    """By tensor, and then by each convolution that reads it."""
    shapes = {tensor.name: tuple(tensor.dims) for tensor in proto.graph.initializer}
    names = {layer.name for layer in layers if layer.operator == "Conv"}
    found: dict[str, dict[str, Patches]] = {}
    for node in proto.graph.node:
        if node.name in names:
            shape = shapes[node.input[1]]
            given = (tuple(a.ints) for a in node.attribute if a.name == "dilations")
            patches = Patches(shape, next(given, (1,) * len(shape[2:])))
            found.setdefault(node.input[0], {})[node.name] = patches
    return found


def _best_step(counts: NDArray[np.float64], peak: float) -> float:
    """Clipping rare outliers buys a finer step for everything else."""
    sizes = (np.arange(len(counts)) + 0.5) * peak / _BINS
    limits = peak * np.geomspace(1 / 16, 1, 64)[:, None]
    errors = np.maximum(sizes - limits, 0) ** 2 + (limits / 127) ** 2 / 12
    # A step that FP16 holds exactly rounds alike in an FP16 engine and on the CPU.
    return float(np.float16(limits[(errors @ counts).argmin(), 0] / 127))
