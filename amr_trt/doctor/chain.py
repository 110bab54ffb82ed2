"""The way of a command from Nav2's controller to the base, and whether our stop lies on it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from amr_trt.doctor.finding import WARN, Finding, failure
from amr_trt.ros.probes.survey import Member

_CHECK = "commands"
_RELAYS = ("controller_server", "velocity_smoother", "collision_monitor", "twist_mux")
_ONLOOKERS = re.compile(r"^_|rosbag|recorder|rviz|rqt|foxglove|rosbridge|plotjuggler")
_USE_MUX = "Run twist_mux with config/twist_mux.yaml, and let the base read only its output."
_USE_FILES = "Merge our Nav2 file and use config/twist_mux.yaml, which join on cmd_vel_safe."


class _Way(NamedTuple):
    members: tuple[Member, ...]
    topics: tuple[str, ...]  # Between them.

    def __str__(self) -> str:
        return " -> ".join(member.path for member in self.members)


def judge_stop(members: list[Member]) -> Iterator[Finding]:
    """With no Nav2 to follow commands from, any listener will do."""
    for watchdog in members:
        if (stops := _stops([watchdog])) and not any(_hears(m, stops) for m in members):
            found = f"Nothing hears {' or '.join(sorted(stops))}, so a blind robot is not stopped."
            yield Finding("stop", WARN, found, _USE_MUX)


def judge_chain(controller: Member, members: list[Member]) -> Iterator[Finding]:
    members = [member for member in members if not _ONLOOKERS.search(member.name)]
    ways = list(_ways(_Way((controller,), ()), members))
    whole = [way for way in ways if way.members[-1].name not in _RELAYS]
    if not whole:
        yield _broken(max(ways, key=lambda way: len(way.members)), members)
        return
    if not (stops := _stops(members)):
        found = "No watchdog is running, so only Nav2 stops a blind robot."
        yield Finding("stop", WARN, found, "Launch with the watchdog, in this ROS_DOMAIN_ID.")
    monitored = any(member.name == "collision_monitor" for member in members)
    if not monitored:
        fix = "Start collision_monitor with our Nav2 file. Humble's bringup does not."
        yield Finding(_CHECK, WARN, "No collision monitor checks the commands.", fix)
    flaws = [(way, flaw) for way in whole for flaw in _flaws(way, stops, monitored)]
    flawed = {way.members[-1].path for way, _ in flaws}
    sound = [way for way in whole if way.members[-1].path not in flawed]
    for way, flaw in flaws:
        # Beside a sound way, the end of another may be a logger and no base.
        fix = f"If {way.members[-1].path} drives the wheels: {flaw.fix}"
        yield Finding(flaw.check, WARN, flaw.found, fix) if sound else flaw
    for way in sound:
        yield from _judge_others(way, members)


def _twists(topics: dict[str, str]) -> set[tuple[str, str]]:
    return {(topic, kind) for topic, kind in topics.items() if kind in ("Twist", "TwistStamped")}


def _ways(way: _Way, members: list[Member]) -> Iterator[_Way]:
    onward = [
        _Way((*way.members, member), (*way.topics, topic))
        for member in members
        if member not in way.members
        for topic, _ in sorted(_twists(way.members[-1].publishes) & _twists(member.subscribes))
    ]
    for longer in onward:
        yield from _ways(longer, members)
    if not onward:
        yield way


def _broken(way: _Way, members: list[Member]) -> Finding:
    last = way.members[-1]
    topic, kind = min(_twists(last.publishes), default=("nothing", ""))
    if other := next((m for m in members if m.subscribes.get(topic, kind) != kind), None):
        found = f"{last.path} writes {kind} on {topic}, and {other.path} reads another type there."
        return failure(_CHECK, found, "Set `enable_stamped_cmd_vel` and `use_stamped` alike.")
    fix = "Start the base, and remap `cmd_vel_out` to its topic."
    found = f"No command reaches a base: {way} writes {topic}, and no node takes it from there."
    return failure(_CHECK, found, fix if last.name == "twist_mux" else _USE_FILES)


def _stops(members: list[Member]) -> set[str]:
    watchdogs = (member for member in members if member.name == "watchdog")
    return {topic for node in watchdogs for topic, kind in node.publishes.items() if kind == "Bool"}


def _hears(member: Member, stops: set[str]) -> bool:
    onlooker = member.name in ("watchdog", "postprocess") or _ONLOOKERS.search(member.name)
    return not onlooker and bool(stops & member.subscribes.keys())


def _flaws(way: _Way, stops: set[str], monitored: bool) -> Iterator[Finding]:
    if monitored and all(member.name != "collision_monitor" for member in way.members):
        yield failure(_CHECK, f"Commands miss the collision monitor: {way}.", _USE_FILES)
    if stops and not any(_hears(member, stops) for member in way.members):
        yield failure("stop", f"No node on {way} hears {' or '.join(sorted(stops))}.", _USE_MUX)
    for mux, topic in zip(way.members[1:], way.topics, strict=True):
        if mux.name == "twist_mux":
            yield from _mux_flaws(mux, topic, stops)


def _entries(mux: Member, group: str, topics: set[str]) -> list[str]:
    """The prefixes of its `topics` or `locks` that read one of these."""
    return [
        key.removesuffix(".topic")
        for key, topic in mux.parameters.items()
        if key.startswith(f"{group}.") and key.endswith(".topic") and mux.resolved(topic) in topics
    ]


def _mux_flaws(mux: Member, topic: str, stops: set[str]) -> Iterator[Finding]:
    given, fix = mux.parameters, "Use the values in config/twist_mux.yaml."
    for lock in _entries(mux, "locks", stops):
        if not given.get(f"{lock}.timeout"):
            found = f"`{lock}.timeout` of {mux.path} is 0, so a dead watchdog stops nothing."
            yield failure("stop", found, fix)
        for entry in _entries(mux, "topics", {topic}):
            if given.get(f"{entry}.priority", 0) >= given.get(f"{lock}.priority", 0):
                yield failure("stop", f"In {mux.path}, `{entry}` is not below our lock.", fix)


def _judge_others(way: _Way, members: list[Member]) -> Iterator[Finding]:
    """What is written beside a sound way."""
    for member in members:
        written = {topic for topic, _ in _twists(member.publishes)}
        unheard = sorted(written - {topic for other in members for topic in other.subscribes})
        if member not in way.members and way.topics[-1] in written:
            found = f"{member.path} writes to the base on {way.topics[-1]}, past our stop."
            yield Finding("stop", WARN, found, "Give it an input of twist_mux.")
        elif member.name == "docking_server" and unheard:
            found = f"Nothing hears {member.path} on {unheard[0]}."
            yield Finding(_CHECK, WARN, found, f"Give twist_mux `-r cmd_vel_dock:={unheard[0]}`.")
    for mux in (member for member in way.members if member.name == "twist_mux"):
        if not any(topic.endswith("/cmd_vel_stop") for topic in mux.subscribes):
            found = f"When {mux.path} locks, the base gets no zero and keeps its last command."
            yield Finding("stop", WARN, found, "Add the `stop` input of config/twist_mux.yaml.")
