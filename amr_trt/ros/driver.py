"""`image` and `camera_info` of a camera in this process, as its own driver would publish them.

The camera's thread copies a frame once the models have it, and only while somebody subscribes.
All else happens on a thread of its own.
"""

import struct
import threading
from collections import deque
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from rclpy.node import Node
from rclpy.qos import QoSProfile
from sensor_msgs.msg import CameraInfo
from sensor_msgs.msg import Image as ImageMessage

from amr_trt.core.cdr import pack_image
from amr_trt.core.encodings import Layout
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes, Image
from amr_trt.pipeline.health.feed import Feed
from amr_trt.ros.logs import Problems
from amr_trt.ros.middleware.send import BulkPublisher
from amr_trt.ros.names import camera_info_topic, reading_topic

_LOOK_S = 0.2  # How soon a first subscriber is noticed.
# These go out as bgr8: few subscribers read YUV, and the fourth byte of BGRx is no alpha.
_UNUSUAL = (Layout.YUYV, Layout.UYVY, Layout.NV12, Layout.NV21, Layout.BGRA)


class Driver:
    """Its topics exist from `start` to `stop`, but for those in `read`, which this process reads.

    A camera or a scene that heard us there would take this camera for its own.
    """

    def __init__(
        self,
        node: Node,
        feed: Feed,
        info: CameraInfo | None,
        read: Collection[str],
        problems: Problems,
    ) -> None:
        self._node, self._feed, self._info, self._problems = node, feed, info, problems
        camera = feed.sensor.config
        self._images = _CameraTopic(node, ImageMessage, reading_topic(camera), read)
        beside = camera_info_topic(node, camera.name, self._images.topic)
        self._infos = _CameraTopic(node, CameraInfo, beside, read)
        self._waiting: deque[Frame] = deque(maxlen=1)  # The newest wins.
        self._wants_pixels = False
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._unsubscribe: Callable[[], None] | None = None
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._stopped.clear()
        self._waiting.clear()
        self._thread = threading.Thread(target=self._run, name="driver", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()
        if self._thread:
            self._thread.join()

    def _keep(self, frame: Frame) -> None:
        """On the camera's thread."""
        self._waiting.append(frame.kept() if self._wants_pixels else frame.hollow())
        self._wake.set()

    def _run(self) -> None:
        with closing(self._images), closing(self._infos):
            while not self._stopped.is_set():
                try:
                    self._look()
                    if self._waiting:
                        self._publish(self._waiting.popleft())
                except Exception as error:  # The detections do not depend on this.
                    self._waiting.clear()
                    if self._node.context.ok():  # Else the host is shutting ROS down under us.
                        self._problems.add(f"Cannot publish {self._images.topic}: {error!r}.")
                self._wake.wait(_LOOK_S)
                self._wake.clear()
            self._listen(False)

    def _look(self) -> None:
        """At who else publishes, and who subscribes."""
        obstacle = self._images.claim()
        if obstacle or not self._info:  # Beside another's pictures, our calibration would be wrong.
            self._infos.close()
        else:
            obstacle = self._infos.claim()
        if obstacle:
            self._problems.add(f"{self._feed.name} is not published on {obstacle}")
        self._wants_pixels = self._images.is_wanted
        self._listen(self._wants_pixels or self._infos.is_wanted)

    def _listen(self, wanted: bool) -> None:
        if wanted and not self._unsubscribe:
            self._unsubscribe = self._feed.offered.subscribe(self._keep)
        elif self._unsubscribe and not wanted:
            self._unsubscribe()
            self._unsubscribe = None

    def _publish(self, frame: Frame) -> None:
        """The calibration goes first, since DDS can lose a small message behind a large one."""
        image, info = frame.image, self._info
        if info and self._infos.publisher and self._infos.is_wanted:
            if (info.width, info.height) == (image.width, image.height):
                info.header.stamp.sec, info.header.stamp.nanosec = divmod(frame.stamp_ns, 10**9)
                info.header.frame_id = frame.frame_id
                self._infos.publisher.publish(info)
            else:  # Another mode may crop the sensor, so scaling the numbers would be a guess.
                self._problems.add(
                    f"Nothing goes out on {self._infos.topic}: `calibration` is for "
                    f"{info.width}x{info.height}, but the image is {image.width}x{image.height}. "
                    "Calibrate at this size."
                )
        if image.data.size and self._images.publisher:
            self._images.publisher.send(_packed(frame))


class _CameraTopic:
    """It has a publisher only while nobody else does, so that two cameras are never mixed."""

    def __init__(self, node: Node, kind: Any, name: str, read: Collection[str]) -> None:
        self._node, self._kind, self._name = node, kind, name
        self.topic: str = node.resolve_topic_name(name)
        self._is_read = self.topic in read
        self.publisher: BulkPublisher | None = None

    @property
    def is_wanted(self) -> bool:
        return bool(self.publisher and self.publisher.readers)

    def claim(self) -> str:
        """Empty if the topic is ours. Otherwise its name, and why it is not."""
        if self._is_read:
            why = "these nodes read it"
        elif self._node.count_publishers(self.topic) > bool(self.publisher):
            why = "it has another publisher"
        else:
            if not self.publisher:
                qos = QoSProfile(depth=1)
                self.publisher = BulkPublisher(self._node, self._kind, self._name, qos)
            return ""
        self.close()
        return f"{self.topic}, as {why}. Remap one of the two, or set `publish` to false."

    def close(self) -> None:
        if self.publisher:
            self.publisher.close()
            self.publisher = None


def _packed(frame: Frame) -> Bytes:
    """As `pack_image` gives it, but NumPy copies the pixels without the GIL."""
    if frame.image.layout in _UNUSUAL:
        frame = replace(frame, payload=Image.from_array(frame.image.to_bgr()))
    pixels = frame.image.data
    head = pack_image(frame.hollow())[:-4] + struct.pack("<I", pixels.size)
    return np.concatenate([np.frombuffer(head, np.uint8), pixels])
