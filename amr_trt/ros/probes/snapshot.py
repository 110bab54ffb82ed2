"""A message of each of a running robot's sensors, and its TF, as a bag. It publishes nothing."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from amr_trt.core.backend import STAGES
from amr_trt.ros.names import message_class
from amr_trt.ros.probes.camera_bag import fitting_qos
from amr_trt.ros.probes.listener import ListeningNode
from amr_trt.sensors.camera.messages import TF, base_topic
from amr_trt.sources.bags.message import Topic
from amr_trt.sources.bags.writer import write_bag

_DISCOVERY_S, _TF_S = 2.5, 1.5  # A fixed mount may be repeated only once a second.
_FIRST_S = 7.0  # If DDS loses the first announcements, the next come after 3 s and 6 s.

log = logging.getLogger(__name__)


def record_snapshot(
    path: Path, wanted: Callable[[str, str], bool], chosen: Collection[str], wait_s: float
) -> tuple[list[str], bool]:
    """Gives the topics that stayed silent, and whether anything publishes /clock.

    `wanted` is asked with a topic's name and type. To subscribe to a raw topic's compressed twin
    would start its encoder, so it must be `chosen`.
    """
    with ListeningNode() as listener, write_bag(path) as writer:
        node = listener.node
        waiting: dict[str, Any] = {}

        def offered() -> dict[str, str]:
            return {
                name: end.topic_type
                for name, _ in node.get_topic_names_and_types()
                for end in node.get_publishers_info_by_topic(name)
                if (end.topic_type == TF or wanted(name, end.topic_type))
                and end.node_name not in STAGES
            }

        listener.wait(max(wait_s, _FIRST_S), lambda: {*offered().values()} - {TF})
        listener.wait(_DISCOVERY_S if offered() else 0)  # For the rest of the robot.
        topics = offered()

        def hear(name: str, message: bytes) -> None:
            if topics[name] == TF or name in waiting:
                writer.add(Topic(name, topics[name]), 0, message)
            if name in waiting:
                node.destroy_subscription(waiting.pop(name))

        for name, type in topics.items():
            if base_topic(name) not in topics.keys() - {name} or name in chosen:
                subscription = node.create_subscription(
                    message_class(type),
                    name,
                    partial(hear, name),
                    fitting_qos(node, name),
                    raw=True,
                )
                waiting |= {} if type == TF else {name: subscription}
        if waiting:
            log.info("Listening to %d topics, for up to %g s.", len(waiting), wait_s)
            listener.wait(_TF_S)
            listener.wait(wait_s - _TF_S, lambda: not waiting)
        return sorted(waiting), bool(node.count_publishers("/clock"))
