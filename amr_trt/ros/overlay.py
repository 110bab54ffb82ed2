"""A result drawn on its picture, on a thread of its own, and only while somebody watches.

A frame's pixels are copied only after its result has gone on. The result comes before them from
the model's thread, or after them from the perceiver's. The people to be masked may come later
still, from another model. Whichever is last starts the drawing.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import cv2
from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image

from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes
from amr_trt.core.observers import Observers
from amr_trt.core.options import options_of, setting
from amr_trt.core.results import Result, Tensor
from amr_trt.core.task import Task
from amr_trt.ros.logs import Problems
from amr_trt.ros.names import topic_name
from amr_trt.sensors.camera.compressed import CompressedPicture
from amr_trt.sensors.camera.messages import pack_compressed
from amr_trt.tasks.boxes.masking import LiveMasking

_FORMAT = "bgr8; jpeg compressed bgr8"  # As image_transport words it.
_QUALITY = [cv2.IMWRITE_JPEG_QUALITY, 75]
_MOST_KEPT, _PATIENCE_NS = 8, 10**9  # Frames wait for their people within these limits.

_Shown = tuple[Result, Sequence[int]]


@dataclass(frozen=True)
class OverlayConfig:
    overlay_max_px: int = setting(
        960, "The longer side of `overlay/compressed` and the live view.", between=(64, 4096)
    )
    overlay_rate_hz: float = setting(
        10.0, "The most pictures a second that those two show of a camera.", between=(0.1, 60)
    )


OVERLAY_OPTIONS = options_of(OverlayConfig)


@dataclass
class _KeptFrame:
    frame: Frame
    shown: _Shown | None = None


class Overlay:
    """`draw_more` adds to the picture what no model found."""

    def __init__(
        self,
        node: Node,
        prefix: str,
        task: Task,
        config: OverlayConfig,
        problems: Problems,
        masking: LiveMasking | None = None,
        draw_more: Callable[[Bytes, Frame], None] | None = None,
    ) -> None:
        self._node, self._task, self._problems, self._draw_more = node, task, problems, draw_more
        self.config, self.masking = config, masking
        self.pictures: Observers[[Result, bytes]] = Observers()  # As JPEG, on the drawing thread.
        self._raw = node.create_publisher(Image, topic := topic_name(prefix, "overlay"), 1)
        self._compressed = node.create_publisher(CompressedImage, f"{topic}/compressed", 1)
        self._painter = ThreadPoolExecutor(1, "overlay")
        self._painting: Future[None] | None = None
        self._period_ns, self._due_ns = round(1e9 / config.overlay_rate_hz), 0
        self._lock = threading.Lock()  # For the rest.
        self._shown: _Shown | None = None  # The last result.
        self._kept: list[_KeptFrame] = []
        self._known_ns = 0  # Of the last frame that was drawn with its people known.

    def show(self, result: Result, ids: Sequence[int]) -> None:
        """Of each result, once it is published. Its pixels may be gone."""
        with self._lock:
            self._shown = result, ids
            self._start()

    def keep(self, frame: Frame) -> None:
        """Of each frame, while its pixels last. One that comes during a drawing is left out."""
        if not (self._raw.get_subscription_count() or self._wants_jpeg(frame)):
            with self._lock:
                self._kept = []
        elif (self.masking or not self._kept) and (not self._painting or self._painting.done()):
            kept = _KeptFrame(frame.kept())
            with self._lock:
                self._kept = [*self._kept, kept][-_MOST_KEPT:]
                self._start()

    def mask(self, frame: Frame, people: Tensor) -> None:
        """Tells of the people that any of the camera's models has found."""
        if self.masking:
            self.masking.add(frame, people)
            with self._lock:
                self._start()

    def close(self) -> None:
        self._painter.shutdown()
        self._shown, self._kept = None, []
        for publisher in (self._raw, self._compressed):
            self._node.destroy_publisher(publisher)

    def _wants_jpeg(self, frame: Frame) -> bool:
        due = frame.arrived_ns >= self._due_ns
        return due and bool(self.pictures or self._compressed.get_subscription_count())

    def _start(self) -> None:
        """Draws the newest frame that is ready. If no people are known for long, that is grey."""
        if not (self._kept and self._shown):
            return
        shown_ns = self._shown[0].frame.arrived_ns
        for kept in self._kept:
            kept.shown = self._shown if kept.frame.arrived_ns == shown_ns else kept.shown
        # The perceiver may have shed a frame's result.
        self._kept = [k for k in self._kept if k.shown or k.frame.arrived_ns > shown_ns]
        ready = [(replace(k.shown[0], frame=k.frame), k.shown[1]) for k in self._kept if k.shown]
        if known := [one for one in ready if not self.masking or self.masking.knows(one[0].frame)]:
            self._known_ns = known[-1][0].frame.arrived_ns
        elif not (ready and self._is_overdue()):
            return
        self._painting, self._kept = self._painter.submit(self._paint, *(known or ready)[-1]), []

    def _is_overdue(self) -> bool:
        first_ns, last_ns = (self._kept[at].frame.arrived_ns for at in (0, -1))
        waited = len(self._kept) == _MOST_KEPT or last_ns - first_ns > _PATIENCE_NS
        return waited and last_ns - self._known_ns > _PATIENCE_NS + self._period_ns

    def _paint(self, result: Result, ids: Sequence[int]) -> None:
        try:
            frame = result.frame
            picture = self.masking.masked(frame) if self.masking else frame.payload.to_bgr()
            picture = self._task.draw(picture, result, ids)
            if self._draw_more:
                self._draw_more(picture, frame)
            if self._wants_jpeg(frame):
                self._send_jpeg(picture, result)
            if self._raw.get_subscription_count():
                self._send_raw(picture, frame)
        except Exception as error:  # A debugging aid must not stop the detections.
            self._problems.add(f"Cannot draw the overlay: {error!r}. Check that cv_bridge works.")

    def _send_jpeg(self, picture: Bytes, result: Result) -> None:
        """A frame that jitter made late does not delay the next, so the mean rate is the limit."""
        arrived_ns, period_ns = result.frame.arrived_ns, self._period_ns
        on_time = arrived_ns - self._due_ns < period_ns
        self._due_ns = (self._due_ns if on_time else arrived_ns) + period_ns
        if (scale := self.config.overlay_max_px / max(picture.shape[:2])) < 1:
            size = [max(round(side * scale), 1) for side in picture.shape[1::-1]]
            picture = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
        jpeg = cv2.imencode(".jpg", picture, _QUALITY)[1].ravel()
        if self._compressed.get_subscription_count():
            message = pack_compressed(result.frame, CompressedPicture(jpeg, _FORMAT))
            self._compressed.publish(message)
        if self.pictures:
            self.pictures.notify(result, jpeg.tobytes())

    def _send_raw(self, picture: Bytes, frame: Frame) -> None:
        from cv_bridge import CvBridge

        message = CvBridge().cv2_to_imgmsg(picture, "bgr8")
        stamp = message.header.stamp
        stamp.sec, stamp.nanosec = divmod(frame.stamp_ns, 10**9)
        message.header.frame_id = frame.frame_id
        self._raw.publish(message)
