"""Which of a bag's topics to detect in."""

from collections.abc import Iterable

from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.sensor import Sensor, is_our_output
from amr_trt.sensors.camera.messages import holds_depth
from amr_trt.sensors.camera.sensor import CameraSensor
from amr_trt.sources.bags.bag import Bag
from amr_trt.sources.bags.message import Topic


def choose_topic(bag: Bag, name: str, sensor: type[Sensor]) -> Topic:
    """The one of that name, or else the only one that the sensor reads."""
    named = [topic for topic in bag.counts if name and topic.name.strip("/") == name.strip("/")]
    if found := [topic for topic in named if not _unfit(bag, topic, sensor, chosen=True)]:
        return found[0]
    reasons = {
        topic: _unfit(bag, topic, sensor) for topic in sorted(bag.counts, key=lambda t: t.name)
    }
    fit = [topic for topic, reason in reasons.items() if not reason]
    pictures = [topic for topic in fit if not is_our_output(topic.name)]
    if len(pictures) == 1 and not name:
        return pictures[0]
    if not fit:
        problem = (
            f"Of the topics in {bag.path}, none holds {sensor.readings}. "
            f"It has {_listed(bag, reasons) or 'no topics'}. Give a bag with a camera's topic."
        )
    elif name:
        why = reasons[named[0]] if named else "is not there"
        problem = f"{name} in {bag.path} {why}. Give `--topic` one of: {_listed(bag, fit)}."
    elif len(fit) > 1:
        problem = (
            f"{bag.path} has several image topics. Give `--topic` one of: {_listed(bag, fit)}."
        )
    else:
        return fit[0]
    raise UserError(f"{problem} {bag.cut_off}".strip())


def _unfit(bag: Bag, topic: Topic, sensor: type[Sensor], chosen: bool = False) -> str:
    if topic.type not in sensor.message_types or topic.encoding not in ("cdr", "ros1"):
        return f"holds {topic.type} as {topic.encoding}, not images"
    if not bag.counts[topic]:
        return "has no messages"
    if topic.type not in CameraSensor.message_types:
        return ""
    return "holds depth" if is_depth_topic(bag, topic, "" if chosen else topic.name) else ""


def is_depth_topic(bag: Bag, topic: Topic, name: str) -> bool:
    """By its first message. `name` is as for `holds_depth`."""
    try:
        first = next(bag.messages([topic]), None)
        return first is not None and holds_depth(first.cdr(), topic.type, name)
    except FrameError:
        return False


def _listed(bag: Bag, topics: Iterable[Topic]) -> str:
    def entry(topic: Topic) -> str:
        depth = ", depth" * (_unfit(bag, topic, CameraSensor) == "holds depth")
        name = topic.name if topic.name.isprintable() else repr(topic.name)
        return f"{name} ({bag.counts[topic]} {topic.type.rpartition('/')[2] or 'untyped'}{depth})"

    return ", ".join(map(entry, topics))
