"""The preprocess node: the cameras' parameters, their way into the pipeline, and their status.

Each camera has a thread of its own, which reads a frame and offers it to the scheduler.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic
from typing import Any

import numpy as np
from rclpy.exceptions import InvalidTopicNameException
from rclpy.node import Node
from rclpy.validate_topic_name import validate_topic_name
from std_srvs.srv import SetBool

from amr_trt.core.backend import Buffer
from amr_trt.core.errors import FrameError, GpuFault, UserError
from amr_trt.core.frame import Frame
from amr_trt.core.health import CAMERA, Fault, Health
from amr_trt.core.image import Bytes
from amr_trt.core.observers import Observers
from amr_trt.core.process import raise_thread
from amr_trt.core.redaction import redact
from amr_trt.core.sensor import CameraConfig
from amr_trt.pipeline.config import CAMERA_HEALTH_OPTIONS, CAMERA_OPTIONS
from amr_trt.pipeline.health.feed import Feed
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.ros.link import STANDBY_SERVICE
from amr_trt.ros.logs import Problems
from amr_trt.ros.middleware.subscription import SensorSubscription
from amr_trt.ros.middleware.transport import in_use
from amr_trt.ros.names import is_remapped, reading_topic
from amr_trt.ros.node import ERROR, SILENCE_S, WARN, Diagnosis, Move, StageNode
from amr_trt.ros.parameters import Parameters, values_for
from amr_trt.sources.address import SourceKind, check_source, parse
from amr_trt.sources.camera import Camera

_CAMERA = CAMERA_OPTIONS | CAMERA_HEALTH_OPTIONS
_MOST_PINNED = 64 * 2**20  # Pinned memory is never freed, and a message may prove to be no image.

log = logging.getLogger(__name__)


class PreprocessNode(StageNode):
    stage, speaks_for = "preprocess", CAMERA

    def __init__(self, move: Move, **options: Any) -> None:
        super().__init__(move, **options)
        self._intakes: list[Intake] = []

    def serve_standby(self, stand_by: Callable[[bool], None]) -> None:
        def answer(request: SetBool.Request, response: SetBool.Response) -> SetBool.Response:
            stand_by(request.data)
            response.success, response.message = True, "On standby." if request.data else "Resumed."
            return response

        self.create_service(SetBool, STANDBY_SERVICE, answer)

    def open(self, stack: ExitStack, pipeline: Pipeline) -> list["Intake"]:
        """One for each camera, which has yet to start. The node keeps them until `stack` closes."""
        stack.callback(self._intakes.clear)
        self._intakes += [Intake(self, camera, pipeline) for camera in pipeline.config.cameras]
        return list(self._intakes)

    def _examine(self, health: Health) -> Diagnosis:
        diagnosis = Diagnosis()
        for intake in self._intakes:
            name, feed, part = intake.name, intake.feed, self._parts[intake.config.name]
            level, lost = ERROR if part.required else WARN, intake.count_lost()
            diagnosis.values |= {
                f"{name} received": feed.received,
                f"{name} malformed": feed.malformed,
                f"{name} lost": "unknown" if lost is None else lost,
                f"{name} lost_is_estimate": intake.lost_is_estimate,
                **{f"{name} {key}": count for key, count in dict(feed.sensor.counts).items()},
            }
            blind = self._is_stuck(name, feed.received, feed.received - feed.malformed)
            if part.fault is Fault.SILENT and (silence := intake.silence()):
                diagnosis.add(level, silence)
                self._alarms.add(silence)
            diagnosis.add(level if blind else WARN, intake.problems.recent)
            diagnosis.add(WARN, intake.driver_problems.recent)
        return diagnosis


class PreprocessParameters(Parameters):
    def __init__(self, node: Node, origin: Callable[[str], str]) -> None:
        super().__init__(node, origin)
        self.names = self.declare_names("cameras")
        self.declare(_CAMERA, self.names)

    def cameras(self) -> tuple[CameraConfig, ...]:
        return tuple(CameraConfig(n, **values_for(n, _CAMERA, self.values)) for n in self.names)

    def check(self) -> None:
        cameras = self.cameras()
        for camera in cameras:
            self._check_camera(camera)
        topics = {
            reading_topic(camera) for camera in cameras if camera.publish or not camera.source
        }
        if is_remapped(self.node, "image") and "image" not in topics:
            log.warning("`image` is remapped, but no camera reads it. Set a camera's `topic`.")

    def _refuse_code(self, key: str, value: Any) -> None:
        """A GStreamer setting that may not be shown can write files and load libraries."""
        is_pipeline = key.rpartition(".")[2] == "source" and value.lower().startswith("gst:")
        if is_pipeline and redact(value) != value:
            raise UserError(
                f"`{key}` is a GStreamer pipeline with settings that only start-up may give. "
                "Set it in a parameter file, and start again."
            )

    def _check_camera(self, camera: CameraConfig) -> None:
        def key(short: str) -> str:
            own = f"{camera.name}.{short}"
            return f"`{own}`" if own in self.values else f"`{short}`"

        if camera.source and camera.topic:
            raise UserError(f"{key('source')} and {key('topic')} are both set. Remove one.")
        try:
            if camera.source:
                check_source(camera.source)
            elif camera.topic:
                validate_topic_name(camera.topic)
                self.node.resolve_topic_name(camera.topic)
        except UserError as error:
            raise UserError(f"{key('source')}: {error}") from None
        except (InvalidTopicNameException, RuntimeError) as error:
            raise UserError(f"{key('topic')}: {str(error).splitlines()[0]} Correct it.") from None
        for short in ("frame_id", "width", "height", "fps"):
            if getattr(camera, short) and not camera.source:
                raise UserError(f"{key(short)} applies only to a `source`. Set one, or remove it.")


class Intake:
    """One camera, on a topic or on a device, and what to say when its frames do not come."""

    def __init__(self, node: Node, config: CameraConfig, pipeline: Pipeline) -> None:
        self.config, self.problems = config, Problems(node)
        self._lost = 0
        self.driver_problems = Problems(node)  # Apart, so that they hide none of the camera's.
        if config.source:
            address = parse(config.source, config.width, config.height, config.fps)
            self.name, loops = address.name, address.kind is SourceKind.FILE
        else:
            self.name, loops = node.resolve_topic_name(reading_topic(config)), False
        self.feed = Feed(config.name, pipeline.scheduler, self.name, loops)
        self._receiver = receiver = _Receiver(self.feed, pipeline, self.problems)
        self.messages, self.skipped = receiver.messages, receiver.skipped
        self._source: Camera | SensorSubscription
        if config.source:
            self._source = Camera(
                config.source,
                receiver,
                config.frame_id or config.name or "camera",
                lambda: int(node.get_clock().now().nanoseconds),
                width=config.width,
                height=config.height,
                fps=config.fps,
            )
        else:
            self._source = SensorSubscription(
                node,
                reading_topic(config),
                receiver.receive,
                receiver.prepare_thread,
                pipeline.scheduler.fail,
                landing=receiver if pipeline.topics_fill_buffers else None,
                sensor=type(self.feed.sensor),
            )
            if (transport := in_use()).shortage and not transport.our_profile:
                node.get_logger().warning(f"{self.name} may lose frames: {transport.shortage}")

    def start(self) -> None:
        self._receiver.start_listening()
        self._source.start()

    def stop(self) -> None:
        self._source.stop()

    @property
    def lost(self) -> int | None:
        """On the way to us from a topic. None while that cannot be told."""
        return self._source.losses.count if isinstance(self._source, SensorSubscription) else 0

    @property
    def lost_is_estimate(self) -> bool:
        return isinstance(self._source, SensorSubscription) and self._source.losses.estimated

    def count_lost(self) -> int | None:
        """Also warns, if there are more."""
        lost = self.lost
        if lost and lost > self._lost and isinstance(self._source, SensorSubscription):
            self._lost = lost
            found = f"{lost} frames from {self.name} never reached us"
            if self.lost_is_estimate:
                found = f"By their stamps, about {found}, unless the camera skipped them"
            self.problems.add(f"{found}. {self._source.advice()}")
        return lost

    def silence(self) -> str:
        """Empty while frames come."""
        if (silent_s := monotonic() - self._receiver.heard_s) < SILENCE_S:
            return ""
        message = f"No frames from {self.name} for {silent_s:.0f} s."
        if not isinstance(self._source, SensorSubscription):
            return f"{message} Check the camera."
        if not (others := self._source.alternatives()):
            return f"{message} No image topic exists: start the camera, and check ROS_DOMAIN_ID."
        fix = "Remap `image` to one."
        if self.name in others:
            fix = "Check its camera, and restart it if this followed a crash of ours. If it does "
            fix += f"send frames, they are lost. {self._source.advice()}"
        return f"{message} These image topics exist: {', '.join(others)}. {fix}"


class _Receiver:
    """What a camera's thread does with each frame. Each of the three ways in ends at `feed`."""

    def __init__(self, feed: Feed, pipeline: Pipeline, problems: Problems) -> None:
        self._feed, self._scheduler, self._problems = feed, pipeline.scheduler, problems
        self._realtime_priority = pipeline.config.realtime_priority
        # A topic's every message, with its type and its arrival. A view lasts only for the call.
        self.messages: Observers[[bytes | memoryview, str, int]] = Observers()
        self.skipped: Observers[[Frame]] = Observers()  # Undecoded, as no model wanted them.
        self.heard_s = monotonic()
        self._lease: Buffer | None = None  # Of the message that is being taken.
        self._this_thread = threading.local()  # A camera that reconnects has a new one.

    def start_listening(self) -> None:
        self.heard_s = monotonic()

    def prepare_thread(self) -> None:
        if not hasattr(self._this_thread, "is_prepared"):
            self._this_thread.is_prepared = True
            raise_thread(self._realtime_priority)

    # A topic's raw messages, which are taken straight into a buffer.

    def room(self, size: int) -> Bytes:
        if size > _MOST_PINNED:
            return np.empty(size, np.uint8)
        self._lease = self._scheduler.pool.borrow(size)
        return self._lease.array

    def landed(self, message: memoryview, arrived_ns: int) -> None:
        lease, self._lease, sensor = self._lease, None, self._feed.sensor
        self._hear()
        # First, so that a frame that hangs the model is recorded too.
        self.messages.notify(message, sensor.direct_type, arrived_ns)
        try:
            frame = sensor.read(message, sensor.direct_type, self._feed.name, arrived_ns)
        except FrameError as error:
            if lease:
                self.give_back(lease)
            self._drop(error)
        else:
            self._feed.offer(frame, lease)

    # A topic's other messages.

    def receive(self, message: bytes, type: str, arrived_ns: int) -> None:
        sensor = self._feed.sensor
        self._hear()
        self.messages.notify(message, type, arrived_ns)
        skip = type != sensor.direct_type and self._scheduler.skips(sensor.config.name, arrived_ns)
        if skip and not self.skipped:
            return
        try:
            frame = sensor.read(message, type, self._feed.name, arrived_ns)
            if skip:
                self.skipped.notify(frame)
            else:
                self._feed.offer(frame)
        except FrameError as error:
            self._drop(error)

    # A camera in this process.

    def borrow(self, size: int) -> Buffer:
        self.prepare_thread()
        try:
            return self._scheduler.pool.borrow(size)
        except GpuFault as error:  # The camera would take it for its own, and reconnect for ever.
            self._scheduler.fail(error)
            raise

    def give_back(self, lease: Buffer) -> None:
        self._scheduler.pool.give_back(lease)

    def offer(self, frame: Frame, lease: Buffer | None) -> None:
        self.prepare_thread()
        self._hear()
        try:
            self._feed.offer(frame, lease)
        except FrameError as error:
            self._drop(error)
        except GpuFault as error:
            self._scheduler.fail(error)
            raise

    def problem(self, message: str) -> None:
        self._problems.add(message)

    def _hear(self) -> None:
        self._feed.received += 1
        self.heard_s = monotonic()

    def _drop(self, error: FrameError) -> None:
        self._feed.drop(f"Dropped a frame from {self._feed.name}: {error}")
        self._problems.add(self._feed.complaint)
