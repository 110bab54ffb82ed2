"""Where one camera's results from one model are published."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from rclpy.node import Node
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from amr_trt.frames.colour import to_bgr
from amr_trt.frames.drawing import draw, draw_masks
from amr_trt.frames.results import MAX_CANDIDATES, MAX_DETECTIONS, Result
from amr_trt.model.description import MaskHead
from amr_trt.ros.logs import Problems
from amr_trt.ros.masks import MaskTopics
from amr_trt.ros.names import topic_name
from amr_trt.ros.pack import pack


class Outlet:
    def __init__(self, node: Node, camera: str, model: str, heads: Sequence[MaskHead]) -> None:
        """With `heads` there is no `detections`, where an empty array would mean a clear road."""
        self._node, prefix = node, topic_name(camera, model)
        self._masks = MaskTopics(node, prefix, heads) if heads else None
        # Reliable suits every subscriber, and at depth 1 a stalled one holds nothing back.
        self._publishers = (
            self._masks.publishers
            if self._masks
            else [node.create_publisher(Detection2DArray, topic_name(prefix, "detections"), 1)]
        )
        self._overlay = node.create_publisher(Image, topic_name(prefix, "overlay"), 1)
        self.topic: str = self._publishers[0].topic_name
        self.problems = Problems(node)
        self.tap: Callable[[str, bytes], None] | None = None  # Gets each topic's, once it is out.
        self._painter = ThreadPoolExecutor(1, "overlay")
        self._painting: Future[None] | None = None

    def publish(self, result: Result, ids: Sequence[int] = ()) -> None:
        if self._masks:
            self._masks.publish(result, self.tap)
        else:
            self._publishers[0].publish(message := pack(result, ids))
            if self.tap:
                self.tap(self.topic, message)
        if result.detections.truncated:
            self.problems.add(
                f"{self.topic} has only the best of over {MAX_CANDIDATES} candidates or "
                f"{MAX_DETECTIONS} detections. Raise `score`."
            )
        if self._paints and (kept := self.kept(result)).frame.image.data.size:
            self._painting = self._painter.submit(self._paint, kept, ids)

    def kept(self, result: Result) -> Result:
        """One that outlasts its frame's buffer. It has pixels only if the overlay wants them."""
        image = result.frame.image
        pixels = image.data if self._paints else image.data[:0]
        if pixels.flags.writeable:  # It may be a buffer that the next frame reuses.
            pixels = pixels.copy()
            pixels.flags.writeable = False
        return replace(result, frame=replace(result.frame, image=image.stored_in(pixels)))

    @property
    def _paints(self) -> bool:
        idle = not self._painting or self._painting.done()
        return bool(self._overlay.get_subscription_count()) and idle

    def close(self) -> None:
        self._painter.shutdown()
        for publisher in (*self._publishers, self._overlay):
            self._node.destroy_publisher(publisher)

    def _paint(self, result: Result, ids: Sequence[int]) -> None:
        try:
            from cv_bridge import CvBridge

            bgr, rows, masks = (
                to_bgr(result.frame.image),
                result.detections.rows,
                result.detections.masks,
            )
            picture = draw_masks(bgr, masks) if masks else draw(bgr, rows, result.labels, ids)
            message = CvBridge().cv2_to_imgmsg(picture, "bgr8")
            stamp = message.header.stamp
            stamp.sec, stamp.nanosec = divmod(result.frame.stamp_ns, 10**9)
            message.header.frame_id = result.frame.frame_id
            self._overlay.publish(message)
        except Exception as error:  # A debugging aid must not stop the detections.
            self.problems.add(f"Cannot draw the overlay: {error!r}. Check that cv_bridge works.")
