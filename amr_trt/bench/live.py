"""A bag's camera, played to running nodes at the speed at which they were recorded."""

import heapq
import logging
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from time import monotonic, monotonic_ns, sleep
from typing import NamedTuple

import numpy as np

from amr_trt.core.cdr import carry_nanoseconds, unpack_header
from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.progress import Progress
from amr_trt.replay.scene.topics import find_topics, lidar_topics
from amr_trt.ros.probes.player import Player
from amr_trt.sensors.lidar.sensor import LidarSensor
from amr_trt.sources.bags.message import Message, Topic, fields_of
from amr_trt.sources.bags.storage import ALL_TIME
from amr_trt.sources.recording import BagRecording

_TICK_NS = 10_000_000
_LAST_ANSWER_NS = 5 * 10**9
_LONGEST_GAP_NS = 60 * 10**9  # A robot's clock jumps by years when it first finds the network.
_SETTLE_S = 1.0  # We can see the nodes before they have matched our subscription.
_REMIND_S = 15.0
_BATCH = 32
_IMAGE = "image"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LiveReport:
    """`behind_ms` is the most by which we sent a frame late."""

    sent: int
    answered: int
    dropped: int
    unreadable: int
    latency_ms: dict[str, float] | None
    behind_ms: float
    cut_off: str


class _Item(NamedTuple):
    """`data` is empty if it cannot be sent."""

    logged_ns: int
    role: str
    data: bytes


def play_live(
    recording: BagRecording,
    progress: Progress,
    *,
    namespace: str,
    image_topic: str,
    detections_topic: str,
    camera_info_topic: str,
    depth_topic: str,
    wait_s: float,
) -> LiveReport:
    """The first two topics are the nodes', and the others the bag's. Empty ones are found."""
    with closing(Player(namespace, recording.images.type, image_topic, detections_topic)) as player:
        _wait_for_nodes(player, wait_s)
        inputs = _offer_inputs(recording, player, camera_info_topic, depth_topic)
        return _play(recording, player, inputs, progress)


def _wait_for_nodes(player: Player, wait_s: float) -> None:
    give_up_s, remind_s = monotonic() + wait_s, monotonic() + _REMIND_S
    log.info("Waiting for the nodes on %s.", player.images_topic)
    while missing := player.missing():
        if monotonic() > give_up_s:
            raise UserError(
                f"{missing} after {wait_s:g} s. Start `amr-trt run`, and check `--namespace`, "
                "`--image-topic`, `--detections-topic` and ROS_DOMAIN_ID."
            )
        if monotonic() > remind_s:
            remind_s += _REMIND_S
            log.info("%s yet.", missing)
        sleep(0.05)
    sleep(_SETTLE_S)
    player.missing()  # It refuses a camera that was found meanwhile.
    log.info("Timing the answers on %s.", player.detections_topic)
    if player.shares_clock():
        log.warning("Another node publishes /clock too, which can spoil the figures.")


def _offer_inputs(
    recording: BagRecording, player: Player, camera_info: str, depth: str
) -> dict[Topic, str]:
    """The roles of the bag's topics that the nodes' scene reads. The names may be empty."""
    if not (wanted := player.inputs.wanted()):
        return {}
    found = find_topics(recording, camera_info if "camera_info" in wanted else None, None)
    try:
        if "depth" in wanted:
            found = found._replace(depth=find_topics(recording, None, depth).depth)
    except UserError as error:
        if depth:
            raise
        log.warning("No depth is played. %s", error)  # The nodes may need none.
    topics = {role: topic for role in wanted if (topic := getattr(found, role, None))}
    if "lidar" in wanted and (lidars := lidar_topics(recording)):
        topics |= {topic.name if lidars[1:] else "lidar": topic for topic in lidars}
        wanted.remove("lidar")
    for role in sorted(wanted - topics.keys() - {"depth"}):
        log.warning("The nodes read `%s`, which the bag lacks.", role)
    for role, topic in topics.items():
        player.inputs.offer(role, topic)
    if offered := {topic: role for role, topic in topics.items()}:
        log.info("Also playing %s.", ", ".join(sorted(topic.name for topic in offered)))
        sleep(_SETTLE_S)
    return offered


