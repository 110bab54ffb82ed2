"""An MCAP file with the definitions of its messages, so that any tool can open it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from mcap.writer import CompressionType, Writer

from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write
from amr_trt.sources.bags.message import Topic, standard_types

# Reliable and transient local, in numbers. Humble reads no other form. A duration of 0 is the
# default.
_LATCHED = """\
- history: 1
  depth: 1
  reliability: 1
  durability: 1
  deadline: {sec: 0, nsec: 0}
  lifespan: {sec: 0, nsec: 0}
  liveliness: 1
  liveliness_lease_duration: {sec: 0, nsec: 0}
  avoid_ros_namespace_conventions: false
"""
# The fields of vision_msgs 4 and nav2_msgs, which `rosbags` does not have.
_SPEED_LIMIT = "std_msgs/Header header, bool percentage, float64 speed_limit"
_VISION_MSGS = {
    "Point2D": "float64 x, float64 y",
    "Pose2D": "Point2D position, float64 theta",
    "BoundingBox2D": "Pose2D center, float64 size_x, float64 size_y",
    "ObjectHypothesis": "string class_id, float64 score",
    "ObjectHypothesisWithPose": "ObjectHypothesis hypothesis, "
    "geometry_msgs/PoseWithCovariance pose",
    "Detection2D": "std_msgs/Header header, ObjectHypothesisWithPose[] results, "
    "BoundingBox2D bbox, string id",
    "Detection2DArray": "std_msgs/Header header, Detection2D[] detections",
    "BoundingBox3D": "geometry_msgs/Pose center, geometry_msgs/Vector3 size",
    "Detection3D": "std_msgs/Header header, ObjectHypothesisWithPose[] results, "
    "BoundingBox3D bbox, string id",
    "Detection3DArray": "std_msgs/Header header, Detection3D[] detections",
}


class BagWriter:
    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._channels: dict[Topic, int] = {}
        self._has_latched = False

    def add(self, topic: Topic, logged_ns: int, cdr: bytes, latched: bool = False) -> None:
        if topic not in self._channels:
            schema = self._writer.register_schema(topic.type, "ros2msg", definition(topic.type))
            self._channels[topic] = self._writer.register_channel(
                topic.name, "cdr", schema, {"offered_qos_profiles": _LATCHED * latched}
            )
            if latched and not self._has_latched:
                self._has_latched = True
                # Jazzy reads those numbers only if it finds this, which Humble writes.
                self.note("rosbag2", {"ROS_DISTRO": os.environ.get("ROS_DISTRO", "")})
        logged_ns = max(logged_ns, 0)
        self._writer.add_message(self._channels[topic], logged_ns, cdr, logged_ns)

    def note(self, name: str, facts: dict[str, str]) -> None:
        self._writer.add_metadata(name, facts)


@contextmanager
def write_bag(path: Path) -> Iterator[BagWriter]:
    """The file appears whole, or not at all."""
    try:
        with atomic_write(path) as file:
            writer = Writer(file, compression=CompressionType.LZ4)  # A restart may wait for it.
            writer.start("ros2", "amr_trt")
            yield BagWriter(writer)
            writer.finish()
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Free space, or choose another folder."
        ) from None


@cache
def output_types() -> Any:
    """The standard type store, which from here on also knows the types of our outputs."""
    from rosbags.typesys import get_types_from_msg

    types = standard_types()
    added = {f"vision_msgs/msg/{name}": fields for name, fields in _VISION_MSGS.items()}
    for name, fields in (added | {"nav2_msgs/msg/SpeedLimit": _SPEED_LIMIT}).items():
        types.register(get_types_from_msg(fields.replace(", ", "\n"), name))
    return types


@cache
def definition(type: str) -> bytes:
    return str(output_types().generate_msgdef(type, ros_version=2)[0]).encode()
