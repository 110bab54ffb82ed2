"""The ResNet, with each batch norm folded into the convolution before it."""

from dataclasses import dataclass

import numpy as np

from amr_trt.model.builder import GraphBuilder, Value
from amr_trt.model.checkpoint import Checkpoint

_BATCH_NORM_EPSILON = 1e-5
_STAGE_STRIDES = (1, 2, 2, 2)

# The names of a convolution and of its batch norm.
_Unit = tuple[str, str]


@dataclass(frozen=True)
class _Naming:
    stem: _Unit
    stages: tuple[str, ...]
    branch: tuple[_Unit, ...]
    shortcut: _Unit


def _transformers_unit(name: str) -> _Unit:
    return f"{name}.convolution", f"{name}.normalization"


# Fine-tuned checkpoints hold either timm's ResNet or transformers' own. Only the names differ.
_ROOT = "model.backbone.conv_encoder.model"
_TIMM = _Naming(
    stem=("conv1", "bn1"),
    stages=tuple(f"layer{stage + 1}" for stage in range(4)),
    branch=(("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3")),
    shortcut=("downsample.0", "downsample.1"),
)
_TRANSFORMERS = _Naming(
    stem=_transformers_unit("embedder.embedder"),
    stages=tuple(f"encoder.stages.{stage}.layers" for stage in range(4)),
    branch=tuple(_transformers_unit(f"layer.{index}") for index in range(3)),
    shortcut=_transformers_unit("shortcut"),
)


class Backbone:
    """Adds the nodes from pixels to a feature map with one cell per 32×32 of them."""

    def __init__(self, graph: GraphBuilder, checkpoint: Checkpoint) -> None:
        self._graph = graph
        self._checkpoint = checkpoint
        uses_timm = f"{_ROOT}.{_TRANSFORMERS.stem[0]}.weight" not in checkpoint
        self._naming = _TIMM if uses_timm else _TRANSFORMERS

    def features(self, pixels: Value) -> Value:
        x = self._stem(pixels)
        for name, stride in zip(self._naming.stages, _STAGE_STRIDES, strict=True):
            stage = f"{_ROOT}.{name}"
            x = self._bottleneck(f"{stage}.0", x, stride, projects=True)
            for block in range(1, self._checkpoint.count(stage)):
                x = self._bottleneck(f"{stage}.{block}", x, 1, projects=False)
        return x

    def _stem(self, pixels: Value) -> Value:
        x = self._relu(_ROOT, self._conv(_ROOT, self._naming.stem, pixels, kernel=7, stride=2))
        shape = _strided(x, x.shape[1], 2)
        return self._graph.node(
            _ROOT, "MaxPool", [x], shape, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
        )

    def _bottleneck(self, scope: str, x: Value, stride: int, *, projects: bool) -> Value:
        narrow, spatial, widen = self._naming.branch
        y = self._relu(scope, self._conv(scope, narrow, x))
        y = self._relu(scope, self._conv(scope, spatial, y, kernel=3, stride=stride))
        if projects:
            x = self._conv(scope, self._naming.shortcut, x, stride=stride)
        y = self._conv(scope, widen, y, channels=x.shape[1])
        return self._relu(scope, self._graph.node(scope, "Add", [y, x]))

    def _conv(
        self,
        scope: str,
        unit: _Unit,
        x: Value,
        kernel: int = 1,
        stride: int = 1,
        channels: int | None = None,
    ) -> Value:
        conv, norm = (f"{scope}.{name}" for name in unit)
        weight = self._checkpoint.tensor(f"{conv}.weight", channels, x.shape[1], kernel, kernel)
        gain, bias, mean, variance = (
            self._checkpoint.tensor(f"{norm}.{part}", len(weight))
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        if variance.min() < 0:
            raise self._checkpoint.error(f"holds a negative variance in `{norm}.running_var`")
        scale = gain / np.sqrt(variance + _BATCH_NORM_EPSILON)
        return self._graph.node(
            conv,
            "Conv",
            [x, weight * scale[:, None, None, None], bias - mean * scale],
            _strided(x, len(weight), stride),
            kernel_shape=[kernel, kernel],
            strides=[stride, stride],
            pads=[kernel // 2] * 4,
        )

    def _relu(self, scope: str, x: Value) -> Value:
        return self._graph.node(scope, "Relu", [x])


def _strided(x: Value, channels: int, stride: int) -> tuple[int, ...]:
    """The shape after an odd kernel that is padded by half its size: lengths round up."""
    height, width = ((length + stride - 1) // stride for length in x.shape[2:])
    return 1, channels, height, width
