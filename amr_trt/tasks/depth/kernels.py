"""The memory and the launch of `depth_map.cu`."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from amr_trt.core.backend import Slot
from amr_trt.core.geometry import MapAxis, Placement
from amr_trt.core.kernels import BLOCK_THREADS, DecodeKernels, KernelMemory, KernelSource, Launch
from amr_trt.core.result_image import MAP_BLOCK, ResultImage
from amr_trt.core.results import DepthMap, Detections, Tensor, not_finite

_THREADS = 300 * BLOCK_THREADS
_NO_ROWS = np.empty((0, 6), np.float32)


class DepthHead(NamedTuple):
    """An output of `size` that covers the network's input. Sizes are width, height."""

    tensor: str
    size: tuple[int, int]
    input_size: tuple[int, int]
    metric: bool

    def axes(self, at: Placement) -> list[MapAxis]:
        return at.map_axes(self.input_size, self.size)

    def found(self, values: Tensor) -> Detections:
        return Detections(_NO_ROWS, has_boxes=False, depth=DepthMap(values, self.metric))


class DepthMapKernels(DecodeKernels):
    def __init__(self, head: DepthHead, memory: KernelMemory) -> None:
        self._head, self._memory, self._image = (
            head,
            memory,
            ResultImage(memory, np.float32, head.axes),
        )
        flag, spoilt = memory.mapped(4)
        self._spoilt = flag.data
        whole = {"CELLS": math.prod(head.size), "METRIC": head.metric}
        file = Path(__file__).with_name("depth_map.cu")
        source = KernelSource.of(file, whole, {}, {"MapBlock": MAP_BLOCK})
        arguments = memory.frame_block(MAP_BLOCK.itemsize), memory.tensor(head.tensor), spoilt
        self.work = [Launch(source, "enlarge", _THREADS, arguments)]

    def prepare(self, slot: Slot) -> None:
        if block := self._image.prepare(slot.frame, slot.placement):
            self._memory.set_frame_block(block)

    def read(self, slot: Slot) -> Detections:
        if self._spoilt[0]:
            self._spoilt[0] = 0
            raise not_finite()
        return self._head.found(self._image.take())

    def rehearse(self) -> None:
        if (values := self._image.rehearse()) is not None:
            self._head.found(values)
