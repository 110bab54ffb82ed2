"""The memory and the launch of `depth_map.cu`."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from amr_trt.core.backend import Slot
from amr_trt.core.cdr import copy_for_message, pack_pixels
from amr_trt.core.frame import Frame
from amr_trt.core.geometry import Placement
from amr_trt.core.kernels import (
    BLOCK_THREADS,
    EXAMPLE_FRAME,
    EXAMPLE_PLACEMENT,
    MAP_BLOCK,
    DecodeKernels,
    ImageMemory,
    KernelMemory,
    KernelSource,
    Launch,
)
from amr_trt.core.results import DepthMap, Detections, Tensor, not_finite

_THREADS = 300 * BLOCK_THREADS
_NO_ROWS = np.empty((0, 6), np.float32)


class DepthHead(NamedTuple):
    """An output of `size` that covers the network's input. Sizes are width, height."""

    tensor: str
    size: tuple[int, int]
    input_size: tuple[int, int]
    metric: bool

    def found(self, values: Tensor) -> Detections:
        return Detections(_NO_ROWS, has_boxes=False, depth=DepthMap(values, self.metric))


class DepthMapKernels(DecodeKernels):
    def __init__(self, head: DepthHead, memory: KernelMemory) -> None:
        self._head, self._memory, self._image = head, memory, ImageMemory(memory, pixel_bytes=4)
        self._placement: Placement | None = None
        self._spoilt, spoilt = memory.mapped(4)
        whole = {"CELLS": math.prod(head.size), "METRIC": head.metric}
        file = Path(__file__).with_name("depth_map.cu")
        source = KernelSource.of(file, whole, {}, {"MapBlock": MAP_BLOCK})
        arguments = memory.frame_block(MAP_BLOCK.itemsize), memory.tensor(head.tensor), spoilt
        self.work = [Launch(source, "enlarge", _THREADS, arguments)]

    def prepare(self, slot: Slot) -> None:
        if (at := slot.placement) is not self._placement:
            axes = at.map_axes(self._head.input_size, self._head.size)
            self._memory.set_frame_block(self._image.map_block(at, axes))
            self._placement = at

    def read(self, slot: Slot) -> Detections:
        if self._spoilt[0]:
            self._spoilt[0] = 0
            raise not_finite()
        return self._head.found(self._copied(slot.frame, slot.placement))

    def rehearse(self) -> None:
        values = self._copied(EXAMPLE_FRAME, EXAMPLE_PLACEMENT)
        self._head.found(values)
        pack_pixels(EXAMPLE_FRAME, values)

    def _copied(self, frame: Frame, at: Placement) -> Tensor:
        return copy_for_message(frame, self._image.pixels(at, np.float32))
