"""The speed limits that others ask for, and what a watchdog that has just started knows of them.

A periodic source soon says it again, so the watchdog waits for it. Nav2's speed filter never
repeats itself, so its limit is kept on disk. A limit that is not known is low.
"""

import math
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from amr_trt.power.config import Config
from amr_trt.power.state_file import Content, WatchdogFile

_QUIET_S = 0.3  # Storing each message of a source that speaks more often would wear the disk.
_DISCOVERY_S = 2.0  # For the publishers that run already to be found.
_SEARCH_S = 60.0


class SpeedLimits:
    """Each source's last limit, as a percentage. Nav2's speed filter speaks only on a change."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.percents: dict[str, float] = {}
        self.problems: dict[str, str] = {}

    def hear(self, source: str, limit: float, percentage: bool) -> None:
        top_mps, percent, problem = self._config.max_speed_mps, limit, ""
        if not 0 <= limit < math.inf:
            problem = f"{source} sent the speed limit {limit}; expected 0 or more."
        elif limit and not percentage and not top_mps:
            problem = f"{source} asks for {limit:g} m/s. Set `max_speed_mps` to compare with that."
        elif limit and not percentage:
            percent = 100 * limit / top_mps
        if problem:  # It may have meant anything.
            percent = self._config.blind_speed_percent
        self.percents[source] = min(percent, 100.0) or 100.0  # 0 is Nav2's "no limit".
        self.problems[source] = problem

    def lowest(self, own_percent: float) -> float:
        return min([own_percent, *self.percents.values()])


class _Word(NamedTuple):
    limit: float
    percentage: bool
    publishers: frozenset[str] = frozenset()


class Sources(NamedTuple):
    periodic: Collection[str]
    on_change: Collection[str]
    rival: str  # The watchdog's own topic, on which a speed filter may have been left.
    publishers: Callable[[str], frozenset[str]]  # The IDs of a source's, without the watchdog's.


class LimitMemory:
    """`reset` is the command with which an operator calls `LimitMemory.reset`."""

    def __init__(
        self, limits: SpeedLimits, sources: Sources, path: Path, reset: str, now_s: float
    ) -> None:
        self._limits, self._sources, self._reset = limits, sources, reset
        self._started_s, self._file = now_s, WatchdogFile(path)
        kept = {*sources.on_change, sources.rival}
        words, unknown = self._file.load(_parse) or ({}, set())
        self._cause = self._file.read_problem or self._file.write_problem
        self._unknown = kept if self._cause else kept & unknown
        self._one_answered = False
        self._stored = {source: word for source, word in words.items() if source in kept}
        self._sought = dict(self._stored)
        self._recalled: set[str] = set()  # Sources whose limit is from before this start.
        self._unheard = set(sources.periodic)
        self._awaited: list[str] = []
        self._discovering = True
        self._last: dict[str, tuple[_Word, float]] = {}  # Of those that have not fallen quiet yet.

    @property
    def restricts(self) -> bool:
        return self._discovering or bool(self._awaited or self._unknown)

    def hear(self, source: str, limit: float, percentage: bool, now_s: float) -> None:
        self._limits.hear(source, limit, percentage)
        self._unheard.discard(source)
        if source in self._sources.periodic:
            return
        self._one_answered |= source in self._unknown
        self._unknown.discard(source)
        self._sought.pop(source, None)
        self._recalled.discard(source)
        if source not in self._last:  # At once, since we may be killed at any moment.
            self._store(source, _Word(limit, percentage))
        self._last[source] = _Word(limit, percentage), now_s

    def tick(self, now_s: float, seeing: bool) -> None:
        age_s, sources = now_s - self._started_s, self._sources
        self._discovering = age_s < _DISCOVERY_S
        self._recall(age_s)
        self._awaited = sorted(filter(sources.publishers, self._unheard))
        if not self._discovering:
            if seeing and not self._awaited:  # The start is over.
                self._unheard.clear()
            # Once one has answered, a source that nobody publishes must not hold the robot.
            optional = self._unknown if self._one_answered else self._unknown & {sources.rival}
            self._unknown -= {source for source in optional if not sources.publishers(source)}
        self._settle(now_s - _QUIET_S)
        self._file.keep(self._content(), now_s)

    def reset(self) -> list[str]:
        """Takes the limits that are not known for none, and gives their sources."""
        lifted = sorted({*self._awaited, *self._named_unknown()})
        self._unknown, self._unheard, self._awaited = set(), set(), []
        return lifted

    def close(self) -> None:
        self._settle(math.inf)
        self._file.close(self._content())

    def faults(self) -> list[str]:
        if not self._unknown:
            return []
        cause = self._cause or "The stored limits were lost before this start."
        return [
            f"{cause} So the robot stays slow until it has a limit from "
            f"{' and '.join(self._named_unknown())}. If it is in no slow zone, run `{self._reset}`."
        ]

    def warnings(self) -> list[str]:
        found = [f"Waiting for the first limit from {source}." for source in self._awaited]
        found += [
            f"The limit of {source} is from before this start, and holds until it sends another."
            for source in self._recalled
        ]
        if self._file.write_problem and not (self._unknown and self._cause):
            found.append(f"{self._file.write_problem} A restart would forget a slow zone.")
        return found

    def _named_unknown(self) -> list[str]:
        return sorted(self._unknown - {self._sources.rival} or self._unknown)

    def _recall(self, age_s: float) -> None:
        """A stored limit holds while discovery runs, and after that if its publisher is there."""
        for source, word in list(self._sought.items()):
            found = bool(word.publishers & self._sources.publishers(source))
            if found or self._discovering:
                self._limits.hear(source, word.limit, word.percentage)
                self._recalled.add(source)
            else:
                self._limits.hear(source, 0.0, True)
                self._recalled.discard(source)
            if found or age_s > _SEARCH_S:
                del self._sought[source]
                if not found:
                    del self._stored[source]

    def _settle(self, heard_by_s: float) -> None:
        for source, (word, heard_s) in list(self._last.items()):
            if heard_s <= heard_by_s:
                del self._last[source]
                self._store(source, word)

    def _store(self, source: str, word: _Word) -> None:
        if word.limit == 0 or (word.percentage and 100 <= word.limit < math.inf):
            self._stored.pop(source, None)
        else:
            self._stored[source] = word._replace(publishers=self._sources.publishers(source))

    def _content(self) -> Content:
        words = {
            source: word._asdict() | {"publishers": sorted(word.publishers)}
            for source, word in self._stored.items()
        }
        unknown = sorted(self._unknown)
        return {"sources": words, "unknown": unknown} if words or unknown else {}


def _parse(stored: Content) -> tuple[dict[str, _Word], set[str]]:
    words = {}
    for source, word in stored["sources"].items():
        if type(word["limit"]) not in (int, float) or type(word["percentage"]) is not bool:
            raise TypeError(word)
        publishers = frozenset(_texts(word["publishers"]))
        words[source] = _Word(float(word["limit"]), word["percentage"], publishers)
    return words, set(_texts(stored.get("unknown", [])))


def _texts(value: object) -> Iterable[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError(value)
    return value
