"""What /tf and /tf_static said, looked up at a stamp. Replay has no tf2_ros."""

import math
import threading
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from amr_trt.core.errors import FrameError
from amr_trt.scene.records import Floats, Transform

_KEEP_NS = 10 * 10**9
_MAX_GAP_NS = 10**9
# A result is often ready before the odometry of its stamp. Waiting would cost every frame latency.
_MAX_AHEAD_NS = 150 * 10**6
_MAX_BEHIND_NS = 50 * 10**6
_MAX_SAMPLES = 8192
HELD_NS = 2500 * 10**6  # A fixed mount that is sent once a second may miss a turn.
STEP_NS = 1500 * 10**6  # For this long after a step of the clock, both of its sides are in use.
_SLOW_NS = 300 * 10**6  # No joint that moves is sent as seldom.
_LEVER_M = 1.0  # A turn counts by how far it moves a point at this range.
_ALIKE_M, _CLASH_M = 0.015, 0.05
_HARDEST_MPS2 = 10.0
_CLASHES, _DISPUTE_NS = 3, 3500 * 10**6  # A reset makes one clash, and so does a step of the clock.


class FrameTime(NamedTuple):
    """A camera's stamp. After a step back of the clock, the number alone may name two times.

    Just after the camera's stamps have stepped, `step_ns` is by how much.
    """

    stamp_ns: int
    step_ns: int = 0
    period_ns: int = 0  # Between the camera's frames; 0 if unknown.


@dataclass
class _Track:
    """A link's samples between two steps of the clock, in the order of their stamps."""

    stamps_ns: list[int] = field(default_factory=list)
    samples: list[Transform] = field(default_factory=list)

    def insert(self, transform: Transform, stamp_ns: int) -> None:
        stamps_ns = self.stamps_ns
        at = bisect_left(stamps_ns, stamp_ns)
        if stamps_ns[at : at + 1] != [stamp_ns]:
            stamps_ns.insert(at, stamp_ns)
            self.samples.insert(at, transform)
        old = max(bisect_left(stamps_ns, stamp_ns - _KEEP_NS), len(stamps_ns) - _MAX_SAMPLES)
        del stamps_ns[:old], self.samples[:old]

    def at(self, stamp_ns: int) -> Floats | None:
        stamps, samples = self.stamps_ns, self.samples
        after = min(bisect_left(stamps, stamp_ns), len(stamps) - 1)
        if stamps[after] == stamp_ns:
            return _between(samples[after], samples[after], 0)
        if after and stamps[after] - stamps[after - 1] > _MAX_GAP_NS and stamp_ns < stamps[after]:
            after -= stamps[after] - stamp_ns > _MAX_BEHIND_NS  # From the gap's nearer side.
            before = after - 1 if stamps[after] < stamp_ns else after + 1
        elif stamp_ns < stamps[0]:
            before = 1 if stamps[0] - stamp_ns <= _MAX_BEHIND_NS else -1
        else:  # Two samples close together would give a wild speed to extrapolate with.
            ahead_ns = max(stamp_ns - stamps[after], 0)
            before = min(after - 1, bisect_left(stamps, stamps[after] - ahead_ns))
        if not 0 <= before < len(stamps) or stamp_ns - stamps[after] > _MAX_AHEAD_NS:
            return None
        if abs(span_ns := stamps[after] - stamps[before]) > _MAX_GAP_NS:
            return None
        return _between(samples[before], samples[after], (stamp_ns - stamps[before]) / span_ns)

    def held_at(self, stamp_ns: int) -> Floats | None:
        """The pose of a link that is sent seldom, and does not change around that stamp."""
        stamps = self.stamps_ns
        after = min(max(bisect_left(stamps, stamp_ns), 1), len(stamps) - 1)
        before, first = max(after - 1, 0), max(after - 3, 0)
        longest_ns = max(np.diff(stamps[first : after + 1]).tolist(), default=_MAX_GAP_NS)
        outside_ns = max(stamps[before] - stamp_ns, stamp_ns - stamps[after])
        one, other = self.samples[before], self.samples[after]
        if longest_ns < _SLOW_NS or outside_ns > HELD_NS * max(longest_ns / _MAX_GAP_NS, 1):
            return None
        return _between(one, one, 0) if _apart_m(one, other) < 1e-4 else None

    def zigzags(self) -> bool:
        """Whether the last sample but one lies off to a side, as no vehicle could have gone."""
        if len(self.samples) < 3:
            return False
        a, b, c = self.samples[-3:]
        if (there_m := _apart_m(a, b)) < _CLASH_M:
            return False
        start_ns, _, end_ns = self.stamps_ns[-3:]
        detour_m = there_m + _apart_m(b, c) - _apart_m(a, c)
        return detour_m / 2 > _CLASH_M + _HARDEST_MPS2 / 8 * ((end_ns - start_ns) / 1e9) ** 2


