"""The checks that every kind of sensor shares: the age of its stamps, and repeated readings."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

from amr_trt.core.frame import Frame
from amr_trt.core.health import Fault, Problem
from amr_trt.core.options import setting

BLANK = frozenset({Fault.COVERED, Fault.FEATURELESS})  # A near wall can explain these.
LONGEST_LOOP = 64  # Frames. V4L2 has at most 32 buffers.
REPEATING = Problem(
    Fault.FROZEN,
    "It sends the same frames again and again. Restart the camera. "
    "For a simulator without noise, set `frozen_s` to 0.",
)


@dataclass(frozen=True)
class Checks:
    """How long a sensor may misbehave. 0 turns a check off."""

    covered_s: float = setting(
        2.0,
        "A sensor that shows nothing for this long has failed. 0 turns the check off.",
        between=(0, 3600),
    )
    frozen_s: float = setting(
        3.0,
        "A sensor that repeats itself for this long has failed. 0 turns the check off.",
        between=(0, 3600),
    )
    max_age_s: float = setting(
        1.0,
        "Stamps further than this from our clock are stale. 0 turns the check off.",
        between=(0, 3600),
    )
    prefix: str = ""  # Of the names by which a user sets these.


def judge_age(age_s: float, checks: Checks) -> Problem | None:
    """`age_s` is from a frame's stamp to its arrival, and is negative if the stamp is ahead."""
    if not 0 < checks.max_age_s < abs(age_s):
        return None
    fix = f"its clock, `use_sim_time`, and `{checks.prefix}max_age_s`."
    if age_s < 0:
        reason = f"Its stamps are {-age_s:.1f} s ahead of our clock. Check {fix}"
        return Problem(Fault.FUTURE_STAMPS, reason)
    return Problem(Fault.OLD_STAMPS, f"Its stamps are {age_s:.1f} s old. Check its delay and {fix}")


class Repeats:
    """Notices a stream that is frozen, or goes round a ring of up to `longest` old buffers."""

    def __init__(self, longest: int = LONGEST_LOOP) -> None:
        self._longest = longest
        self._seen: dict[int, None] = {}  # Oldest first.
        self._new_s = 0.0

    def add(self, digest: int, now_s: float) -> float | None:
        """How long it is since the last new digest, or None if this one is new."""
        if digest in self._seen:
            self._new_s = min(self._new_s, now_s)  # The clock may go back.
            return now_s - self._new_s
        self._seen[digest], self._new_s = None, now_s
        if len(self._seen) > self._longest:
            del self._seen[next(iter(self._seen))]
        return None


class Inspection(NamedTuple):
    problem: Problem | None
    repeated_s: float | None  # Since the last new reading, or None if this one is new.


class Inspector:
    """Judges a few of one sensor's frames, in order. This one notices only that they repeat."""

    readings, repeating = "frames", REPEATING  # How health words its findings.

    def __init__(self, checks: Checks, longest_loop: int) -> None:
        self.checks = checks
        self.wants_more = False  # Whether more samples would settle a doubt sooner.
        self._repeats = Repeats(longest_loop)

    def inspect(self, frame: Frame, now_s: float) -> Inspection:
        repeated_s = self._repeats.add(zlib.crc32(frame.payload.data.data), now_s)
        self.wants_more = repeated_s is not None
        return Inspection(None, repeated_s if self.checks.frozen_s else None)
