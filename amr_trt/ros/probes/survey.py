"""What `amr-trt doctor` asks of a running robot. It publishes and changes nothing.

`hear_cameras` tells what comes on image topics. `survey_graph` tells which nodes run, what joins
them, and how some are set.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from rcl_interfaces.srv import GetParameters, ListParameters
from rclpy.exceptions import InvalidTopicNameException
from rclpy.node import Node
from rclpy.parameter import parameter_value_to_python
from rclpy.validate_topic_name import validate_topic_name

from amr_trt.core.errors import UserError
from amr_trt.core.sensor import is_our_output
from amr_trt.ros.middleware.subscription import SensorSubscription
from amr_trt.ros.probes.listener import ListeningNode
from amr_trt.sensors.camera.messages import base_topic
from amr_trt.sensors.camera.sensor import CameraSensor

_MOST_TOPICS = 8
_REPLY_S, _QUIET_S, _MOST_ROUNDS = 5.0, 1.5, 8
_UNNAMED = "_NODE_NAME_UNKNOWN_"  # DDS has found an endpoint, and not yet its node.


@dataclass
class Heard:
    """What came on one camera's topic."""

    topic: str
    frames: int = 0
    first_ns: int = 0
    last_ns: int = 0
    lost: int | None = None  # None if that cannot be told.
    estimated: bool = False
    advice: str = ""  # In case frames were lost.
    message: bytes = b""  # The last.
    type: str = ""  # Of that message.
    fault: BaseException | None = None

    def receive(self, message: bytes, type: str, arrived_ns: int) -> None:
        self.frames, self.first_ns = self.frames + 1, self.first_ns or arrived_ns
        self.message, self.type, self.last_ns = message, type, arrived_ns

    def fail(self, error: BaseException) -> None:
        self.fault = error


def hear_cameras(topics: Sequence[str], wait_s: float) -> tuple[list[str], list[Heard]]:
    """The cameras' topics that exist, and what came on `topics`, or else on the first few."""
    with ListeningNode() as listener:
        names = [resolved_topic(listener.node, topic) for topic in topics]
        listener.wait(wait_s, lambda: names and all(map(listener.node.count_publishers, names)))
        existing = camera_topics(listener.node)
        all_heard = [Heard(name) for name in dict.fromkeys(names or existing[:_MOST_TOPICS])]
        with ExitStack() as stack:
            for heard in all_heard:
                subscription = SensorSubscription(
                    listener.node,
                    heard.topic,
                    heard.receive,
                    lambda: None,
                    heard.fail,
                    sensor=CameraSensor,
                )
                subscription.start()
                stack.callback(_stop, subscription, heard)
            listener.wait(wait_s, lambda: not all_heard)
    return existing, all_heard


def _stop(subscription: SensorSubscription, heard: Heard) -> None:
    heard.advice = subscription.advice()
    heard.lost, heard.estimated = subscription.losses.count, subscription.losses.estimated
    subscription.stop()


def resolved_topic(node: Node, topic: str) -> str:
    try:
        validate_topic_name(topic)
        return str(node.resolve_topic_name(topic))
    except (InvalidTopicNameException, RuntimeError, ValueError):
        raise UserError(f"`--topic` {topic!r} is no topic's name. Give one like /image.") from None


def camera_topics(node: Node) -> list[str]:
    """Not our own pictures, nor a raw topic's compressed twin, which a subscriber would start."""
    topics = {
        topic
        for topic, types in node.get_topic_names_and_types()
        if set(CameraSensor.message_types) & set(types) and node.count_publishers(topic)
    }
    twins = {topic for topic in topics if base_topic(topic) in topics - {topic}}
    return sorted(topic for topic in topics - twins if not is_our_output(topic))


@dataclass
class Member:
    """A node. Its topics map to their types' last names, such as Twist."""

    path: str
    publishes: dict[str, str] = field(default_factory=dict)
    subscribes: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def namespace(self) -> str:
        """Empty for the root."""
        return self.path.rpartition("/")[0]

    def resolved(self, topic: str) -> str:
        return topic if topic.startswith("/") else f"{self.namespace}/{topic}"


def survey_graph(wait_s: float, ask: Callable[[Member], bool]) -> list[Member]:
    """Only those that `ask` picks have parameters, and none if they do not answer."""
    with ListeningNode() as listener:
        listener.wait(wait_s)
        members = _members(listener.node)
        for _ in range(_MOST_ROUNDS):  # Half a graph would look like a broken robot.
            listener.wait(_QUIET_S)
            before, members = members, _members(listener.node)
            if members == before and all(member.name != _UNNAMED for member in members):
                break
        for member in filter(ask, members):
            member.parameters = _parameters(listener, member.path)
    return members


def _members(node: Node) -> list[Member]:
    """By endpoint, as one topic may have two types, and a node may end while we ask."""
    members: dict[str, Member] = {}

    def member(end: Any) -> Member:
        path = f"{end.node_namespace.rstrip('/')}/{end.node_name}"
        return members.setdefault(path, Member(path))

    for topic, _ in node.get_topic_names_and_types():
        for end in node.get_publishers_info_by_topic(topic):
            member(end).publishes[topic] = end.topic_type.rpartition("/")[2]
        for end in node.get_subscriptions_info_by_topic(topic):
            member(end).subscribes[topic] = end.topic_type.rpartition("/")[2]
    return [members[path] for path in sorted(members)]


def _parameters(listener: ListeningNode, path: str) -> dict[str, Any]:
    lister = listener.node.create_client(ListParameters, f"{path}/list_parameters")
    getter = listener.node.create_client(GetParameters, f"{path}/get_parameters")
    listener.wait(_REPLY_S, lambda: lister.service_is_ready() and getter.service_is_ready())

    def call(client: Any, **fields: Any) -> Any:
        for _ in range(2):  # A server drops its reply if it has yet to discover us.
            future = client.call_async(client.srv_type.Request(**fields))
            listener.wait(_REPLY_S, future.done)
            if future.done():
                return future.result()
        raise TimeoutError

    def get(names: Sequence[str]) -> dict[str, Any]:
        values = call(getter, names=names).values
        if len(values) == len(names):
            return dict(zip(names, map(parameter_value_to_python, values), strict=True))
        # One that is declared with no value empties the whole reply.
        half = len(names) // 2
        return get(names[:half]) | get(names[half:]) if half else {}

    try:
        found = get(call(lister).result.names) if lister.service_is_ready() else {}
    except TimeoutError:
        return {}
    return {name: value for name, value in found.items() if value is not None}
