"""The memory and the launch of `poses.cu`, which follow those of the boxes."""

from pathlib import Path

import numpy as np

from amr_trt.core.backend import Slot
from amr_trt.core.kernels import EXAMPLE_FRAME, PLACEMENT_FIELDS, KernelMemory, KernelSource, Launch
from amr_trt.core.results import MAX_DETECTIONS, Detections, not_finite
from amr_trt.core.task import Shapes
from amr_trt.tasks.boxes.head import MAX_FRACTION, Head
from amr_trt.tasks.boxes.kernels import KEPT_BLOCK, BoxKernels
from amr_trt.tasks.poses.head import PoseHead
from amr_trt.tasks.poses.messages import KeypointPacker


class PoseKernels(BoxKernels):
    def __init__(
        self,
        head: Head,
        poses: PoseHead,
        packer: KeypointPacker,
        outputs: Shapes,
        memory: KernelMemory,
    ) -> None:
        super().__init__(head, outputs, memory)
        host, points = memory.mapped(4 + 12 * MAX_DETECTIONS * poses.count)
        self._spoilt = host[:4].data.cast("f")
        self._points = host[4:].view(np.float32).reshape(MAX_DETECTIONS, poses.count, 3)
        self._packer, self._last = packer, Detections.of([], [], [])
        stride, step = poses.columns.steps(outputs)
        whole = {"KEYPOINTS": poses.count, "NUMBERS": poses.numbers, "STRIDE": stride, "STEP": step}
        width, height = poses.input_size
        whole |= {"FIRST": poses.columns.first, "INPUT_WIDTH": width, "INPUT_HEIGHT": height}
        real = {"MAX_FRACTION": MAX_FRACTION}
        structs = {"Placement": np.dtype(PLACEMENT_FIELDS), "Kept": KEPT_BLOCK}
        source = KernelSource.of(Path(__file__).with_name("poses.cu"), whole, real, structs)
        arguments = self._block, self._kept, memory.tensor(poses.columns.tensor), points
        self.work = [*self.work, Launch(source, "gather", MAX_DETECTIONS * poses.count, arguments)]

    def prepare(self, slot: Slot) -> None:
        super().prepare(slot)
        self._spoilt[0] = 0

    def read(self, slot: Slot) -> Detections:
        found = super().read(slot)
        if self._spoilt[0]:
            raise not_finite()
        found.keypoints = self._points[: len(found)].copy()
        self._last = Detections(found.rows, keypoints=found.keypoints)
        return found

    def rehearse(self) -> None:
        super().rehearse()
        self._packer.pack(EXAMPLE_FRAME, self._last, ())  # This warms memory of the likely size.
