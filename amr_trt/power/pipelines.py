"""Whether the robot can see, from what its pipelines last said and how long ago.

Each process that reports on `health` is judged apart, so that a sound one cannot speak for a blind
one.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from amr_trt.core.errors import causes
from amr_trt.core.health import CAMERA, Fault, Health, Part, State
from amr_trt.power.config import Config
from amr_trt.power.state_file import Content, WatchdogFile

_SLOWEST_CLOCK_S = 1.0  # Between two messages on /clock.
_ANY = ""  # The role of a pipeline that the stored file no longer tells.


@dataclass(frozen=True)
class Report:
    """One message on `health`: the cameras and models, and the process around them."""

    health: Health
    sender: str = ""  # Its node's name, then `#` and what tells one process from another.
    simulated: bool = False  # It follows /clock,
    clock_silent_s: float = 0.0  # on which nothing has come for this long.
    watchdog_loss: str = ""  # Why it misses its watchdog, if it does.
    image_topics: tuple[str, ...] = ()  # Its cameras' topics, in full.
    image_publishers: int = 0  # That it knows of, on all of them.
    opens_camera: bool = False  # A camera of its has a `source`.


@dataclass(frozen=True)
class PipelineSight:
    healthy: bool
    speed_percent: float
    text: str
    alarm: bool = False  # Blind by a fault, and not by a start or a pause.


def judge(report: Report | None, age_s: float, config: Config) -> PipelineSight:
    """One pipeline, by its last report, which is `age_s` old."""
    blind = config.blind_speed_percent
    if report is None:
        return PipelineSight(False, blind, "Waiting for the pipeline.")
    health = report.health
    required = [part for part in health.parts if part.required]
    if age_s > config.pipeline_timeout_s:
        last_words = _named([part for part in required if part.state is State.FAILED])
        text = f"The pipeline is silent: dead, stopped or hung. {last_words}"
        return PipelineSight(False, blind, text.strip(), alarm=True)
    if report.clock_silent_s > _SLOWEST_CLOCK_S + config.pipeline_timeout_s:
        # The pipeline's own timeouts stand still with that clock, so they never notice.
        return PipelineSight(
            False, blind, "Nothing comes on /clock: the simulator or the bag has stopped."
        )
    if not health.seeing:
        stopped = [p for p in required if not p.working] or [
            p for p in health.parts if not p.working
        ]
        alarm = any(part.state in (State.STALE, State.FAILED) for part in stopped)
        return PipelineSight(
            False, blind, "On standby." if health.standby else _named(stopped), alarm
        )
    if faulty := [part for part in required if part.fault is not Fault.NONE]:
        return PipelineSight(True, config.degraded_speed_percent, _named(faulty))
    return PipelineSight(True, 100.0, "")


def _named(parts: list[Part]) -> str:
    def sentence(part: Part) -> str:
        fault = f" ({part.fault.value})" if part.fault.value else ""
        return f"The {part.label} is {part.state.value}{fault}. {part.reason}".strip()

    # One that only waits for another has no fault of its own.
    return causes(*map(sentence, sorted(parts, key=lambda part: part.fault is Fault.NONE)))


@dataclass
class _Sender:
    role: str  # Its node and cameras, by which it is known when it returns.
    heard_s: float
    first_s: float = -math.inf  # When its oldest and its newest report were sent.
    last_s: float = -math.inf
    delay_s: float = 0.0  # Of its last report, on the way to us.
    report: Report | None = None  # None if it is from before this start.
    is_heir: bool = False  # It has taken the place of one that ended.


class Pipelines:
    """`reset` is the command with which an operator calls `Pipelines.reset`.

    Only several pipelines are stored: without a lone one, the robot is blind in any case.
    """

    def __init__(self, config: Config, path: Path, reset: str, now_s: float) -> None:
        self._config, self._reset, self._file = config, reset, WatchdogFile(path)
        roles = self._file.load(_parse) or {}
        if self._file.read_problem:  # So there were two at least.
            roles = {"unknown 1": _ANY, "unknown 2": _ANY}
        self._senders = {name: _Sender(role, now_s) for name, role in roles.items()}
        self._strangers: set[str] = set()
        self._publishers = self._accounted = 0  # On the topic now; and those that ever spoke.

    def hear(self, report: Report, delay_s: float, now_s: float) -> None:
        """`delay_s` is how long ago it was sent, which is negative if its clock is ahead."""
        sent_s = now_s - max(delay_s, 0.0)
        sender = self._senders.setdefault(report.sender, _Sender(_ANY, now_s, sent_s))
        self._accounted += sender.report is None
        cameras = sorted(part.name for part in report.health.parts if part.kind == CAMERA)
        sender.role = f"{report.sender.partition('#')[0]} {cameras}"
        sender.report, sender.heard_s, sender.delay_s = report, now_s, delay_s
        sender.last_s = max(sender.last_s, sent_s)

    def hear_stranger(self, name: str) -> None:
        """A publisher that is no pipeline is not waited for."""
        if name not in self._strangers and len(self._strangers) < 16:
            self._strangers.add(name)
            self._accounted += 1

    def sight(self, now_s: float, publishers: int = 0) -> PipelineSight:
        """The worst of them all. `publishers` counts those on the topic, heard or not."""
        self._publishers = publishers
        for name, heir in self._heirs().items():
            if self._is_silent(self._senders[name], now_s):
                heir.is_heir = True
                del self._senders[name]
        self._file.keep(self._content(), now_s)
        sights = {name: self._judge(sender, now_s) for name, sender in self._senders.items()}
        if not sights or publishers > self._accounted:
            sights[""] = judge(None, 0, self._config)
        if len(sights) == 1:
            return next(iter(sights.values()))
        texts = [f"{name}: {s.text}" if name else s.text for name, s in sights.items() if s.text]
        if "" in sights or any(self._is_silent(s, now_s) for s in self._senders.values()):
            texts.append(f"If it was meant to end, run `{self._reset}`.")
        worst = min(sights.values(), key=lambda sight: (sight.healthy, not sight.alarm))
        percent = min(sight.speed_percent for sight in sights.values())
        return replace(worst, speed_percent=percent, text=" ".join(texts))

    def reset(self, now_s: float) -> list[str]:
        """Forgets those that are silent, and gives their names."""
        silent = [name for name, sender in self._senders.items() if self._is_silent(sender, now_s)]
        for name in silent:
            del self._senders[name]
        self._accounted = max(self._accounted, self._publishers)
        return silent

    def warnings(self) -> list[str]:
        if self._file.write_problem and self._content():
            return [f"{self._file.write_problem} A restart would forget a dead pipeline."]
        return []

    def close(self) -> None:
        self._file.close(self._content())

    def _is_silent(self, sender: _Sender, now_s: float) -> bool:
        return now_s - sender.heard_s > self._config.pipeline_timeout_s

    def _judge(self, sender: _Sender, now_s: float) -> PipelineSight:
        config, silent = self._config, self._is_silent(sender, now_s)
        if sender.report is None and silent:
            text = "It ran before this start, and has not returned."
            if sender.role == _ANY:
                text = f"{self._file.read_problem} {text}".strip()
        elif abs(sender.delay_s) > config.pipeline_timeout_s and not silent:
            # A clock that is ahead could hide any delay.
            text = (
                f"The pipeline's last report is dated {abs(sender.delay_s):.1f} s "
                f"{'before' if sender.delay_s > 0 else 'after'} it came. If that goes on, "
                "synchronise the clocks, or stop the bag that plays `health`."
            )
        else:
            return judge(sender.report, now_s - sender.last_s, config)
        return PipelineSight(False, config.blind_speed_percent, text, alarm=True)

    def _heirs(self) -> dict[str, _Sender]:
        """Who would take each one's place: one that began after its last report, as a respawn does.

        Among several it must have the same role. A lone pipeline may return with other cameras.
        """
        heirs: dict[str, _Sender] = {}
        free = [sender for sender in self._senders.values() if not sender.is_heir]
        for name, ended in sorted(self._senders.items(), key=lambda item: item[1].last_s):
            others = (sender for sender in self._senders.values() if sender is not ended)
            lone = all(other.first_s > ended.last_s and not other.is_heir for other in others)
            for index, sender in enumerate(free):
                if sender.first_s > ended.last_s and (lone or ended.role in (_ANY, sender.role)):
                    heirs[name] = free.pop(index)
                    break
        return heirs

    def _content(self) -> Content:
        replaced = self._heirs()
        roles = {name: s.role for name, s in self._senders.items() if name not in replaced}
        return {"pipelines": roles} if len(roles) > 1 else {}


def _parse(stored: Content) -> dict[str, str]:
    roles: dict[str, str] = stored["pipelines"]
    if not all(isinstance(role, str) for role in roles.values()):
        raise TypeError(roles)
    return dict(roles)
