"""Instance masks as a task."""

from collections.abc import Sequence

import cv2
import numpy as np

from amr_trt.core.cdr import pack_pixels
from amr_trt.core.drawing import class_colour
from amr_trt.core.geometry import Placement
from amr_trt.core.image import Bytes
from amr_trt.core.instances import MAX_INSTANCES
from amr_trt.core.kernels import KernelMemory
from amr_trt.core.results import Detections, Result, Selection
from amr_trt.core.task import Packed, ResultTopic, Tensors
from amr_trt.tasks.boxes.decode import select
from amr_trt.tasks.boxes.task import Boxes
from amr_trt.tasks.instances.comparison import InstanceTrial, instances_mismatch
from amr_trt.tasks.instances.head import InstanceHead
from amr_trt.tasks.instances.kernels import InstanceKernels

_INSTANCES = ResultTopic("instances", "sensor_msgs/msg/Image", costly=True)


class Instances(Boxes):
    has_instances = True
    trial = InstanceTrial()
    topics = (*Boxes.topics, _INSTANCES)

    def __init__(self, boxes: Boxes, masks: InstanceHead) -> None:
        super().__init__(boxes.head, boxes._outputs, boxes.labels)
        self.masks = masks

    def decode(self, outputs: Tensors, placement: Placement, selection: Selection) -> Detections:
        found, rows = select(outputs, self.head, placement, selection, MAX_INSTANCES)
        found.instances = self.masks.decode(outputs, rows, found.boxes, placement)
        return found

    def kernels(self, memory: KernelMemory) -> InstanceKernels:
        return InstanceKernels(self.head, self.masks, self._outputs, memory)

    def pack(self, topic: ResultTopic, result: Result, ids: Sequence[int] = ()) -> Packed:
        if topic != _INSTANCES:
            return super().pack(topic, result, ids)
        found, frame = result.detections, result.frame
        if found.instances is None:  # Tracks that have just been reset stand in with no boxes.
            return pack_pixels(frame, np.zeros((frame.image.height, frame.image.width), np.uint8))
        return pack_pixels(frame, found.instances.numbered(found.boxes))

    def draw(self, bgr: Bytes, result: Result, ids: Sequence[int] = ()) -> Bytes:
        return super().draw(draw_instances(bgr, result.detections, ids), result, ids)

    def mismatch(self, pairs: Sequence[tuple[Tensors, Tensors]], quantized: bool) -> str:
        of_boxes = super().mismatch(pairs, quantized)
        return of_boxes or instances_mismatch(self.head, self.masks, pairs, quantized)


def draw_instances(bgr: Bytes, found: Detections, ids: Sequence[int] = ()) -> Bytes:
    """A copy of the picture with each object tinted, in a colour that stays with its track."""
    canvas = np.array(bgr, order="C")
    if found.instances is not None:
        numbers = found.instances.numbered(found.boxes)
        colours = np.zeros((256, 1, 3), np.uint8)
        for row in range(len(found)):
            colours[row + 1] = class_colour(ids[row] if len(ids) and ids[row] >= 0 else row, 1)
        cv2.add(canvas >> 1, cv2.applyColorMap(numbers, colours >> 1), canvas, numbers)
    return canvas
