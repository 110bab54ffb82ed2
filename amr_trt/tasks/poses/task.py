"""Poses as a task."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np

from amr_trt.core.geometry import Placement
from amr_trt.core.image import Bytes
from amr_trt.core.kernels import KernelMemory
from amr_trt.core.results import Detections, Result, Selection, Tensor, not_finite
from amr_trt.core.task import Packed, ResultTopic, Tensors
from amr_trt.tasks.boxes.decode import select
from amr_trt.tasks.boxes.messages import DETECTIONS
from amr_trt.tasks.boxes.task import Boxes
from amr_trt.tasks.poses.comparison import PoseTrial, poses_mismatch
from amr_trt.tasks.poses.head import COCO17, SEEN, PoseHead
from amr_trt.tasks.poses.kernels import PoseKernels
from amr_trt.tasks.poses.messages import KeypointPacker

_KEYPOINTS = ResultTopic("keypoints", DETECTIONS, costly=True)
# Lines through COCO17: the face, the arms by the shoulders, the legs by the hips, and both flanks.
_LINES = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_LIMB, _JOINT = (0, 255, 255), (255, 80, 255)


class Poses(Boxes):
    trial = PoseTrial()
    topics = (*Boxes.topics, _KEYPOINTS)

    def __init__(self, boxes: Boxes, poses: PoseHead, names: tuple[str, ...]) -> None:
        super().__init__(boxes.head, boxes._outputs, boxes.labels)
        self.poses, self.keypoint_names, self._packer = poses, names, KeypointPacker(names)

    def decode(self, outputs: Tensors, placement: Placement, selection: Selection) -> Detections:
        found, rows = select(outputs, self.head, placement, selection)
        found.keypoints = points = self.poses.of(outputs, rows)
        if not np.isfinite(points).all():
            raise not_finite()
        points[..., :2] = placement.points_to_image(points[..., :2])
        return found

    def kernels(self, memory: KernelMemory) -> PoseKernels:
        return PoseKernels(self.head, self.poses, self._packer, self._outputs, memory)

    def pack(self, topic: ResultTopic, result: Result, ids: Sequence[int] = ()) -> Packed:
        if topic == _KEYPOINTS:
            return self._packer.pack(result.frame, result.detections, ids)
        return super().pack(topic, result, ids)

    def draw(self, bgr: Bytes, result: Result, ids: Sequence[int] = ()) -> Bytes:
        return super().draw(draw_poses(bgr, result.detections.keypoints), result, ids)

    def mismatch(self, pairs: Sequence[tuple[Tensors, Tensors]], quantized: bool) -> str:
        of_boxes = super().mismatch(pairs, quantized)
        return of_boxes or poses_mismatch(self.head, self.poses, pairs, quantized)


def draw_poses(bgr: Bytes, keypoints: Tensor | None) -> Bytes:
    """A copy of the picture with the keypoints that are seen. Seventeen are joined as a person."""
    canvas = np.array(bgr, order="C")
    line = max(round(max(canvas.shape) / 400), 1)
    for pose in [] if keypoints is None else keypoints.tolist():
        seen = {n: (round(x), round(y)) for n, (x, y, sure) in enumerate(pose) if sure >= SEEN}
        for joints in _LINES if len(pose) == len(COCO17) else ():
            for start, end in pairwise(joints):
                if start in seen and end in seen:
                    cv2.line(canvas, seen[start], seen[end], _LIMB, line, cv2.LINE_AA)
        for point in seen.values():
            cv2.circle(canvas, point, line + 1, _JOINT, cv2.FILLED, cv2.LINE_AA)
    return canvas
