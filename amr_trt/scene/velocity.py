"""Each track's velocity in the frame that stands still."""

import numpy as np

from amr_trt.scene.records import Flags, Floats, Ints

_MEMORY_S = 0.35
# The deviation of the samples' times: about 0.35 s of them by depth, and 0.5 s by a coarser foot.
_DEPTH_SPREAD_S, _FOOT_SPREAD_S = 0.1, 0.14
_FORGET_S = 1.0
_JUMP_M, _FASTEST_MPS = 0.5, 8.0
# A track's row: time since its last sample, that sample's source and bounds, and the decayed
# sums of 1, t, t², x and t·x that a line is fitted from. Times count back from now.
_AGE, _SOURCE, _LAST, _N, _T, _TT, _X, _TX = 0, 1, np.s_[2:8], 8, 9, 10, np.s_[11:17], np.s_[17:]
_NEW = np.zeros(23)


class Velocities:
    """A line is fitted to each of a box's six sides.

    As the robot passes an object, new sides of it come into view and the box's centre shifts. An
    object has moved only as far as two opposite sides have both moved.
    """

    def __init__(self) -> None:
        self._tracks: dict[int, tuple[int, Floats]] = {}

    def update(
        self, ids: Ints, bounds_m: Floats, sources: Flags | Ints, usable: Flags, stamp_ns: int
    ) -> Floats:
        """`bounds_m` is N x 2 x 3. A box that is not `usable` keeps its velocity for a while.

        `sources` is 0 for a box that its foot placed. A track starts anew when that changes.
        """
        self._tracks = {
            id: track
            for id, track in self._tracks.items()
            if 0 <= stamp_ns - track[0] <= _FORGET_S * 1e9
        }
        if not len(ids):
            return np.empty((0, 3))
        known = [self._tracks.get(id, (stamp_ns, _NEW)) for id in ids.tolist()]
        dt = np.array([(stamp_ns - then_ns) / 1e9 for then_ns, _ in known])
        rows, sides = np.array([row for _, row in known]), bounds_m.reshape(-1, 6)
        usable = usable & np.isfinite(sides).all(1)

        rows[:, _AGE] += dt
        rows[:, _TT] += dt * (dt * rows[:, _N] - 2 * rows[:, _T])
        rows[:, _T] -= dt * rows[:, _N]
        rows[:, _TX] -= dt[:, None] * rows[:, _X]
        rows[:, _N:] *= np.exp(-dt / _MEMORY_S)[:, None]
        step_m = np.abs(_shared(sides - rows[:, _LAST])).max(1)
        broken = (step_m > _JUMP_M + _FASTEST_MPS * rows[:, _AGE]) | (rows[:, _SOURCE] != sources)
        rows[(usable & broken) | (rows[:, _AGE] > _FORGET_S)] = 0
        at = np.s_[:] if usable.all() else usable
        rows[at, _AGE], rows[at, _SOURCE], rows[at, _LAST] = 0, sources[at], sides[at]
        rows[at, _N] += 1
        rows[at, _X] += sides[at]
        self._tracks |= {id: (stamp_ns, rows[n]) for n, id in enumerate(ids.tolist()) if id >= 0}

        n, t = rows[:, _N, None], rows[:, _T, None]
        spread = n * rows[:, _TT, None] - t * t
        enough_s = np.where(rows[:, _SOURCE, None], _DEPTH_SPREAD_S, _FOOT_SPREAD_S)
        spread[spread <= (n * enough_s) ** 2] = np.nan
        return _shared((n * rows[:, _TX] - t * rows[:, _X]) / spread)


def _shared(sides: Floats) -> Floats:
    """Of each two opposite sides' values, the nearer to zero; and zero if they disagree."""
    low, high = sides[:, :3], sides[:, 3:]
    shared: Floats = np.minimum(np.maximum(np.minimum(low, high), 0), np.maximum(low, high))
    return shared