class _TfLink:
    """A child's poses in its parent."""

    def __init__(self, parent: str, static: Floats | None = None) -> None:
        self.parent, self.static = parent, static
        self.track = _Track()
        self._earlier: _Track | None = None  # From before the clock stepped.
        self._last_ns = 0  # Of the sample that came last.
        self._back_from_ns: int | None = None  # How far the stamps had got, when they went back.
        self._age_ns = 0  # It counts the link's time, whatever the clock does.
        self._clashes_ns: deque[int] = deque(maxlen=_CLASHES)

    @property
    def disputed(self) -> bool:
        clashes = self._clashes_ns
        return len(clashes) == _CLASHES and self._age_ns - clashes[0] < _DISPUTE_NS

    def add(self, parent: str, transform: Transform, stamp_ns: int) -> None:
        self._age_ns += min(max(stamp_ns - self._last_ns, 0), _SLOW_NS)
        self._last_ns, track, clash = stamp_ns, self.track, False
        if parent != self.parent:
            self.parent, self.track, self._earlier, clash = parent, _Track(), None, True
        elif track.samples and stamp_ns <= (newest_ns := track.stamps_ns[-1]):
            # A sample that came late fits in among the others. Any other starts a new track.
            known = track.at(stamp_ns)
            off_m = math.inf if known is None else _off_m(known, _between(transform, transform, 0))
            far = newest_ns - stamp_ns > _MAX_GAP_NS
            apart_m = _apart_m(transform, track.samples[-1]) if known is None else off_m
            clash = apart_m > _CLASH_M
            if stamp_ns < newest_ns:
                self._back_from_ns = newest_ns
                if off_m > _ALIKE_M or far:
                    self._earlier, self.track = track, _Track()
        elif track.samples and stamp_ns - track.stamps_ns[-1] > _KEEP_NS - STEP_NS:
            self._earlier, self.track = track, _Track()
        self.track.insert(transform, stamp_ns)
        if clash or (self.track.stamps_ns[-1] == stamp_ns and self.track.zigzags()):
            self._clashes_ns.append(self._age_ns)
        if stamp_ns - self.track.stamps_ns[0] > STEP_NS:
            self._earlier = None

    def behind_ns(self, stamp_ns: int) -> int:
        if self.static is not None or (self._earlier and self._earlier.at(stamp_ns) is not None):
            return 0
        return stamp_ns - self.track.stamps_ns[-1]

    def at(self, child: str, time: FrameTime, mount: bool) -> Floats:
        if self.static is not None:
            return self.static
        pose = self._moving_at(time)
        if pose is None and mount:
            tracks = filter(None, (self.track, self._earlier))
            stamps = time.stamp_ns, time.stamp_ns - time.step_ns
            held = (track.held_at(stamp_ns) for track in tracks for stamp_ns in stamps)
            pose = next((each for each in held if each is not None), None)
        if pose is not None:
            return pose
        stamps_ns = self.track.stamps_ns
        nearest = min(bisect_left(stamps_ns, time.stamp_ns), len(stamps_ns) - 1)
        off_s = (stamps_ns[nearest] - time.stamp_ns) / 1e9
        found = f"has nothing at the sensor's stamp, but {abs(off_s):.2f} s "
        found += "later" if off_s > 0 else "earlier"
        if self.track.at(time.stamp_ns) is not None:
            found = "cannot be matched to the sensor's stamp, as the clock has just stepped back"
        raise FrameError(
            f"TF from `{self.parent}` to `{child}` {found}. Check its publisher, "
            "and that both use one clock."
        )

    def _moving_at(self, time: FrameTime) -> Floats | None:
        stamp_ns, step_ns, period_ns = time
        pose, earlier = self.track.at(stamp_ns), self._earlier
        if step_ns < 0:  # What this link said before it went back too is of another time.
            from_ns = self._back_from_ns
            followed = from_ns is not None and abs(stamp_ns - step_ns - from_ns) < 2 * STEP_NS
            return pose if followed or stamp_ns > self.track.stamps_ns[-1] else None
        if earlier is None or (before := earlier.at(stamp_ns)) is None:
            return pose
        if pose is None or _off_m(pose, before) < _ALIKE_M:
            return before
        if stamp_ns > earlier.stamps_ns[-1] + _MAX_BEHIND_NS:
            return pose
        # A step that is longer than the camera's period would have shown in its stamps.
        return before if 0 < period_ns < earlier.stamps_ns[-1] - self.track.stamps_ns[0] else None


