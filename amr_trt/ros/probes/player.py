"""A recorded camera and its clock on real topics, and the answers of the nodes that listen."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from posixpath import commonpath
from time import monotonic, monotonic_ns
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.exceptions import InvalidNamespaceException, InvalidTopicNameException
from rclpy.expand_topic_name import expand_topic_name
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from rclpy.validate_full_topic_name import validate_full_topic_name
from rclpy.validate_topic_name import validate_topic_name
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, Image
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection2DArray

from amr_trt.core.errors import UserError
from amr_trt.power.pipelines import Report
from amr_trt.ros import link
from amr_trt.ros.middleware.inbox import Inbox, Waiter
from amr_trt.ros.middleware.start import creating_nodes, private_context
from amr_trt.ros.names import message_class
from amr_trt.sensors.camera.messages import CAMERA_INFO, IMAGE, TF
from amr_trt.sources.bags.message import Topic
from amr_trt.tasks.boxes.messages import DETECTIONS

_REPORT_TYPE = "diagnostic_msgs/msg/DiagnosticArray"
_FIX = "Stop that camera, or play the bag to nodes of their own, on another ROS_DOMAIN_ID."
_CHECK_S = 0.2
_POSTPROCESS = "postprocess"
_PLACED = ("sensor_msgs/msg/PointCloud2", "vision_msgs/msg/Detection3DArray")
_LIMIT = "nav2_msgs/msg/SpeedLimit"
_ROLES = {
    "camera_info": (CameraInfo, 1),
    "tf": (TFMessage, 100),
    "tf_static": (TFMessage, QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)),
}
_TF_ROLES = ("tf", "tf_static")

log = logging.getLogger(__name__)


class Player:
    """It uses no executor, whose Python would count as the nodes' latency.

    With no `detections`, it finds where they answer. `missing` and `tell_time` raise `UserError`
    if the nodes have a live camera.
    """

    def __init__(self, namespace: str, image_type: str, images: str, detections: str) -> None:
        with ExitStack() as stack:
            context = private_context(stack)
            try:
                with creating_nodes():
                    self._node = node = rclpy.create_node(
                        "replay",
                        namespace=namespace,
                        context=context,
                        start_parameter_services=False,
                    )
                stack.callback(node.destroy_node)
                validate_topic_name(images)
                self._answers = _answers_on(node, detections or "detections")
            except (InvalidNamespaceException, InvalidTopicNameException) as error:
                cause = " ".join(str(error).split()).strip(" ^")
                raise UserError(f"{cause}. Correct it.") from None
            stack.callback(lambda: self._answers.close())  # Whichever it is by then.
            self._clock = node.create_publisher(Clock, "/clock", 1)
            self._waiter = stack.enter_context(closing(Waiter(node)))
            self.images_topic: str = node.resolve_topic_name(images)
            self._image_type = message_class(image_type)
            self._images: Any = None
            self._cameras = stack.enter_context(closing(_LiveCameras(node, self.images_topic)))
            self._checked_s = 0.0
            self._peer, self._finds_results = _Postprocess(node, self.images_topic), not detections
            self.inputs = SceneInputs(node, self._peer, self.images_topic)
            self.close = stack.pop_all().close

    @property
    def detections_topic(self) -> str:
        return self._answers.topic

    def missing(self) -> str:
        """Empty once the nodes are there."""
        # Once they subscribe, all their topics exist.
        subscribed = self._images is not None and self._images.get_subscription_count()
        found = self._peer.results() if self._finds_results else ""
        if found and found != self.detections_topic:
            self._answers.close()
            self._answers = _answers_on(self._node, found)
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
        self._waiter.wait((self._answers,), timeout_ns)
        taken = self._answers.take_bytes()
        return (taken.message, monotonic_ns()) if taken else None


_IMAGE_RESULTS = ("mask", "depth_map", "instances")


def _answers_on(node: Node, topic: str) -> Inbox:
    validate_topic_name(topic)  # These two say what is wrong with a name, and rcl does not.
    validate_full_topic_name(expand_topic_name(topic, node.get_name(), node.get_namespace()))
    kind = Image if topic.rpartition("/")[2] in _IMAGE_RESULTS else Detection2DArray
    return Inbox(node, kind, topic, QoSProfile(depth=64))


class SceneInputs:
    """Publishers for what running nodes read besides the image.

    Roles are `camera_info`, `depth`, `tf`, `tf_static` and `lidar`. Where a bag has several
    lidars, their topics are their roles. Nothing else is ever published.
    """

    def __init__(self, node: Node, peer: "_Postprocess", images: str) -> None:
        self._node, self._peer, self._images = node, peer, images
        self._topics: dict[str, str] = {}
        self._publishers: dict[str, Any] = {}
        self._offers: dict[str, list[Any]] = {}  # Of the roles whose topics we can only guess.

    def wanted(self) -> set[str]:
        """The roles that the nodes read, or for depth, may read."""
        peer = self._peer
        tf = {"tf": peer.tf(static=False), "tf_static": peer.tf(static=True)}
        self._topics = {"camera_info": peer.camera_info(), **tf}
        roles = {role for role, topic in self._topics.items() if topic}
        roles |= {"depth"} if peer.may_read_depth() else set()
        roles |= {"lidar"} if peer.has_lidar() else set()
        if roles and not peer.reads("/clock"):  # They may be on a robot that drives by this TF.
            log.warning("The nodes lack `use_sim_time`, so nothing but the images is played.")
            return set()
        return roles

    def offer(self, role: str, recorded: Topic) -> None:
        if role in _ROLES:
            kind, qos = _ROLES[role]
            self._publishers[role] = self._node.create_publisher(kind, self._topics[role], qos)
        else:
            self._guess(role, recorded)

    def send(self, role: str, data: bytes) -> None:
        if role not in self._publishers:
            for publisher in self._offers.get(role, ()):
                alone = role == "depth" or self._node.count_publishers(publisher.topic_name) == 1
                if alone and self._peer.reads(publisher.topic_name):
                    self._publishers[role] = publisher
                    break
        if role in _TF_ROLES and role in self._publishers and self._has_tf_rival():
            log.warning("Another node publishes %s, so the bag's TF stops.", self._topics["tf"])
            self._publishers = {r: p for r, p in self._publishers.items() if r not in _TF_ROLES}
        if role in self._publishers:
            self._publishers[role].publish(data)

    def _has_tf_rival(self) -> bool:
        """Asked each time, since a robot can take seconds to be discovered."""
        topic = self._topics["tf"]
        return bool(topic) and self._node.count_publishers(topic) > ("tf" in self._publishers)

    def _guess(self, role: str, recorded: Topic) -> None:
        """Under each likely name. Only the one that the nodes take gets messages."""
        own, kind = f"/{recorded.name.lstrip('/')}", message_class(recorded.type)
        usual = [f"{self._images.rpartition('/')[0]}/depth", "depth"] * (role == "depth")
        usual += ["lidar"] * (role == "lidar")
        for name in dict.fromkeys([*usual, own]):
            with suppress(InvalidTopicNameException):  # A bag's names need not be ROS 2's.
                self._offers.setdefault(role, []).append(self._node.create_publisher(kind, name, 1))


class _Postprocess:
    """The topics of a running `postprocess` node, after its remappings, as the graph shows them.

    It is the one in `node`'s namespace. Of several cameras' topics, it gives those nearest to
    `images`.
    """

    def __init__(self, node: Node, images: str) -> None:
        self._node, self._images = node, images

    def results(self) -> str:
        """Its detections, or else a mask or a depth map, or else nothing."""
        masks = (t for t in self._publishes(IMAGE) if t.rpartition("/")[2] in _IMAGE_RESULTS)
        boxes = (t for t in self._publishes(DETECTIONS) if not t.endswith("/keypoints"))
        return self._nearest(boxes) or self._nearest(masks)

    def camera_info(self) -> str:
        return self._nearest(self._reads(CAMERA_INFO))

    def tf(self, static: bool) -> str:
        for topic in self._reads(TF):
            for end in filter(self._is_its, self._node.get_subscriptions_info_by_topic(topic)):
                if (end.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL) == static:
                    return topic
        return ""

    def may_read_depth(self) -> bool:
        """It subscribes only once there is a publisher, so the graph cannot say."""
        return bool(self._publishes(*_PLACED, _LIMIT))

    def has_lidar(self) -> bool:
        return any(topic.endswith("/lidar/filtered") for topic in self._publishes(*_PLACED))

    def reads(self, topic: str) -> bool:
        return any(map(self._is_its, self._node.get_subscriptions_info_by_topic(topic)))

    def _publishes(self, *types: str) -> list[str]:
        ends = self._node.get_publishers_info_by_topic
        return [topic for topic in self._topics(types) if any(map(self._is_its, ends(topic)))]

    def _reads(self, *types: str) -> list[str]:
        return list(filter(self.reads, self._topics(types)))

    def _topics(self, types: Iterable[str]) -> list[str]:
        return [name for name, its in self._node.get_topic_names_and_types() if {*its} & {*types}]

    def _is_its(self, end: Any) -> bool:
        return (end.node_namespace, end.node_name) == (self._node.get_namespace(), _POSTPROCESS)

    def _nearest(self, topics: Iterable[str]) -> str:
        return max(sorted(topics), key=lambda t: len(commonpath([t, self._images])), default="")


class _LiveCameras:
    """Keeps a bag from being played to nodes that have a real camera, on which a robot may drive.

    The nodes name their cameras on `health`, even on standby, when they subscribe to none.
    """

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
