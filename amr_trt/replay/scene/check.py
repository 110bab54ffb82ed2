"""One way in which a scene can differ from its golden, counted over the frames."""

from dataclasses import dataclass

from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes
from amr_trt.replay.golden import Stored

# Noise comes and goes. What lasts this long fails, however long the recording is.
_LASTING_NS, _LASTING_FRAMES = 500 * 10**6, 3


@dataclass
class Moment:
    """A frame to show. `number` counts the frames that gave a result, from 1."""

    number: int
    before: Stored | None
    now: Stored
    frame: Frame

    @property
    def bgr(self) -> Bytes:
        return self.frame.payload.to_bgr()


@dataclass
class SceneCheck:
    """`detail` is about the `worst` frame. `lasted_s` is the longest change that counts as one."""

    compared: int = 0
    changed: int = 0
    lasted_s: float = 0.0
    worst: Moment | None = None
    detail: str = ""
    _amount: float = 0.0
    _streak: int = 0
    _since_ns: int = 0

    def add(self, moment: Moment, amount: float = 0.0, detail: str = "") -> None:
        """`amount` is 0 for a frame within the tolerance, and else ranks it."""
        self.compared += 1
        if not amount:
            self._streak = max(self._streak - 1, 0)  # One good frame does not end a change.
            return
        stamp_ns = moment.now.stamp_ns
        self._since_ns = self._since_ns if self._streak else stamp_ns
        self.changed, self._streak = self.changed + 1, self._streak + 1
        if self._streak >= _LASTING_FRAMES and stamp_ns - self._since_ns >= _LASTING_NS:
            self.lasted_s = max(self.lasted_s, (stamp_ns - self._since_ns) / 1e9)
        if amount > self._amount:
            self._amount, self.worst, self.detail = amount, moment, detail

    def fails(self, percent: float) -> bool:
        return percent < 100 and (self.lasted_s > 0 or 100 * self.changed > percent * self.compared)
