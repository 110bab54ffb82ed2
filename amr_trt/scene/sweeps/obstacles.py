"""One lidar's part in the memory: what it learns from a sweep, and what it publishes.

Lidars' marks lie beside the cameras', so that each sensor goes on publishing all that it has seen.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.scene.marks import (
    MOST_MARKS,
    PASSING_S,
    MarkKind,
    Marks,
    beside,
    centres_of,
    joined,
    tall,
    twins,
)
from amr_trt.scene.memory import Memory
from amr_trt.scene.odometer import out_of
from amr_trt.scene.records import Flags, Floats, Ints, Recall
from amr_trt.scene.sweeps.beams import ASKED, SLICE_M, TOP_SLICE, slices_between
from amr_trt.scene.sweeps.filter import FilterSetup, Standpoint, filter_sweep
from amr_trt.sensors.lidar.sweeps import LaserSweep, Sweep

_LEAST_REACH_M = 10.0  # As for a camera.
_MERGES: dict[str, np.ufunc] = {
    "low_m": np.minimum,
    "high_m": np.maximum,
    "solid": np.bitwise_or,
    "first_m": np.minimum,
}
_ALL = ~np.uint64(0)
PART, ORPHAN = 1, 2  # A mark is `attached` to something tall, or to something that has left.


class SweptMap:
    """Poses lead from the base frame. `sweep.cu` does the same for a cloud."""

    def __init__(self, setup: FilterSetup, memory: Memory) -> None:
        self._setup, self.memory, self.number = setup, memory, memory.join()
        self.asked_m = setup.scene.max_range_m + 2
        self.shown_m = max(setup.scene.max_range_m + 1, _LEAST_REACH_M)

    def take(self, sweep: Sweep, at: Standpoint) -> Floats:
        """Learns from the sweep, and gives its filtered rows."""
        if (pose := at.pose) is None:
            return filter_sweep(self._setup, sweep, at, np.zeros(0, ASKED)).rows_m
        # A scan sees one height, so it clears only its own marks.
        planar, clears = isinstance(sweep, LaserSweep), at.remembers
        marks, swept = self.memory.marks, self.memory.swept
        wanted = (marks["kind"] == MarkKind.THING) & (clears and not planar)
        of_cameras, theirs = self._within_reach(marks, wanted, pose)
        own = swept["camera"] == self.number
        of_lidars, ours = self._within_reach(swept, (own | (not planar)) & clears, pose)
        # A camera's mark is solid throughout, and has its heights from another idea of the ground.
        low_m, high_m = theirs["low_m"] - SLICE_M / 2, theirs["high_m"] + SLICE_M / 2
        theirs["solid"][theirs["solid"] == 0] = _ALL
        theirs["solid"] &= slices_between(low_m, high_m)
        theirs["low_m"], theirs["high_m"] = low_m - SLICE_M, high_m + SLICE_M
        _, new, answers = found = filter_sweep(self._setup, sweep, at, np.append(theirs, ours))
        self._clear_cameras(of_cameras, theirs["solid"], answers[: len(theirs)])

        twin, driven_m = np.where(own, twins(swept, new), -1), self.memory.odometer.driven_m
        gone = self._clear_lidars(of_lidars, ours["still"], answers[len(theirs) :], own, twin >= 0)
        gone |= own & ((driven_m - swept["driven_m"] > self._setup.scene.memory_m) | (not clears))
        parts = np.flatnonzero((twin >= 0) & ~gone)
        swept["frame"][own] = 0  # A lidar's frame is 1 for its last sweep, and else 0.
        new["camera"], new["frame"], new["driven_m"] = self.number, 1, driven_m
        new["first_m"], new["seen_s"] = driven_m, at.stamp_s
        for name, merge in _MERGES.items():
            merge.at(new[name], twin[parts], swept[name][parts])
        since_s = np.abs(at.stamp_s - swept["seen_s"][parts]).astype(np.float32)
        np.maximum.at(new["stood_s"], twin[parts], swept["stood_s"][parts] + since_s)
        self.keep(joined(swept.compress(~gone & (twin < 0)), new), pose)
        return found.rows_m

    def keep(self, swept: Marks, pose: Floats) -> None:
        if len(swept) > MOST_MARKS:
            ranges_m = np.hypot(*out_of(pose, swept["place_m"]).T)
            swept = swept.take(np.sort(ranges_m.argsort(kind="stable")[:MOST_MARKS]))
        self.memory.swept = swept

    def recall(self, pose: Floats) -> tuple[Floats, Ints]:
        """The centres of this lidar's cells in the base frame, and how each is known."""
        swept, config = self.memory.swept, self._setup.scene
        ways = np.where(swept["frame"], Recall.SEEN, Recall.REMEMBERED)
        keys = np.sort((swept["cell"] * 2 + ways)[swept["camera"] == self.number])
        keys = np.append(keys[:1], keys[1:][keys[1:] >> 1 != keys[:-1] >> 1])
        places_m = out_of(pose, centres_of(keys >> 1, config.resolution_m))
        near = np.hypot(*places_m.T) < self.shown_m
        return places_m.compress(near, 0), keys[near] & 1

    def _within_reach(self, marks: Marks, wanted: Flags, pose: Floats) -> tuple[Ints, NDArray[Any]]:
        places_m = out_of(pose, marks["place_m"])
        chosen = np.flatnonzero(wanted & (np.hypot(*places_m.T) < self.asked_m))
        asked = np.empty(len(chosen), ASKED)
        asked["x_m"], asked["y_m"] = places_m[chosen].T
        asked["still"] = marks["first_m"][chosen] == self.memory.odometer.driven_m
        for name in ("low_m", "high_m", "solid"):
            asked[name] = marks[name][chosen]
        return chosen, asked

    def _clear_lidars(
        self, asked: Ints, still: Flags, answers: NDArray[Any], own: Flags, twinned: Flags
    ) -> Flags:
        """Which of their marks are gone. It takes the empty slices off the others."""
        swept = self.memory.swept
        cells, ties, solid = swept["cell"], swept["attached"], swept["solid"]
        # What stood may be two things, as a load on a pallet, so the heights out of view stay.
        whole = (own[asked] & still) | (swept["stood_s"][asked] < PASSING_S)
        goes = np.where(whole, _ALL, answers["in_view"])
        vacant = ~answers["stopped"] & ~twinned[asked]
        # What still stands where a taller thing has left starts afresh, or it would go with that.
        judged, unseen = twinned[asked] | ~answers["stopped"], asked[~twinned[asked]]
        solid[asked] &= ~(answers["passed"] * judged)
        # Under an open sky, the beams that once met a tall thing come back from nowhere.
        silent = answers["silent"] & vacant & own[asked]
        solid[asked] &= ~(goes * (answers["left"] & judged | silent))
        left = (solid == 0) & tall(swept)
        # Noise and curves give a thing's outer cells only a few returns, which no beam may meet
        # again. They go with the thing, as soon as nothing hides them.
        parts = unseen[(ties[unseen] == PART) & (solid[unseen] != 0)]
        ties[parts[beside(cells[parts], cells[left], 2)]] = ORPHAN
        solid[asked] &= ~(goes * ((ties[asked] == ORPHAN) & vacant))
        return np.asarray(solid == 0)

    def _clear_cameras(self, asked: Ints, solid: NDArray[Any], answers: NDArray[Any]) -> None:
        """Only slice by slice, since a camera does not say where its mark has gaps."""
        if not len(seen := np.flatnonzero((answers["passed"] != 0) & ~answers["stopped"])):
            return
        marks, asked = self.memory.marks, asked[seen]
        solid = solid[seen] & (~answers["passed"][seen] | TOP_SLICE)
        marks["solid"][asked] = solid
        self.memory.marks = np.delete(marks, asked[solid == 0])
