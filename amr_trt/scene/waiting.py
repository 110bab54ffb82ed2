"""How long the perceiver waits, for a camera and a lidar alike. Replay's clock can go back."""

import math
from collections import deque
from collections.abc import Callable
from typing import Generic, Literal, TypeVar

from amr_trt.core.health import Problem
from amr_trt.scene.depth import WAIT_NS
from amr_trt.scene.events import GAP_S

T = TypeVar("T")
_MOST_WAITING = 16


class Backlog(Generic[T]):
    """The readings that are yet to be measured, and how the last one fared."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[T, float]] = deque(maxlen=_MOST_WAITING)
        # The last one's problem, and when the last had none. Other threads read it whole.
        self._state: tuple[Problem | None, float] | None = None

    def add(self, reading: T, now_s: float) -> None:
        self.waiting.append((reading, now_s))

    def take(self, now_s: float, awaits: Callable[[T], bool]) -> T | None:
        """The newest that is ready, or has waited enough. All that are older go with it."""
        for number, (reading, since_s) in reversed([*enumerate(self.waiting)]):
            if not (since_s <= now_s < since_s + WAIT_NS / 1e9 and awaits(reading)):
                for _ in range(number + 1):
                    self.waiting.popleft()
                return reading
        return None

    def note(self, problem: Problem | None, now_s: float) -> None:
        whole_s = self._state[1] if self._state else -math.inf
        self._state = problem, whole_s if problem else now_s

    @property
    def whole(self) -> bool:
        """Whether one has been measured, and the last had no problem."""
        return bool(self._state and not self._state[0])

    def sight(self, now_s: float) -> Problem | Literal[True] | None:
        """True while they have no problem, but for short gaps. None before the first."""
        if (state := self._state) is None:
            return None
        problem, whole_s = state
        return problem if problem and abs(now_s - whole_s) >= GAP_S else True

    def clear(self) -> None:
        self.waiting.clear()
        self._state = None
