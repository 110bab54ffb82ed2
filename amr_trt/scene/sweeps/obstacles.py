"""One lidar's part in the memory: what it asks of a sweep, what it learns, and what it publishes.

Lidars' marks lie beside the cameras', so that each sensor goes on publishing all that it has seen.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.scene.config import SceneConfig
from amr_trt.scene.marks import (
    MOST_MARKS,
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
from amr_trt.scene.sweeps.filter import SweepFindings

_LEAST_REACH_M = 10.0  # As for a camera.
_PART, _ORPHAN = 1, 2  # A mark is `attached` to something tall, or to something that has left.


class SweptMap:
    """For each sweep: `ask`, then the filter, then `learn`. Poses lead from the base frame."""

    def __init__(self, config: SceneConfig, memory: Memory) -> None:
        self._config, self._memory, self._number = config, memory, memory.join()
        self._of_cameras: Ints = np.zeros(0, np.intp)
        self._of_lidars: Ints = self._of_cameras
        self._cameras_solid: NDArray[Any] = np.zeros(0, np.uint64)

    def ask(self, pose: Floats, planar: bool, clears: bool) -> NDArray[Any]:
        """The marks that this sweep may clear. A scan sees one height, so it has only its own."""
        marks, swept = self._memory.marks, self._memory.swept
        wanted = (marks["kind"] == MarkKind.THING) & (clears and not planar)
        self._of_cameras, theirs = self._within_reach(marks, wanted, pose)
        wanted = ((swept["camera"] == self._number) | (not planar)) & clears
        self._of_lidars, ours = self._within_reach(swept, wanted, pose)
        # A camera's mark is solid throughout, and has its heights from another idea of the ground.
        low_m, high_m = theirs["low_m"] - SLICE_M / 2, theirs["high_m"] + SLICE_M / 2
        theirs["solid"][theirs["solid"] == 0] = ~np.uint64(0)
        theirs["solid"] &= slices_between(low_m, high_m)
        theirs["low_m"], theirs["high_m"] = low_m - SLICE_M, high_m + SLICE_M
        self._cameras_solid = theirs["solid"]
        return np.frombuffer(theirs.tobytes() + ours.tobytes(), ASKED)

    def learn(self, found: SweepFindings, pose: Floats, remembers: bool) -> None:
        memory, count = self._memory, len(self._of_cameras)
        self._clear_cameras(found.answers[:count])
        old, new = memory.swept, found.marks
        own = old["camera"] == self._number
        at = np.where(own, twins(old, new), -1)
        gone = self._clear_lidars(found.answers[count:], own, at >= 0)
        driven_m = memory.odometer.driven_m
        gone |= own & ((driven_m - old["driven_m"] > self._config.memory_m) | (not remembers))

        parts = np.flatnonzero((at >= 0) & ~gone)
        for name, merge in (
            ("low_m", np.minimum),
            ("high_m", np.maximum),
            ("solid", np.bitwise_or),
        ):
            merge.at(new[name], at[parts], old[name][parts])
        old["frame"][own] = 0  # A lidar's frame is 1 for its last sweep, and else 0.
        new["camera"], new["frame"], new["driven_m"] = self._number, 1, driven_m
        swept = joined(old.compress(~gone & (at < 0)), new)
        if len(swept) > MOST_MARKS:
            ranges_m = np.hypot(*out_of(pose, swept["place_m"]).T)
            swept = swept.take(np.sort(ranges_m.argsort(kind="stable")[:MOST_MARKS]))
        memory.swept = swept

    def recall(self, pose: Floats) -> tuple[Floats, Ints]:
        """The centres of this lidar's cells in the base frame, and how each is known."""
        swept, config = self._memory.swept, self._config
        ways = np.where(swept["frame"], Recall.SEEN, Recall.REMEMBERED)
        keys = np.sort((swept["cell"] * 2 + ways)[swept["camera"] == self._number])
        keys = np.append(keys[:1], keys[1:][keys[1:] >> 1 != keys[:-1] >> 1])
        places_m = out_of(pose, centres_of(keys >> 1, config.resolution_m))
        x, y = places_m.T
        near = x * x + y * y < max(config.max_range_m + 1, _LEAST_REACH_M) ** 2
        return places_m.compress(near, 0), keys[near] & 1

    def _within_reach(self, marks: Marks, wanted: Flags, pose: Floats) -> tuple[Ints, NDArray[Any]]:
        (cos, _, at_x), (sin, _, at_y), _ = pose.tolist()
        x, y = marks["place_m"][:, 0] - at_x, marks["place_m"][:, 1] - at_y
        chosen = np.flatnonzero(wanted & (x * x + y * y < (self._config.max_range_m + 2) ** 2))
        asked, x, y = np.empty(len(chosen), ASKED), x[chosen], y[chosen]
        asked["x_m"], asked["y_m"] = cos * x + sin * y, cos * y - sin * x
        for name in ("low_m", "high_m", "solid"):
            asked[name] = marks[name][chosen]
        return chosen, asked

    def _clear_lidars(self, answers: NDArray[Any], own: Flags, twinned: Flags) -> Flags:
        """Which of their marks are gone. It takes the empty slices off the others."""
        swept, asked = self._memory.swept, self._of_lidars
        cells, ties, solid = swept["cell"], swept["attached"], swept["solid"]
        # What still stands where a taller thing has left starts afresh, or it would go with that.
        judged, unseen = twinned[asked] | ~answers["stopped"], asked[~twinned[asked]]
        solid[asked] &= ~(answers["passed"] * judged)
        # Under an open sky, the beams that once met a tall thing come back from nowhere.
        silent = answers["silent"] & ~answers["stopped"] & own[asked] & ~twinned[asked]
        solid[asked[answers["left"] & judged | silent]] = 0
        left = (solid == 0) & tall(swept)
        # Noise and curves give a thing's outer cells only a few returns, which no beam may meet
        # again. They go with the thing, as soon as nothing hides them.
        parts = unseen[(ties[unseen] == _PART) & (solid[unseen] != 0)]
        ties[parts[beside(cells[parts], cells[left], 2)]] = _ORPHAN
        solid[asked[(ties[asked] == _ORPHAN) & ~answers["stopped"] & ~twinned[asked]]] = 0
        return np.asarray(solid == 0)

    def _clear_cameras(self, answers: NDArray[Any]) -> None:
        """Only slice by slice, since a camera does not say where its mark has gaps."""
        if not len(seen := np.flatnonzero((answers["passed"] != 0) & ~answers["stopped"])):
            return
        marks, asked = self._memory.marks, self._of_cameras[seen]
        solid = self._cameras_solid[seen] & (~answers["passed"][seen] | TOP_SLICE)
        marks["solid"][asked] = solid
        self._memory.marks = np.delete(marks, asked[solid == 0])
