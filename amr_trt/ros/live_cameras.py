"""Keeps a bag from being played to nodes that have a real camera, on which a robot may drive."""

from contextlib import suppress

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data

from amr_trt.frames.errors import UserError
from amr_trt.power.sight import Report
from amr_trt.ros import link
from amr_trt.ros.inbox import Inbox

_REPORT_TYPE = "diagnostic_msgs/msg/DiagnosticArray"
_FIX = "Stop that camera, or play the bag to nodes of their own, on another ROS_DOMAIN_ID."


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