class TransformBuffer:
    """Any thread may add and look up, and cameras may share one."""

    def __init__(self) -> None:
        self._links: dict[str, _TfLink] = {}
        self._lock = threading.RLock()

    def add(self, transform: Transform, stamp_ns: int | None = None) -> None:
        """With no stamp it is static. One that is not a pose is dropped, as tf2 drops it."""
        parent, child = transform.parent.lstrip("/"), transform.child.lstrip("/")
        is_pose = abs(math.hypot(*transform.rotation) - 1) < 0.01
        if not (is_pose and math.isfinite(sum(transform.translation_m))) or parent == child:
            return
        with self._lock:
            if stamp_ns is None:
                self._links[child] = _TfLink(parent, _between(transform, transform, 0))
                return
            if (link := self._links.get(child)) is None or link.static is not None:
                link = self._links[child] = _TfLink(parent)
            link.add(parent, transform, stamp_ns)

    def lookup(
        self, target: str, source: str, when: int | FrameTime, mount: bool = False
    ) -> Floats:
        """The 4 x 4 matrix that takes points in `source` to `target`.

        The links of a `mount` may be fixed ones that are only repeated now and then.
        """
        time = when if isinstance(when, FrameTime) else FrameTime(when)
        with self._lock:
            down, up = self.ancestors(target), self.ancestors(source)
            root = next((frame for frame in up if frame in down), None)
            if root is None:
                known = self.frames()
                frames = ", ".join(sorted(known)[:12]) + (", …" if len(known) > 12 else "")
                raise FrameError(
                    f"TF does not join `{source}` to `{target}`; it has {frames or 'no frames'}."
                )
            pose = self._pose(up[: up.index(root)], time, mount)
            if down[0] == root:
                return pose
            return np.linalg.inv(self._pose(down[: down.index(root)], time, mount)) @ pose

    def frames(self) -> set[str]:
        with self._lock:
            return {*self._links, *(link.parent for link in self._links.values())}

    def ancestors(self, frame: str) -> list[str]:
        """The frame, its parent, and so on to the root."""
        chain = [frame.lstrip("/")]
        with self._lock:
            while (link := self._links.get(chain[-1])) and link.parent not in chain:
                chain.append(link.parent)
        return chain

    def disputed(self, target: str, source: str) -> str:
        """A frame between the two whose publishers disagree, or an empty text."""
        with self._lock:
            return next((name for name, link in self._way(target, source) if link.disputed), "")

    def newest_ns(self, target: str, source: str) -> int | None:
        """The last stamp that all moving links between the two have reached."""
        with self._lock:
            tracks = (link.track for _, link in self._way(target, source))
            return min((track.stamps_ns[-1] for track in tracks if track.samples), default=None)

    def lags(self, target: str, source: str, stamp_ns: int) -> bool:
        """Whether the links are coming in, but are too far behind that stamp to reach it."""
        with self._lock:
            behind_ns = (link.behind_ns(stamp_ns) for _, link in self._way(target, source))
            return _MAX_AHEAD_NS < max(behind_ns, default=0) <= _MAX_GAP_NS

    def moves_in(self, frame: str) -> str:
        """The nearest frame above this one in which it moves, or an empty text."""
        with self._lock:
            links = map(self._links.get, self.ancestors(frame))
            return next((link.parent for link in links if link and link.static is None), "")

    def _way(self, target: str, source: str) -> list[tuple[str, _TfLink]]:
        names = sorted({*self.ancestors(target)} ^ {*self.ancestors(source)})
        return [(name, self._links[name]) for name in names if name in self._links]

    def _pose(self, chain: list[str], time: FrameTime, mount: bool) -> Floats:
        steps = [self._links[child].at(child, time, mount) for child in reversed(chain)]
        return reduce(np.matmul, steps) if steps else np.eye(4)


def _apart_m(a: Transform, b: Transform) -> float:
    p, q = a.rotation, b.rotation  # The chord between two quaternions is half of their angle.
    chord = min(math.dist(p, q), math.dist(p, [-each for each in q]))
    return math.hypot(math.dist(a.translation_m, b.translation_m), 2 * _LEVER_M * chord)


def _off_m(a: Floats, b: Floats) -> float:
    """As `_apart_m`, for matrices."""
    return float(np.linalg.norm((a - b) * (*[_LEVER_M / math.sqrt(2)] * 3, 1)))


def _between(a: Transform, b: Transform, share: float) -> Floats:
    """Slerp, in plain Python: SciPy's takes several times as long for one pose."""
    dot = sum(p * q for p, q in zip(a.rotation, b.rotation, strict=True))
    angle = max(math.acos(min(abs(dot), 1)), 1e-6)
    of_a, of_b = math.sin((1 - share) * angle), math.sin(share * angle) * math.copysign(1, dot)
    x, y, z, w = (of_a * p + of_b * q for p, q in zip(a.rotation, b.rotation, strict=True))
    s = 2 / (x * x + y * y + z * z + w * w)
    t = [p + share * (q - p) for p, q in zip(a.translation_m, b.translation_m, strict=True)]
    return np.array(
        [
            [1 - s * (y * y + z * z), s * (x * y - z * w), s * (x * z + y * w), t[0]],
            [s * (x * y + z * w), 1 - s * (x * x + z * z), s * (y * z - x * w), t[1]],
            [s * (x * z - y * w), s * (y * z + x * w), 1 - s * (x * x + y * y), t[2]],
            [0, 0, 0, 1],
        ]
    )


def moved(pose: Floats, points: Floats) -> Floats:
    result: Floats = points @ pose[:3, :3].T + pose[:3, 3]
    return result
