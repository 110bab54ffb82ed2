"""One camera's frames into the pipeline, from a topic or from a device, and what went wrong."""

import threading
from collections.abc import Callable
from time import monotonic

import numpy as np
from rclpy.node import Node

from amr_trt.core.backend import Buffer
from amr_trt.core.errors import FrameError, GpuFault
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes
from amr_trt.core.process import raise_thread
from amr_trt.core.sensor import CameraConfig
from amr_trt.pipeline.health.feed import Feed
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.ros.logs import Problems
from amr_trt.ros.middleware.subscription import ImageSubscription
from amr_trt.ros.middleware.transport import in_use
from amr_trt.ros.names import topic_name
from amr_trt.sensors.camera.messages import COMPRESSED_IMAGE
from amr_trt.sources.camera import Camera

SILENCE_S = 5.0
_MOST_PINNED = 64 * 2**20  # Pinned memory is never freed, and a message may prove to be no image.


class Intake:
    def __init__(self, node: Node, config: CameraConfig, pipeline: Pipeline) -> None:
        self._node, self.config, self._scheduler = node, config, pipeline.scheduler
        self._realtime_priority = pipeline.config.realtime_priority
        self._prepared_thread: threading.Thread | None = None
        self.feed = Feed(config.name, self._scheduler)
        # One or the other gets a topic's every message: to keep, or to copy with its arrival.
        self.tap: Callable[[bytes, bool], None] | None = None
        self.landed_tap: Callable[[memoryview, int], None] | None = None
        self._lost = 0
        self._lease: Buffer | None = None  # Of the message that is being taken.
        self.problems = Problems(node)
        self._heard_s = monotonic()
        self._source: Camera | ImageSubscription
        if config.source:
            self._source = Camera(
                config.source,
                self,
                config.frame_id or config.name or "camera",
                lambda: int(node.get_clock().now().nanoseconds),
                width=config.width,
                height=config.height,
                fps=config.fps,
            )
            self.name, self.feed.loops = self._source.name, self._source.loops
        else:
            topic = config.topic or topic_name(config.name, "image")
            self._source = ImageSubscription(
                node,
                topic,
                self._receive,
                self._prepare_thread,
                self._scheduler.fail,
                landing=self if pipeline.topics_fill_buffers else None,
                sensor=type(self.feed.sensor),
            )
            self.name = self._source.topic
            if (transport := in_use()).shortage and not transport.our_profile:
                node.get_logger().warning(f"{self.name} may lose frames: {transport.shortage}")
        self.feed.name = self.name

    def start(self) -> None:
        self._heard_s = monotonic()
        self._source.start()

    def stop(self) -> None:
        self._source.stop()

    @property
    def lost(self) -> int | None:
        """On the way to us from a topic. None while that cannot be told."""
        return self._source.losses.count if isinstance(self._source, ImageSubscription) else 0

    @property
    def lost_is_estimate(self) -> bool:
        return isinstance(self._source, ImageSubscription) and self._source.losses.estimated

    def count_lost(self) -> int | None:
        """Also warns, if there are more."""
        lost = self.lost
        if lost and lost > self._lost and isinstance(self._source, ImageSubscription):
            self._lost = lost
            found = f"{lost} frames from {self.name} never reached us"
            if self.lost_is_estimate:
                found = f"By their stamps, about {found}, unless the camera skipped them"
            self.problems.add(f"{found}. {self._source.advice()}")
        return lost

    def silence(self) -> str:
        """Empty while frames come."""
        if (silent_s := monotonic() - self._heard_s) < SILENCE_S:
            return ""
        message = f"No frames from {self.name} for {silent_s:.0f} s."
        if not isinstance(self._source, ImageSubscription):
            return f"{message} Check the camera."
        others = [
            topic
            for topic, types in self._node.get_topic_names_and_types()
            if set(self.feed.sensor.message_types) & set(types)
            and self._node.count_publishers(topic)
            if not topic.endswith(("/overlay", "/mask"))
        ]
        if not others:
            return f"{message} No image topic exists: start the camera, and check ROS_DOMAIN_ID."
        fix = "Remap `image` to one."
        if self.name in others:
            fix = "Check its camera, and restart it if this followed a crash of ours. If it does "
            fix += f"send frames, they are lost. {self._source.advice()}"
        return f"{message} These image topics exist: {', '.join(sorted(others))}. {fix}"

    def _receive(self, message: bytes, type: str, arrived_ns: int) -> None:
        self._hear()
        sensor = self.feed.sensor
        if self.tap:
            self.tap(message, type == COMPRESSED_IMAGE)
        if type != sensor.direct_type and self._scheduler.skips(self.config.name, arrived_ns):
            return
        try:
            self.feed.offer(sensor.read(message, type, self.name, arrived_ns))
        except FrameError as error:
            self._drop(error)

    def _drop(self, error: FrameError) -> None:
        self.feed.complaint = f"Dropped a frame from {self.name}: {error}"
        self.feed.malformed += 1
        self.problems.add(self.feed.complaint)

    def _hear(self) -> None:
        self.feed.received += 1
        self._heard_s = monotonic()

    def _prepare_thread(self) -> None:
        if self._prepared_thread is not threading.current_thread():
            self._prepared_thread = threading.current_thread()
            raise_thread(self._realtime_priority)

    # The landing of a topic's raw images.

    def room(self, size: int) -> Bytes:
        if size > _MOST_PINNED:
            return np.empty(size, np.uint8)
        self._lease = self._scheduler.pool.borrow(size)
        return self._lease.array

    def landed(self, message: memoryview, arrived_ns: int) -> None:
        lease, self._lease = self._lease, None
        self._hear()
        if self.landed_tap:  # First, so that a frame that hangs the model is kept too.
            self.landed_tap(message, arrived_ns)
        try:
            sensor = self.feed.sensor
            frame = sensor.read(message, sensor.direct_type, self.name, arrived_ns)
        except FrameError as error:
            if lease:
                self.give_back(lease)
            self._drop(error)
        else:
            self.feed.offer(frame, lease)

    # The sink of a camera in this process.

    def borrow(self, size: int) -> Buffer:
        self._prepare_thread()
        try:
            return self._scheduler.pool.borrow(size)
        except GpuFault as error:  # The camera would take it for its own, and reconnect for ever.
            self._scheduler.fail(error)
            raise

    def give_back(self, lease: Buffer) -> None:
        self._scheduler.pool.give_back(lease)

    def offer(self, frame: Frame, lease: Buffer) -> None:
        self._hear()
        self.feed.offer(frame, lease)

    def problem(self, message: str) -> None:
        self.problems.add(message)
