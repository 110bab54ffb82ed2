"""The topics of a running `postprocess` node, after its remappings, as the ROS graph shows them."""

from collections.abc import Iterable
from posixpath import commonpath
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy

from amr_trt.sensors.camera.messages import CAMERA_INFO, IMAGE, TF
from amr_trt.tasks.boxes.messages import DETECTIONS

_NAME = "postprocess"
_PLACED = ("sensor_msgs/msg/PointCloud2", "vision_msgs/msg/Detection3DArray")
_LIMIT = "nav2_msgs/msg/SpeedLimit"


class Peer:
    """The one in `node`'s namespace. Of several cameras', it gives those nearest to `images`."""

    def __init__(self, node: Node, images: str) -> None:
        self._node, self._images = node, images

    def results(self) -> str:
        """Its detections, or else a mask, or else nothing."""
        masks = (topic for topic in self._publishes(IMAGE) if topic.endswith("/mask"))
        return self._nearest(self._publishes(DETECTIONS)) or self._nearest(masks)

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
        return (end.node_namespace, end.node_name) == (self._node.get_namespace(), _NAME)

    def _nearest(self, topics: Iterable[str]) -> str:
        return max(sorted(topics), key=lambda t: len(commonpath([t, self._images])), default="")
