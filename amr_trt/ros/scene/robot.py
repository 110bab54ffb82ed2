"""The topics that all cameras share: TF, the one speed limit, and the memory's services."""

import logging
import math
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage

from amr_trt.core.errors import FrameError
from amr_trt.core.observers import Observers
from amr_trt.ros.middleware.pump import Pump
from amr_trt.ros.scene.messages import stamped, transform_message
from amr_trt.ros.scene.worker import Worker
from amr_trt.scene.messages import add_transforms
from amr_trt.scene.perceiver import Perceiver
from amr_trt.scene.records import Transform

LIMIT_TOPIC = "speed_limit/people"
_LIMIT_PERIOD_S = 0.1
_STEP_PERCENT = 5.0
_TF_QOS = QoSProfile(depth=100)  # Reliable, as tf2's own listener is.
_LATCHED = partial(QoSProfile, durability=DurabilityPolicy.TRANSIENT_LOCAL)

log = logging.getLogger(__name__)


class RobotTopics:
    """Each topic is opened only when a camera asks for it. The node must be spun."""

    def __init__(
        self, node: Node, perceiver: Perceiver, fault: Callable[[BaseException], None]
    ) -> None:
        self._node, self.perceiver, self.fault = node, perceiver, fault
        self.worker = Worker(perceiver, fault)
        self._stack, self._repeating, self._closed = ExitStack(), ExitStack(), threading.Event()
        self._lock = threading.Lock()
        self._reads_tf = self._reads_static_tf = self._tf_has_come = self._serves = False
        self._owners: dict[str, str] = {}
        self._frames: dict[str, Transform] = {}
        self._limits: list[str] = []  # Cameras.
        self._frames_out: Any = None
        self._limit_out: Any = None
        self._sent_percent = 100.0
        self.sent: Observers[[Publisher, Any]] = Observers()  # Each speed limit.
        self.heard_tf: Observers[[bool, TFMessage]] = Observers()  # With whether it is static.

    def now_ns(self) -> int:
        return int(self._node.get_clock().now().nanoseconds)

    def read_tf(self) -> None:
        if not self._reads_tf:
            self._reads_tf = True
            node, receive = self._node, self._receive
            moving = Pump(node, TFMessage, "/tf", _TF_QOS, partial(receive, False), self.fault)
            self._stack.callback(moving.close)
            moving.start()
        self.read_static_tf()

    def read_static_tf(self) -> None:
        """These come only once, so they wait for the executor, and so for every observer."""
        if not self._reads_static_tf:
            self._reads_static_tf = True
            static = self._node.create_subscription(
                TFMessage, "/tf_static", partial(self._receive, True), _LATCHED(depth=100)
            )
            self._stack.callback(self._node.destroy_subscription, static)

    def tf_silence(self) -> str:
        """Empty once anything has come."""
        if self._tf_has_come:
            return ""
        topic = self._node.resolve_topic_name("/tf")
        return f"Nothing has come on {topic}. For TF in a namespace, launch with `tf:=tf`."

    def offer_frames(self) -> None:
        if self._frames_out is None:
            self._frames_out = self._publisher(TFMessage, "/tf_static", _LATCHED(depth=1))

    def broadcast(self, frame: Transform, stamp_ns: int, posed_camera: str) -> None:
        """Only the last message is latched, so each holds every camera's frame.

        `posed_camera` is the name of one whose pose is not TF's alone, and else empty.
        """
        with self._lock:
            owner = self._owners.setdefault(frame.child, posed_camera)
            if self._frames.get(frame.child) != frame:
                if owner != posed_camera:
                    raise FrameError(
                        f"Another camera, with another pose, has the frame `{frame.child}` too. "
                        "Give each camera's images a `frame_id` of their own."
                    )
                self._frames[frame.child] = frame
                frames = [transform_message(each, stamp_ns) for each in self._frames.values()]
                self._frames_out.publish(TFMessage(transforms=frames))

    def serve_memory(self) -> None:
        if not self._serves:
            self._serves = True
            _serve_memory(self._stack, self._node, self.perceiver, self.worker)

    def add_limit(self, camera: str) -> None:
        """The last message wins, so the cameras' limits go out as one: the lowest."""
        self._limits.append(camera)
        if self._limit_out is None:
            from nav2_msgs.msg import SpeedLimit  # The other outputs do without Nav2.

            self._limit_out = self._publisher(SpeedLimit, LIMIT_TOPIC, 1)
            thread = threading.Thread(target=self._repeat_limit, name=LIMIT_TOPIC, daemon=True)
            thread.start()
            self._repeating.callback(thread.join)
            self._repeating.callback(self._closed.set)

    def hurry_limit(self, percent: float) -> None:
        """A real fall does not wait for its turn."""
        if percent < self._sent_percent - _STEP_PERCENT:
            self._send_limit()

    def close(self) -> None:
        """The last word is the lowest limit, as nobody watches for people from here on."""
        self._repeating.close()
        self.worker.close()
        if self._limits and self._node.context.ok():
            configs = (self.perceiver.scene(camera).config for camera in self._limits)
            self._send_limit(min(config.people_min_percent for config in configs))
        with self._lock:
            self._limits = []
        self._stack.close()

    def _repeat_limit(self) -> None:
        """Simulated time can stand still, and stale results must slow the robot all the same.

        A timer would take a round of the executor, which costs several times as much.
        """
        try:
            while not self._closed.wait(_LIMIT_PERIOD_S):
                self._send_limit()
        except Exception as error:
            if self._node.context.ok():  # Else the host is shutting ROS down under us.
                self.fault(error)

    def _send_limit(self, most_percent: float = 100.0) -> None:
        with self._lock:
            if self._limits:
                self._sent_percent = min(
                    most_percent, *map(self.perceiver.speed_percent, self._limits)
                )
                message = self._limit_out.msg_type(percentage=True)
                message.speed_limit = float(self._sent_percent)
                self._limit_out.publish(stamped(message, self.now_ns(), ""))
                self.sent.notify(self._limit_out, message)

    def _receive(self, static: bool, message: TFMessage) -> None:
        if not static:
            self._tf_has_come = True
        add_transforms(self.perceiver.transforms, message, static)
        self.heard_tf.notify(static, message)

    def _publisher(self, kind: Any, topic: str, qos: QoSProfile | int) -> Any:
        publisher = self._node.create_publisher(kind, topic, qos)
        self._stack.callback(self._node.destroy_publisher, publisher)
        return publisher


