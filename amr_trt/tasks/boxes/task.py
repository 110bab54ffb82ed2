"""Detection as a task."""

from collections.abc import Sequence

import numpy as np

from amr_trt.core.drawing import class_colour, draw_captioned
from amr_trt.core.geometry import Placement
from amr_trt.core.image import Bytes
from amr_trt.core.kernels import KernelMemory
from amr_trt.core.results import Detections, Result, Selection
from amr_trt.core.task import Packed, ResultTopic, Shapes, Task, Tensors
from amr_trt.tasks.boxes.comparison import boxes_mismatch
from amr_trt.tasks.boxes.decode import postprocess
from amr_trt.tasks.boxes.head import Head
from amr_trt.tasks.boxes.kernels import BoxKernels
from amr_trt.tasks.boxes.messages import DETECTIONS, pack
from amr_trt.tasks.boxes.trial import BoxTrial


class Boxes(Task):
    has_boxes = True
    trial = BoxTrial()
    topics: Sequence[ResultTopic] = (ResultTopic("detections", DETECTIONS),)

    def __init__(self, head: Head, outputs: Shapes, labels: tuple[str, ...]) -> None:
        self.head, self._outputs, self.labels = head, outputs, labels

    def decode(self, outputs: Tensors, placement: Placement, selection: Selection) -> Detections:
        head, tensors = self.candidates(outputs, selection)
        return postprocess(tensors, head, placement, selection)

    def candidates(self, outputs: Tensors, selection: Selection) -> tuple[Head, Tensors]:
        """The tensors that have a row for each candidate, and how to read them."""
        return self.head, outputs

    def kernels(self, memory: KernelMemory) -> BoxKernels:
        return BoxKernels(self.head, self._outputs, memory)

    def pack(self, topic: ResultTopic, result: Result, ids: Sequence[int] = ()) -> Packed:
        return pack(result, ids)

    def draw(self, bgr: Bytes, result: Result, ids: Sequence[int] = ()) -> Bytes:
        return draw_boxes(bgr, result.detections, result.labels, ids)

    def mismatch(self, pairs: Sequence[tuple[Tensors, Tensors]], quantized: bool) -> str:
        return boxes_mismatch(self.head, pairs, quantized)


def draw_boxes(
    bgr: Bytes, found: Detections, labels: Sequence[str], ids: Sequence[int] = ()
) -> Bytes:
    """A copy of the picture, with the best boxes on top. A negative ID is none."""
    canvas, boxes = np.array(bgr, order="C"), []
    for row, (*box, score, label) in enumerate(found.rows.tolist()):
        track = f"#{ids[row]}" if ids and ids[row] >= 0 else ""
        boxes.append((box, f"{labels[int(label)]}{track} {score:.2f}", class_colour(label, 0.6)))
    draw_captioned(canvas, boxes)
    return canvas
