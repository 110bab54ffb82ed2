"""What /tf and /tf_static said, looked up at a stamp. Replay has no tf2_ros."""

import math
import threading
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from amr_trt.core.errors import FrameError
from amr_trt.scene.records import Floats, Transform

_KEEP_NS = 10 * 10**9
_MAX_GAP_NS = 10**9
# A result is often ready before the odometry of its stamp. Waiting would cost every frame latency.
_MAX_AHEAD_NS = 150 * 10**6
_MAX_SAMPLES = 8192


@dataclass
class _TfLink:
    parent: str
    static: Floats | None = None
    stamps_ns: list[int] = field(default_factory=list)
    samples: list[Transform] = field(default_factory=list)


class TransformBuffer:
    """Any thread may add and look up, and cameras may share one."""

    def __init__(self) -> None:
        self._links: dict[str, _TfLink] = {}
        self._lock = threading.Lock()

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
            link = self._links.get(child)
            newest_ns = link.stamps_ns[-1] if link and link.stamps_ns else None
            jumped = newest_ns is None or stamp_ns < newest_ns - _MAX_GAP_NS
            if link is None or jumped or link.parent != parent:
                link = self._links[child] = _TfLink(parent)
            at = bisect_left(link.stamps_ns, stamp_ns)
            if link.stamps_ns[at : at + 1] != [stamp_ns]:
                link.stamps_ns.insert(at, stamp_ns)
                link.samples.insert(at, transform)
            old = bisect_left(link.stamps_ns, stamp_ns - _KEEP_NS)
            old = max(old, len(link.samples) - _MAX_SAMPLES)
            del link.stamps_ns[:old], link.samples[:old]

    def lookup(self, target: str, source: str, stamp_ns: int) -> Floats:
        """The 4 x 4 matrix that takes points in `source` to `target`."""
        with self._lock:
            down, up = self._ancestors(target.lstrip("/")), self._ancestors(source.lstrip("/"))
            root = next((frame for frame in up if frame in down), None)
            if root is None:
                known = {*self._links, *(link.parent for link in self._links.values())}
                frames = ", ".join(sorted(known)[:12]) + (", …" if len(known) > 12 else "")
                raise FrameError(
                    f"TF does not join `{source}` to `{target}`; it has {frames or 'no frames'}."
                )
            pose = self._pose(up[: up.index(root)], stamp_ns)
            if down[0] == root:
                return pose
            return np.linalg.inv(self._pose(down[: down.index(root)], stamp_ns)) @ pose

    def newest_ns(self, target: str, source: str) -> int | None:
        """The last stamp that all moving links between the two have reached."""
        with self._lock:
            down, up = self._ancestors(target.lstrip("/")), self._ancestors(source.lstrip("/"))
            links = (self._links.get(frame) for frame in {*down} ^ {*up})
            return min(
                (link.stamps_ns[-1] for link in links if link and link.samples), default=None
            )

    def lags(self, target: str, source: str, stamp_ns: int) -> bool:
        """Whether the links are coming in, but are too far behind that stamp to reach it."""
        newest_ns = self.newest_ns(target, source)
        return newest_ns is not None and _MAX_AHEAD_NS < stamp_ns - newest_ns <= _MAX_GAP_NS

    def moves_in(self, frame: str) -> str:
        """The nearest frame above this one in which it moves, or an empty text."""
        with self._lock:
            links = map(self._links.get, self._ancestors(frame.lstrip("/")))
            return next((link.parent for link in links if link and link.samples), "")

    def _ancestors(self, frame: str) -> list[str]:
        chain = [frame]
        while (link := self._links.get(chain[-1])) and link.parent not in chain:
            chain.append(link.parent)
        return chain

    def _pose(self, chain: list[str], stamp_ns: int) -> Floats:
        steps = [_at(self._links[child], child, stamp_ns) for child in reversed(chain)]
        return reduce(np.matmul, steps) if steps else np.eye(4)


def _at(link: _TfLink, child: str, stamp_ns: int) -> Floats:
    if link.static is not None:
        return link.static
    stamps = link.stamps_ns
    after = min(bisect_left(stamps, stamp_ns), len(stamps) - 1)
    if stamps[after] == stamp_ns:
        return _between(link.samples[after], link.samples[after], 0)
    # Two samples close together would give a wild speed to extrapolate with.
    ahead_ns = max(stamp_ns - stamps[after], 0)
    before = max(min(after - 1, bisect_left(stamps, stamps[after] - ahead_ns)), 0)
    span_ns = stamps[after] - stamps[before]
    if not 0 < span_ns <= _MAX_GAP_NS or ahead_ns > _MAX_AHEAD_NS:
        off_s = (stamps[after] - stamp_ns) / 1e9
        raise FrameError(
            f"TF from `{link.parent}` to `{child}` has nothing at the image's stamp, but "
            f"{abs(off_s):.2f} s {'later' if off_s > 0 else 'earlier'}. Check its publisher, "
            "and that both use one clock."
        )
    share = (stamp_ns - stamps[before]) / span_ns
    return _between(link.samples[before], link.samples[after], share)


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