def _serve_memory(stack: ExitStack, node: Node, perceiver: Perceiver, worker: Worker) -> None:
    def serve(kind: Any, name: str, answer: Callable[[Any, Any], Any]) -> None:
        stack.callback(node.destroy_service, node.create_service(kind, name, answer))

    def forget(operator: bool, request: Any, response: Any) -> Any:
        side_m = getattr(request, "reset_distance", math.inf)
        with worker.lock:
            count = perceiver.forget(side_m, operator)
        log.info("Forgot %d marks for %s.", count, "an operator" if operator else "a recovery")
        if isinstance(response, Trigger.Response):
            response.success, response.message = True, f"Forgot {count} marks."
        return response

    def leave_dock(request: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        with worker.lock:
            response.success = bool(perceiver.suppose_dock())
        response.message = (
            "The dock is marked before the camera. Back away from it."
            if response.success
            else "No camera with odometry shows a blank picture, so nothing has changed."
        )
        return response

    serve(Trigger, "obstacles/reset", partial(forget, True))
    serve(Trigger, "obstacles/leave_dock", leave_dock)
    # These are the types that Nav2's behaviour tree can call. With no Nav2, it has no recoveries.
    with suppress(ImportError):
        from nav2_msgs.srv import ClearCostmapAroundRobot, ClearEntireCostmap

        serve(ClearEntireCostmap, "obstacles/forget", partial(forget, False))
        serve(ClearCostmapAroundRobot, "obstacles/forget_around", partial(forget, False))
        serve(ClearCostmapAroundRobot, "obstacles/reset_around", partial(forget, True))
