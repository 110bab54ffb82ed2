"""Dense depth as a task."""

from collections.abc import Sequence

import cv2
import numpy as np

from amr_trt.core.cdr import pack_pixels
from amr_trt.core.geometry import Placement, interpolated
from amr_trt.core.image import Bytes
from amr_trt.core.kernels import KernelMemory
from amr_trt.core.results import DepthMap, Detections, Result, Selection, not_finite
from amr_trt.core.task import Packed, ResultTopic, Task, Tensors
from amr_trt.tasks.depth.comparison import DepthTrial, depth_mismatch
from amr_trt.tasks.depth.kernels import DepthHead, DepthMapKernels


class DenseDepth(Task):
    """Its topic is not `depth`, which is where a camera's own depth comes in."""

    trial = DepthTrial()
    topics = (ResultTopic("depth_map", "sensor_msgs/msg/Image", costly=True),)

    def __init__(self, head: DepthHead) -> None:
        self.head, self.has_metric_depth = head, head.metric

    def decode(self, outputs: Tensors, placement: Placement, selection: Selection) -> Detections:
        head = self.head
        if not np.isfinite(outputs[head.tensor]).all():
            raise not_finite()
        across, down = axes = head.axes(placement)
        cells = outputs[head.tensor].ravel()[down.offsets[:, None] + across.offsets]
        if head.metric:  # To blend in a cell with no depth would invent an obstacle.
            cells[cells <= 0] = np.nan
        xs, ys = (np.arange(n) + 0.5 for n in (placement.image_width, placement.image_height))
        extent = [axis.low + far * axis.cells * axis.step for far in (0, 1) for axis in axes]
        return head.found(interpolated(cells, xs, ys, extent))

    def kernels(self, memory: KernelMemory) -> DepthMapKernels:
        return DepthMapKernels(self.head, memory)

    def pack(self, topic: ResultTopic, result: Result, ids: Sequence[int] = ()) -> Packed:
        assert result.detections.depth
        return pack_pixels(result.frame, result.detections.depth.values)

    def draw(self, bgr: Bytes, result: Result, ids: Sequence[int] = ()) -> Bytes:
        return draw_depth(bgr, result.detections.depth)

    def mismatch(self, pairs: Sequence[tuple[Tensors, Tensors]], quantized: bool) -> str:
        return depth_mismatch(self.head, pairs, quantized)


def draw_depth(bgr: Bytes, depth: DepthMap | None) -> Bytes:
    """A copy of the picture, of any size, tinted from blue to red over this frame's own range.

    Red is near for metres, and otherwise the largest value, which is near for inverse depth.
    """
    canvas = np.array(bgr, order="C")
    if depth is None or not (known := np.isfinite(depth.values)).any():
        return canvas
    values = -np.log(depth.values) if depth.metric else depth.values
    low, high = values[known].min(), values[known].max()
    levels = np.where(known, 1 + 254 * (values - low) / max(high - low, 1e-9), 0).astype(np.uint8)
    fitted = cv2.resize(levels, canvas.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    tinted = cv2.addWeighted(canvas, 0.3, cv2.applyColorMap(fitted, cv2.COLORMAP_TURBO), 0.7, 0)
    return np.asarray(cv2.copyTo(tinted, fitted, canvas))
