"""How far one frame's 3D boxes and velocities are from the golden run's."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from amr_trt.replay.boxes import Named
from amr_trt.replay.scene.measures import slack
from amr_trt.replay.scene.stored import Place
from amr_trt.replay.tolerances import Tolerances

_WITHIN, _LOST = (0.0, ""), 1e3  # What is lost ranks above any change.


class Pair(NamedTuple):
    found: Named
    old: Place
    new: Place


def place_changes(
    pairs: Sequence[Pair], outputs: set[str], limits: Tolerances
) -> dict[str, tuple[float, str]]:
    """For each check that `outputs` allow: its worst change, or 0, and what happened."""
    checks = (
        ("3D boxes", "3D positions moved", _position, limits.max_shift_m),
        ("3D boxes", "3D sizes changed", _size, 2 * limits.max_shift_m),  # Two sides may move.
        ("velocities", "Velocities changed", _velocity, limits.max_velocity_change_mps),
    )

    def worst(
        measure: Callable[[Place, Place], tuple[float, str]], limit: float
    ) -> tuple[float, str]:
        changes = [_WITHIN]
        for (label, _, _), old, new in pairs:
            room, (amount, what) = float(slack(old.range_m or 0)), measure(old, new)
            if amount > limit * room:
                where = f"{label} at {old.range_m or 0:.1f} m"
                changes.append((min(amount / room, _LOST), where + what))
        return max(changes)

    return {
        title: worst(measure, limit)
        for output, title, measure, limit in checks
        if output in outputs and pairs
    }


def _position(old: Place, new: Place) -> tuple[float, str]:
    if not old.centre_m:
        return _WITHIN
    if not new.centre_m:
        return math.inf, " has no range now"
    moved_m = math.dist(old.centre_m, new.centre_m)
    return moved_m, f" moved by {moved_m:.2f} m"


def _size(old: Place, new: Place) -> tuple[float, str]:
    if not (old.size_m and new.size_m):  # It is lost only with its position.
        return _WITHIN
    sides = zip(old.size_m, new.size_m, strict=True)
    old_m, new_m = max(sides, key=lambda side: abs(side[0] - side[1]))
    return abs(old_m - new_m), f" has a side of {new_m:.2f} m, which was {old_m:.2f}"


def _velocity(old: Place, new: Place) -> tuple[float, str]:
    if not (old.velocity_mps and new.velocity_mps):  # Each new track lacks one for a while.
        return _WITHIN
    change_mps = math.dist(old.velocity_mps, new.velocity_mps)
    return change_mps, f", by {change_mps:.2f} m/s"
