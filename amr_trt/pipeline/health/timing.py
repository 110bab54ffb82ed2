"""What every watch works with: a condition, the time that timeouts count, and recent counts."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from amr_trt.core.health import Fault, State

_RANKS = {state: rank for rank, state in enumerate(State)}
_LONGEST_STEP_S = 0.5
_SLOWEST_CLOCK_S = 1.0  # Between two messages on /clock.


class Condition(NamedTuple):
    """A state, with its cause."""

    state: State
    fault: Fault = Fault.NONE
    reason: str = ""


FINE = Condition(State.OK, reason="OK")
AWAITED = Condition(State.STARTING, reason="Waiting for the first result.")


def worst(conditions: Iterable[Condition]) -> Condition:
    """Of equals, the first."""
    return max(conditions, key=lambda condition: _RANKS[condition.state], default=FINE)


class Clocks:
    """Neither counts time in which this process was stopped, which is no fault of a camera or GPU.

    `world_s` also slows down and pauses with simulated time, as the cameras then do.
    """

    def __init__(self) -> None:
        self.awake_s = self.world_s = 0.0
        self.stamp_before_ns = 0  # At the last tick, so before any frame that came since.
        self.stamp_after_ns = 0  # At this tick, so after any frame that came before.
        self.went_back = False
        self._steady_s: float | None = None
        self._stamp_ns = 0
        self._stood_s = 0.0

    def tick(self, steady_s: float, stamp_ns: int, simulated: bool) -> None:
        """`stamp_ns` is the time by which frames are stamped."""
        step_s = 0.0 if self._steady_s is None else min(steady_s - self._steady_s, _LONGEST_STEP_S)
        self.awake_s += step_s
        self._steady_s, self.went_back = steady_s, stamp_ns < self._stamp_ns
        self.stamp_before_ns = min(self._stamp_ns, stamp_ns)
        self.stamp_after_ns = max(self._stamp_ns, stamp_ns)
        self._stood_s = min(self._stood_s + step_s, _SLOWEST_CLOCK_S)
        if not simulated or not stamp_ns:  # A clock that never began is not paused.
            self.world_s += step_s
        elif stamp_ns != self._stamp_ns:
            self.world_s += min(abs(stamp_ns - self._stamp_ns) / 1e9, self._stood_s)
            self._stood_s = 0.0
        self._stamp_ns = stamp_ns


class Counter:
    """How a count has grown within the last `window_s`, and for how long it has not."""

    def __init__(self, count: int, now_s: float, window_s: float) -> None:
        self.total = self.recent = 0  # Since this was made, and within the window.
        self.still_s = 0.0
        self._count, self._moved_s, self._window_s = count, now_s, window_s
        self._steps: deque[tuple[float, int]] = deque(maxlen=1024)  # The clock may be paused.

    def update(self, count: int, now_s: float) -> bool:
        """Whether it grew."""
        step, self._count = count - self._count, count
        if step:
            self._moved_s = now_s
            self._steps.append((now_s, step))
        while self._steps and now_s - self._steps[0][0] > self._window_s:
            self._steps.popleft()
        self.total += step
        self.recent = sum(step for _, step in self._steps)
        self.still_s = now_s - self._moved_s
        return step != 0