def _play(
    recording: BagRecording, player: Player, inputs: dict[Topic, str], progress: Progress
) -> LiveReport:
    answers, header = Answers(), (0, "")
    behind_ns = read = 0
    due_ns, clock_ns = monotonic_ns(), None

    def hear(timeout_ns: int) -> None:
        if heard := player.receive(timeout_ns):
            answers.answer(unpack_header(heard[0]), heard[1])

    def listen(until_ns: int) -> None:
        """For one tick at most."""
        if clock_ns is not None:
            player.tell_time(clock_ns + min(monotonic_ns(), until_ns) - due_ns)
        hear(min(until_ns - monotonic_ns(), _TICK_NS))

    for _, role, data in _prepared(_standing(recording, inputs), inputs):
        player.inputs.send(role, data)
    items = heapq.merge(
        _prepared(recording.bag.messages(inputs, recording.times_ns), inputs),
        progress(_prepared(recording.messages(), inputs), recording.count, ""),
        key=lambda item: item.logged_ns,
    )
    for logged_ns, role, data in _read_aside(items, lambda: hear(_TICK_NS // 10)):
        if clock_ns is not None and 0 <= logged_ns - clock_ns <= _LONGEST_GAP_NS:
            next_ns = due_ns + logged_ns - clock_ns
            while monotonic_ns() < next_ns:
                listen(next_ns)
        else:
            if clock_ns is not None:
                log.warning("Skipped a jump of %.0f s.", (logged_ns - clock_ns) / 1e9)
            next_ns = monotonic_ns()
        due_ns, clock_ns = next_ns, logged_ns
        listen(due_ns)
        read += role == _IMAGE
        if role != _IMAGE:
            player.inputs.send(role, data)
        elif data:
            behind_ns = max(behind_ns, monotonic_ns() - due_ns)
            answers.send(header := unpack_header(data), monotonic_ns())
            player.send(data)
    give_up_ns = monotonic_ns() + _LAST_ANSWER_NS
    while answers.awaits(header) and monotonic_ns() < give_up_ns:
        listen(give_up_ns)
    return LiveReport(
        sent=answers.sent,
        answered=answers.answered,
        dropped=answers.sent - answers.answered,
        unreadable=read - answers.sent,
        latency_ms=answers.latency_ms(),
        behind_ms=round(behind_ns / 1e6, 3),
        cut_off=recording.cut_off,
    )


def _standing(recording: BagRecording, inputs: dict[Topic, str]) -> Iterator[Message]:
    """What may have been sent only once, and before the part that is played."""
    bag, before_ns = recording.bag, range(ALL_TIME.start, recording.times_ns.start)
    for topic, role in inputs.items():
        if role == "tf_static":
            yield from bag.messages([topic], before_ns)
        elif role == "camera_info":
            later = bag.messages([topic], recording.times_ns)
            yield from islice(chain(later, bag.messages([topic])), 1)


def _read_aside(items: Iterable[_Item], meanwhile: Callable[[], None]) -> Iterator[_Item]:
    """On another thread, so that unpacking a chunk does not count as the nodes' latency."""
    remaining = iter(items)

    def up_to_an_image() -> list[_Item]:
        batch = []
        for item in islice(remaining, _BATCH):
            batch.append(item)
            if item.role == _IMAGE:
                break
        return batch

    with ThreadPoolExecutor(1, "bag") as reader:
        while True:
            coming = reader.submit(up_to_an_image)
            while not coming.done():
                meanwhile()
            if not (batch := coming.result()):
                return
            yield from batch


def _prepared(messages: Iterable[Message], inputs: dict[Topic, str]) -> Iterator[_Item]:
    for message in messages:
        role = inputs.get(message.topic, _IMAGE)
        try:
            data = message.cdr()
            if role in (_IMAGE, "depth") or message.topic.type in LidarSensor.message_types:
                unpack_header(data := carry_nanoseconds(data))
            else:
                fields_of(message)  # The nodes' executor would stop at one that is damaged.
        except FrameError as error:
            log.warning("Dropped a message of %s: %s", message.topic.name, error)
            data = b""
        if data or role == _IMAGE:
            yield _Item(message.logged_ns, role, data)


class Answers:
    """A result carries only its frame's header, so that is what pairs them."""

    def __init__(self) -> None:
        self.sent = self.answered = 0
        self._waiting: dict[tuple[int, str], tuple[int, int | None]] = {}
        self._latencies_ns = array("q")

    def send(self, header: tuple[int, str], now_ns: int) -> None:
        """While frames with one header wait together, an answer counts, but cannot be timed."""
        self.sent += 1
        others, _ = self._waiting.get(header, (0, None))
        self._waiting[header] = others + 1, None if others else now_ns

    def answer(self, header: tuple[int, str], now_ns: int) -> None:
        if header not in self._waiting:
            return
        self.answered += 1
        count, sent_ns = self._waiting.pop(header)
        if count > 1:
            self._waiting[header] = count - 1, None
        elif sent_ns is not None:
            self._latencies_ns.append(now_ns - sent_ns)

    def awaits(self, header: tuple[int, str]) -> bool:
        return header in self._waiting

    def latency_ms(self) -> dict[str, float] | None:
        if not self._latencies_ns:
            return None
        figures = np.percentile(self._latencies_ns, (50, 99, 100)) / 1e6
        return dict(zip(("p50", "p99", "max"), figures.round(3).tolist(), strict=True))
