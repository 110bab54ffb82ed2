"""What boxes that flicker at the score threshold can explain in a scene, and nothing more."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from amr_trt.frames.frame import Frame
from amr_trt.replay.changes import Change
from amr_trt.replay.scene.measures import slack
from amr_trt.scene.records import Flags, Floats

if TYPE_CHECKING:
    from amr_trt.scene.feet import Feet

FindFeet = Callable[[Frame, Floats], "Feet | None"]

_EDGE_RAD = math.radians(2)  # A box hides a ray or two beyond its sides.


class Flicker:
    """Of one frame. A `side` is 0 for the golden run's boxes, and 1 for the new one's."""

    def __init__(self, changes: Sequence[Change], frame: Frame, find_feet: FindFeet) -> None:
        self._changes, self._frame, self._find_feet = changes, frame, find_feet
        self._own = [change for change in changes if change.kind == "flicker"]

    def unexplained(self, marks_m: Floats, side: int, shift_m: float) -> Floats:
        """The marks that lie outside those boxes' footprints."""
        if not len(marks_m) or not (feet := self._feet(self._own, side)):
            return marks_m
        # One that the bottom edge cuts may be marked anywhere on the way to its foot.
        shares = (marks_m @ feet.centres_m.T / feet.distances_m**2).clip(~feet.cut, 1)
        places_m = shares[..., None] * feet.centres_m
        apart_m = np.linalg.norm(marks_m[:, None] - places_m, axis=2) - feet.radii_m
        outside: Floats = marks_m[~(apart_m <= shift_m * slack(feet.ranges_m)).any(1)]
        return outside

    def blocks(self, bearings_rad: Floats) -> Flags:
        """No ray passes a box that the image's bottom edge cuts."""
        blocked = np.zeros(len(bearings_rad), bool)
        for feet in filter(None, (self._feet(self._own, side) for side in (0, 1))):
            cosines = np.cos(bearings_rad[:, None] - feet.bearings_rad)
            blocked |= (feet.cut & (cosines >= np.cos(feet.half_angles_rad + _EDGE_RAD))).any(1)
        return blocked

    def is_nearest(
        self, side: int, people: Collection[str], other_m: float, shift_m: float
    ) -> bool:
        """Whether that side's nearest person flickers, and no other within `other_m` is changed."""
        had = [c for c in self._changes if (found := (c.old, c.new)[side]) and found[0] in people]
        kinds = np.array([change.kind for change in had])
        if "flicker" not in kinds.tolist() or not (feet := self._feet(had, side)):
            return False
        ranges_m = np.where(feet.cut, 0, np.nan_to_num(feet.ranges_m))
        ranges_m[feet.own] = np.inf
        lost = np.isin(kinds, ("missing", "new", "relabelled")) & (ranges_m + shift_m < other_m)
        nearest = ranges_m[kinds == "flicker"].min() <= ranges_m.min() + shift_m
        return bool(nearest and not lost.any())

    def _feet(self, changes: Sequence[Change], side: int) -> "Feet | None":
        boxes = [found[2] for change in changes if (found := (change.old, change.new)[side])]
        return self._find_feet(self._frame, np.array(boxes)) if boxes else None
