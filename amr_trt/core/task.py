"""What a kind of model must tell the rooms above, which know no more of its outputs than this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from amr_trt.core.image import Bytes
from amr_trt.core.kernels import DecodeKernels, KernelMemory
from amr_trt.core.results import Detections, Result, Selection, Tensor
from amr_trt.core.trial import TrialRules

Tensors = Mapping[str, Tensor]
Packed = bytes | memoryview  # A view may hold scarce memory, so whoever keeps it takes a copy.
Shapes = dict[str, tuple[int, ...]]
_ROUNDING = 0.02  # Of an array's largest value. A task that knows better overrides its uses.


class ResultTopic(NamedTuple):
    """`name` is below the camera's and the model's. `type` is such as `sensor_msgs/msg/Image`."""

    name: str
    type: str
    costly: bool = False  # Whether it is packed only while somebody listens.


class Task(ABC):
    """What one model's outputs mean. A subclass is a kind of model.

    `pack` and `draw` take labels from the result, which may come from a later update of the model.
    """

    has_boxes = False
    has_instances = False  # Whether each box has a mask.
    has_metric_depth = False
    keypoint_names: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # Of its boxes.
    mask_labels: Mapping[str, tuple[str, ...]] = MappingProxyType({})  # By each mask's name.
    topics: Sequence[ResultTopic]  # Each gets a message for every result.
    trial = TrialRules()  # What an update to a model of this kind must show.

    @abstractmethod
    def decode(self, outputs: Tensors, placement: Any, selection: Selection) -> Detections:
        """On the CPU. This is also the reference for the kernels."""

    def kernels(self, memory: KernelMemory) -> DecodeKernels | None:
        """For one slot on the GPU. With none, `decode` runs on the host, at the cost of a wait."""
        return None

    @abstractmethod
    def pack(self, topic: ResultTopic, result: Result, ids: Sequence[int] = ()) -> Packed:
        """A message's CDR. `ids` has each box's track, or a negative number where it has none."""

    def latched(self, stamp_ns: int) -> Mapping[ResultTopic, bytes]:
        """Messages that are published once, and kept for late subscribers."""
        return {}

    @abstractmethod
    def draw(self, bgr: Bytes, result: Result, ids: Sequence[int] = ()) -> Bytes:
        """A copy of the picture, with the result on it."""

    def mismatch(self, pairs: Sequence[tuple[Tensors, Tensors]], quantized: bool) -> str:
        """How an engine's outputs, the second of each pair, are wrong beyond rounding; or ""."""
        for known, given in pairs:
            if name := _first_apart(known, given):
                return f"its `{name}` differs from the known answer"
        return ""

    def data_change(self, golden: Tensors, now: Tensors) -> str:
        """How a frame's `Detections.data` differs from a golden run's, beyond rounding; or ""."""
        name = _first_apart(golden, now)
        return name and f"its `{name}` has other values"


def _first_apart(first: Tensors, second: Tensors) -> str:
    for name in {**first, **second}:
        if name not in first or name not in second or first[name].shape != second[name].shape:
            return name
        slack = _ROUNDING * np.abs(first[name]).max(initial=0)
        if not np.allclose(first[name], second[name], 0, slack):
            return name
    return ""


class PeopleFinder(Protocol):
    """How a frame's inference also finds all who may be people, for masking."""

    def hindrance(self, task: Task, selection: Selection) -> str:
        """Why this model cannot; empty if it can."""

    def widened(self, task: Task, selection: Selection) -> Selection: ...

    def split(
        self, found: Detections, task: Task, selection: Selection
    ) -> tuple[Detections, Tensor | None]:
        """What `selection` alone would have given; and the people, unless some may be missing."""
