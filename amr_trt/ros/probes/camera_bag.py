"""A running camera's topics, and TF, recorded for a while. It publishes nothing."""

import logging
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from time import monotonic_ns

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

from amr_trt.core.errors import UserError
from amr_trt.ros.middleware.subscription import SensorSubscription
from amr_trt.ros.names import message_class
from amr_trt.ros.probes.listener import ListeningNode
from amr_trt.ros.probes.survey import camera_topics, resolved_topic
from amr_trt.sensors.camera.messages import CAMERA_INFO, TF, base_topic
from amr_trt.sensors.camera.sensor import CameraSensor
from amr_trt.sources.bags.message import Topic
from amr_trt.sources.bags.writer import BagWriter, write_bag

_DISCOVERY_S, _QUIET_S = 10.0, 2.0
_FASTEST_HZ = 5.0
_MOST_DEPTHS = 4

log = logging.getLogger(__name__)


def record_camera(
    path: Path, topic: str, depth_topic: str | None, seconds: float, most_frames: int
) -> str:
    """Gives the image topic. A name is empty to find the topic, and None where none is wanted."""
    with ListeningNode() as listener, write_bag(path) as writer, ExitStack() as stack:
        node = listener.node
        image = resolved_topic(node, topic) if topic else ""
        listener.wait(
            _DISCOVERY_S, lambda: node.count_publishers(image) if image else camera_topics(node)
        )
        listener.wait(_QUIET_S)  # For the rest of the robot.
        image = _picture_topic(node, image)
        depths = [resolved_topic(node, depth_topic)] if depth_topic else []
        if depth_topic == "":
            depths = _depth_topics(node, image)
        tape = _Tape(writer, max(1 / _FASTEST_HZ, seconds / most_frames))
        for name, types in node.get_topic_names_and_types():
            for type in {CAMERA_INFO, TF}.intersection(types):
                receive = partial(tape.add, name, type=type)
                node.create_subscription(
                    message_class(type), name, receive, fitting_qos(node, name), raw=True
                )
        cameras = {
            name: SensorSubscription(
                node, name, partial(tape.add, name), lambda: None, tape.fail, sensor=CameraSensor
            )
            for name in dict.fromkeys((image, *depths))
        }
        for subscription in cameras.values():
            subscription.start()
            stack.callback(subscription.stop)
        listener.wait(_DISCOVERY_S, lambda: image in tape.periods or tape.fault)
        if not (image in tape.periods or tape.fault):
            raise UserError(
                f"No image came on {image} in {_DISCOVERY_S:g} s. {cameras[image].advice()}"
            )
        log.info("Listening to %s for %g s. To measure by a drive, drive now.", image, seconds)
        listener.wait(seconds, lambda: tape.fault)
        if tape.fault:
            raise tape.fault
    return image


class _Tape:
    """Any thread may add. Of all but TF, it keeps one message in each period."""

    def __init__(self, writer: BagWriter, period_s: float) -> None:
        self._writer, self._period_ns = writer, round(period_s * 1e9)
        self._lock = threading.Lock()
        self.periods: dict[str, int] = {}  # Of each topic's last message.
        self.fault: BaseException | None = None

    def add(self, name: str, message: bytes, type: str, _arrived_ns: int = 0) -> None:
        with self._lock:
            now_ns = monotonic_ns()
            period = now_ns // self._period_ns
            if type == TF or period != self.periods.get(name):
                self.periods[name] = period
                self._writer.add(Topic(name, type), now_ns, message)

    def fail(self, error: BaseException) -> None:
        self.fault = error


def _picture_topic(node: Node, named: str) -> str:
    names = camera_topics(node)
    pictures = [name for name in names if _depths_in(name) == min(map(_depths_in, names))]
    if node.count_publishers(named) if named else len(pictures) == 1:
        return named or pictures[0]
    if not pictures:
        raise UserError("No camera publishes images. Check that it runs, and ROS_DOMAIN_ID.")
    problem = f"Nothing publishes {named}" if named else "Several topics hold images"
    raise UserError(f"{problem}. Give `--topic` one of: {', '.join(pictures)}.")


def _depth_topics(node: Node, image: str) -> list[str]:
    """Those nearest to it by name. Their frames then tell which is aligned to it."""
    folders = {*PurePosixPath(base_topic(image)).parents}
    shared = {
        name: len(folders.intersection(PurePosixPath(name).parents))
        for name in camera_topics(node)
        if _depths_in(name) > _depths_in(image)
    }
    return [name for name in shared if shared[name] == max(shared.values())][:_MOST_DEPTHS]


def _depths_in(name: str) -> int:
    """A depth camera's picture may have the word in its name too, but its depth has it again."""
    return name.lower().count("depth")


def fitting_qos(node: Node, topic: str) -> QoSProfile:
    """The most that all its publishers offer, so that what was sent only once comes too."""
    offers = [end.qos_profile for end in node.get_publishers_info_by_topic(topic)]
    latched = all(offer.durability == DurabilityPolicy.TRANSIENT_LOCAL for offer in offers)
    reliable = all(offer.reliability == ReliabilityPolicy.RELIABLE for offer in offers)
    return QoSProfile(
        depth=100,
        durability=DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE,
        reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
    )
