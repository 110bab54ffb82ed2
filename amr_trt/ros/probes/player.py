"""A recorded camera and its clock on real topics, and the answers of the nodes that listen."""

from contextlib import ExitStack, suppress
from time import monotonic, monotonic_ns
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.exceptions import InvalidNamespaceException, InvalidTopicNameException
from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from rclpy.validate_topic_name import validate_topic_name
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from amr_trt.core.errors import UserError
from amr_trt.power.pipelines import Report
from amr_trt.ros import link
from amr_trt.ros.middleware.inbox import Inbox
from amr_trt.ros.middleware.start import private_context
from amr_trt.ros.names import message_class
from amr_trt.ros.probes.peer import Peer
from amr_trt.ros.probes.scene_inputs import SceneInputs

_REPORT_TYPE = "diagnostic_msgs/msg/DiagnosticArray"
_FIX = "Stop that camera, or play the bag to nodes of their own, on another ROS_DOMAIN_ID."
_CHECK_S = 0.2


class LiveCameras:
    """The nodes name their cameras on `health`, even on standby, when they subscribe to none."""

    def __init__(self, node: Node, images: str) -> None:
        self._node, self._topics = node, {images}
        self._inboxes: dict[str, Inbox] = {}
        self._reports: dict[str, Report] = {}

    def look_beside(self, results: str) -> None:
        """Listens to the pipelines in the namespace that `results` comes from, however remapped."""
        node, ends = self._node, self._node.get_publishers_info_by_topic
        # A publisher is found before its node, whose namespace is no real one until then.
        found = {end.node_namespace for end in ends(results)}
        namespaces = {name for name in found if name.startswith("/")} or {node.get_namespace()}
        for topic, types in node.get_topic_names_and_types():
            new = _REPORT_TYPE in types and topic != "/diagnostics" and topic not in self._inboxes
            if new and namespaces & {end.node_namespace for end in ends(topic)}:
                self._inboxes[topic] = Inbox(node, DiagnosticArray, topic, qos_profile_sensor_data)

    def doubt(self) -> str:
        """Empty once we know all that the nodes do: a camera can take seconds to be discovered."""
        for report in self._reports.values():
            if report.image_publishers > sum(map(self._node.count_publishers, report.image_topics)):
                return f"The nodes still have a publisher on {' or '.join(report.image_topics)}"
        return "" if self._reports else "The nodes have not named their cameras on `health`"

    def refuse(self) -> None:
        for message, _ in (each for inbox in self._inboxes.values() for each in inbox.take()):
            with suppress(ValueError):  # It is no pipeline's report.
                report = link.unpack_report(message)
                if report.opens_camera:
                    raise UserError(
                        f"{report.sender.partition('#')[0]} has a live camera as its `source`, so "
                        f"a robot may be driving on its results. {_FIX}"
                    )
                self._topics.update(report.image_topics)
                self._reports[report.sender] = report
        for topic in sorted(self._topics):
            ends = self._node.get_publishers_info_by_topic(topic)
            # Another of us may play to another of their cameras.
            if any(end.node_name != self._node.get_name() for end in ends):
                raise UserError(
                    f"The nodes have a live camera: another node publishes {topic}, so a robot may "
                    f"be driving on their results. {_FIX}"
                )

    def close(self) -> None:
        for inbox in self._inboxes.values():
            inbox.close()


class Player:
    """It uses no executor, whose Python would count as the nodes' latency.

    With no `detections`, it finds where they answer. `missing` and `tell_time` raise `UserError`
    if the nodes have a live camera.
    """

    def __init__(self, namespace: str, image_type: str, images: str, detections: str) -> None:
        with ExitStack() as stack:
            context = private_context(stack)
            try:
                self._node = node = rclpy.create_node(
                    "replay", namespace=namespace, context=context, start_parameter_services=False
                )
                stack.callback(node.destroy_node)
                validate_topic_name(images)
                self._answers: Any = None
                self._listen(detections or "detections")
            except (InvalidNamespaceException, InvalidTopicNameException) as error:
                raise UserError(
                    f"{' '.join(str(error).split()).strip(' ^')}. Correct it."
                ) from None
            self._clock = node.create_publisher(Clock, "/clock", 1)
            self._wait_set = _rclpy.WaitSet(1, 0, 0, 0, 0, 0, context.handle)
            stack.callback(self._wait_set.destroy_when_not_in_use)
            self.images_topic: str = node.resolve_topic_name(images)
            self._image_type = message_class(image_type)
            self._images: Any = None
            self._cameras = LiveCameras(node, self.images_topic)
            stack.callback(self._cameras.close)
            self._checked_s = 0.0
            self._peer, self._finds_results = Peer(node, self.images_topic), not detections
            self.inputs = SceneInputs(node, self._peer, self.images_topic)
            self.close = stack.pop_all().close

    def missing(self) -> str:
        """Empty once the nodes are there."""
        # Once they subscribe, all their topics exist.
        subscribed = self._images is not None and self._images.get_subscription_count()
        if self._finds_results and (found := self._peer.results()) not in (
            "",
            self.detections_topic,
        ):
            self._node.destroy_subscription(self._answers)
            self._listen(found)
        self._cameras.look_beside(self.detections_topic)
        self._cameras.refuse()
        if not self._node.count_publishers(self.detections_topic):
            return f"Nothing publishes {self.detections_topic}"
        if self._images is None:
            if doubt := self._cameras.doubt():
                return doubt
            self._cameras.refuse()  # For one that was found a moment ago.
            # Only now: the nodes take their publisher's type, and could lose a camera to ours.
            self._images = self._node.create_publisher(self._image_type, self.images_topic, 1)
        if not subscribed:
            return f"Nothing subscribes to {self.images_topic}"
        return ""

    def shares_clock(self) -> bool:
        return bool(self._node.count_publishers("/clock") > 1)

    def send(self, image: bytes) -> None:
        self._images.publish(image)

    def tell_time(self, time_ns: int) -> None:
        """It comes before each frame, so it also notices a camera that starts meanwhile."""
        if monotonic() - self._checked_s > _CHECK_S:
            self._checked_s = monotonic()
            self._cameras.refuse()
        message = Clock()
        message.clock.sec, message.clock.nanosec = divmod(time_ns, 10**9)
        self._clock.publish(message)

    def receive(self, timeout_ns: int) -> tuple[bytes, int] | None:
        """An answer and when it came, as soon as there is one."""
        self._wait_set.clear_entities()
        self._wait_set.add_subscription(self._answers.handle)
        self._wait_set.wait(max(timeout_ns, 0))
        taken = self._answers.handle.take_message(self._answers.msg_type, True)
        return (taken[0], monotonic_ns()) if taken else None

    def _listen(self, topic: str) -> None:
        kind = Image if topic.rpartition("/")[2] == "mask" else Detection2DArray
        self._answers = self._node.create_subscription(kind, topic, lambda _: None, 64, raw=True)
        self.detections_topic: str = self._node.resolve_topic_name(topic)
