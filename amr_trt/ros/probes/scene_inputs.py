"""Publishers for what running nodes read besides the image: CameraInfo, depth and TF."""

import logging
from contextlib import suppress
from typing import Any

from rclpy.exceptions import InvalidTopicNameException
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CameraInfo
from tf2_msgs.msg import TFMessage

from amr_trt.ros.names import message_class
from amr_trt.ros.probes.peer import Peer
from amr_trt.sources.bags.message import Topic

_KINDS = {
    "camera_info": (CameraInfo, 1),
    "tf": (TFMessage, 100),
    "tf_static": (TFMessage, QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)),
}
_TF = ("tf", "tf_static")

log = logging.getLogger(__name__)


class SceneInputs:
    """Roles are `camera_info`, `depth`, `tf` and `tf_static`. Nothing else is ever published."""

    def __init__(self, node: Node, peer: Peer, images: str) -> None:
        self._node, self._peer, self._images = node, peer, images
        self._topics: dict[str, str] = {}
        self._publishers: dict[str, Any] = {}
        self._depths: list[Any] = []

    def wanted(self) -> set[str]:
        """The roles that the nodes read, or for depth, may read."""
        peer = self._peer
        tf = {"tf": peer.tf(static=False), "tf_static": peer.tf(static=True)}
        self._topics = {"camera_info": peer.camera_info(), **tf}
        roles = {role for role, topic in self._topics.items() if topic}
        roles |= {"depth"} if peer.may_read_depth() else set()
        if roles and not peer.reads("/clock"):  # They may be on a robot that drives by this TF.
            log.warning("The nodes lack `use_sim_time`, so no CameraInfo, depth or TF is played.")
            return set()
        return roles

    def offer(self, role: str, recorded: Topic) -> bool:
        if role != "depth":
            kind, qos = _KINDS[role]
            self._publishers[role] = self._node.create_publisher(kind, self._topics[role], qos)
        else:
            self._offer_depth(recorded)
        return True

    def send(self, role: str, data: bytes) -> None:
        if role == "depth" and role not in self._publishers:
            for publisher in self._depths:
                if self._peer.reads(publisher.topic_name):
                    self._publishers[role] = publisher
                    break
        if role in _TF and role in self._publishers and self._has_tf_rival():
            log.warning("Another node publishes %s, so the bag's TF stops.", self._topics["tf"])
            self._publishers = {r: p for r, p in self._publishers.items() if r not in _TF}
        if role in self._publishers:
            self._publishers[role].publish(data)

    def _has_tf_rival(self) -> bool:
        """Asked each time, since a robot can take seconds to be discovered."""
        topic = self._topics["tf"]
        return bool(topic) and self._node.count_publishers(topic) > ("tf" in self._publishers)

    def _offer_depth(self, recorded: Topic) -> None:
        """Under each likely name. Only the one that the nodes take gets messages."""
        own, kind = f"/{recorded.name.lstrip('/')}", message_class(recorded.type)
        names = f"{self._images.rpartition('/')[0]}/depth", "depth", own
        for name in dict.fromkeys(names):
            with suppress(InvalidTopicNameException):  # A bag's names need not be ROS 2's.
                self._depths.append(self._node.create_publisher(kind, name, 1))
