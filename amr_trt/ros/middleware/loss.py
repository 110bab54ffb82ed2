"""How many of a publisher's frames never came, by the gaps between those that did."""

from collections import deque
from statistics import median

_LEAST_STEPS, _MOST_STEPS = 8, 32
_JITTER = 0.25  # Of a period.
_STEADY_SHARE = 0.8
_PAUSE_NS = 5 * 10**9  # A longer gap is a camera that was stopped, or a clock that was set.


class LostFrames:
    """One thread adds frames, and any may read `count`.

    It counts by sequence numbers. Where the middleware gives none, it estimates from the stamps of
    a camera that keeps a steady rate.
    """

    def __init__(self) -> None:
        self.estimated = False
        self._lost = 0
        self._known = False
        self._sequence: int | None = None
        self._stamp_ns: int | None = None
        self._steps_ns: deque[int] = deque(maxlen=_MOST_STEPS)
        self._unjudged_ns: deque[int] = deque(maxlen=_MOST_STEPS)

    @property
    def count(self) -> int | None:
        """None if no loss was seen, and none could be."""
        return self._lost if self._known or self._lost else None

    def restart(self) -> None:
        """The next frame may be another publisher's."""
        self._known, self._sequence, self._stamp_ns = False, None, None
        self._steps_ns.clear()
        self._unjudged_ns.clear()

    def add_numbered(self, sequence: int, was_idle: bool) -> None:
        """A gap while we were busy is only the newest frame winning."""
        last, self._sequence, self._known = self._sequence, sequence, True
        if was_idle and last:
            self._lost += max(sequence - last - 1, 0)

    def add_stamped(self, stamp_ns: int, was_idle: bool) -> None:
        last_ns, self._stamp_ns, self.estimated = self._stamp_ns, stamp_ns, True
        if last_ns is None or not 0 < (step_ns := stamp_ns - last_ns) < _PAUSE_NS:
            self._known = False
            return
        self._steps_ns.append(step_ns)
        if was_idle:
            self._unjudged_ns.append(step_ns)
        period_ns = self._period_ns()
        self._known = period_ns is not None
        while period_ns and self._unjudged_ns:
            # It rounds down, since a frame that is merely late is not lost.
            self._lost += max(int(self._unjudged_ns.pop() / period_ns + _JITTER) - 1, 0)

    def _period_ns(self) -> float | None:
        """The shortest step that recurs, if most steps are whole multiples of it."""
        steps_ns = sorted(self._steps_ns)
        if len(steps_ns) < _LEAST_STEPS:
            return None
        short_ns = steps_ns[len(steps_ns) // _LEAST_STEPS]
        period_ns = median(step for step in steps_ns if 0.5 < step / short_ns < 1.5)
        periods = [step / period_ns for step in steps_ns]
        whole = sum(abs(n - max(round(n), 1)) < _JITTER for n in periods)
        return period_ns if whole >= _STEADY_SHARE * len(periods) else None
