"""The memory and the launches of `instances.cu`, which follow those of the boxes."""

import math
from pathlib import Path

import numpy as np

from amr_trt.core.backend import Slot
from amr_trt.core.image import Bytes
from amr_trt.core.instances import MAX_INSTANCES, InstanceMasks
from amr_trt.core.kernels import BLOCK_THREADS, KernelMemory, KernelSource, Launch
from amr_trt.core.result_image import MAP_BLOCK, ResultImage
from amr_trt.core.results import Detections, not_finite
from amr_trt.core.task import Shapes
from amr_trt.tasks.boxes.head import Head
from amr_trt.tasks.boxes.kernels import KEPT_BLOCK, BoxKernels
from amr_trt.tasks.instances.head import LOGIT_SCALE, MAX_LOGIT, InstanceHead

_THREADS = 300 * BLOCK_THREADS  # One for each word of a VGA image.
_PATCHES = np.dtype(
    [
        ("count", "i4"),
        ("starts", "i4", (MAX_INSTANCES + 1,)),
        *((name, "i4", (MAX_INSTANCES, 2)) for name in ("first", "size")),
        ("pixels", "i4", (MAX_INSTANCES, 4)),
    ]
)
_ANSWER = np.dtype(
    [
        ("spoilt", "i4"),
        ("cells", "i4"),
        ("patches", "i4", (MAX_INSTANCES, 3)),
        ("extents", "f4", (MAX_INSTANCES, 4)),
    ]
)


class InstanceKernels(BoxKernels):
    def __init__(
        self, head: Head, masks: InstanceHead, outputs: Shapes, memory: KernelMemory
    ) -> None:
        super().__init__(head, outputs, memory)
        self._image, self._last = ResultImage(memory, np.uint8, masks.axes), (0, 0)
        self._map, mapped_map = memory.mapped(MAP_BLOCK.itemsize)
        host, answer = memory.mapped(_ANSWER.itemsize)
        self._totals, tables = host[:8].view(np.int32), host.view(_ANSWER)[0]
        self._patches, self._extents = tables["patches"], tables["extents"]
        most_bytes = 2 * MAX_INSTANCES * math.prod(masks.size)
        host, host_logits = memory.mapped(most_bytes)
        self._logits = host.view(np.int16)
        sizes = MAP_BLOCK.itemsize, _PATCHES.itemsize, most_bytes
        block, patches, logits = map(memory.scratch, sizes)
        stride, step = masks.weights.steps(outputs)
        whole = {
            "WEIGHTS_STRIDE": stride,
            "WEIGHTS_STEP": step,
            "PLANES": masks.planes,
            "CELLS": math.prod(masks.size),
            "MAX_INSTANCES": MAX_INSTANCES,
        }
        real = {"LOGIT_SCALE": LOGIT_SCALE, "MAX_LOGIT": MAX_LOGIT}
        structs = {
            "MapBlock": MAP_BLOCK,
            "Kept": KEPT_BLOCK,
            "Patches": _PATCHES,
            "Answer": _ANSWER,
        }
        source = KernelSource.of(Path(__file__).with_name("instances.cu"), whole, real, structs)
        weights = memory.tensor(masks.weights.tensor) + 4 * masks.weights.first * step
        kept, factors = self._kept, (weights, memory.tensor(masks.prototypes))
        filled = logits, host_logits, answer
        self.work = [
            *self.work,
            Launch(source, "lay_out", MAX_INSTANCES, (mapped_map, kept, block, patches, answer)),
            Launch(source, "fill", _THREADS, (block, kept, patches, *factors, *filled)),
            Launch(source, "paint", _THREADS, (block, patches, logits)),
        ]

    def prepare(self, slot: Slot) -> None:
        super().prepare(slot)
        if block := self._image.prepare(slot.frame, slot.placement):
            self._map.data[:] = block

    def read(self, slot: Slot) -> Detections:
        found = super().read(slot)
        spoilt, cells = self._totals.tolist()
        if spoilt:
            raise not_finite()
        if len(found) > MAX_INSTANCES:
            found = Detections(found.rows[:MAX_INSTANCES], truncated=True)
        self._last = len(found), cells
        found.instances = self._copied(*self._last, self._image.take())
        return found

    def rehearse(self) -> None:
        super().rehearse()
        if (painted := self._image.rehearse()) is not None:
            example = self._copied(*self._last, painted)  # This warms memory of the likely size.
            example.numbered(example.extents)

    def _copied(self, count: int, cells: int, painted: Bytes) -> InstanceMasks:
        tables = self._patches[:count].copy(), self._extents[:count].copy()
        height, width = painted.shape
        return InstanceMasks(self._logits[:cells].copy(), *tables, (width, height), painted, count)
