"""The floor in depth: where it runs, where it ends in a drop, and whether it fits the pose.

Arrays are elevations x bearings, with the steepest ray first, so that a column is a walk away from
the robot. Samples that are not trusted are NaN.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from amr_trt.scene.records import Flags, Floats, Ints

SLOPE = 0.13  # A ramp of 5°, seen from a robot that pitches by 2°.
_STRETCH_M = 0.12
PIT_M = 0.2
ROUGH_M = 0.06  # Sills, joints and noise.
MOST_RISE_M, FIRST_RISE_M = 0.04, 0.08  # Over floor that was not seen. More could be a box.
_LEAST_DROP_M = 0.075  # So that a step of 0.1 m shows through noise.
_LEAST_GAP_M = 0.08  # A narrower gap is a lift's sill, or a drain.
_STEEP = 0.22  # A flatter ray can pass over a whole ramp, which then looks like a step.
_LOWER_M = 0.085  # A level floor that is this far off is another floor, or of another scale.
NOISE = 0.02  # The most that noise moves a height, for each metre of range and below the camera.


@dataclass(slots=True)
class Ground:
    """`heights_m` is the floor's z under each sample, as far as it was followed."""

    heights_m: Floats
    floor: Flags
    below: Flags


@dataclass(slots=True)
class Drops:
    """One entry for each place where a bearing leaves the floor.

    `unseen` says that the edge is nearer than the nearest floor in view.
    """

    rows: Ints
    columns: Ints
    ranges_m: Floats
    unseen: Flags


def noise_m(ranges_m: Floats, below_camera_m: Floats | float) -> Floats:
    most_m: Floats = NOISE * ranges_m * below_camera_m
    return most_m


def stretches(slopes: Floats, camera_m: float) -> list[slice]:
    """Runs of rows that each cover so little floor that its height is followed once for all."""
    crossings_m = -camera_m / np.minimum(slopes, -1e-3)
    runs, start, end = [], 0, int(np.searchsorted(slopes, SLOPE))
    while start < end:
        within = int(np.searchsorted(crossings_m, crossings_m[start] + _STRETCH_M)) - start
        count = min(max(within, 2), 8) if slopes[start] < -SLOPE else 2
        runs.append(slice(start, start := min(start + count, end)))
    return runs


def follow_ground(
    ranges_m: Floats, z_m: Floats, slopes: Floats, runs: Sequence[slice], camera_m: float
) -> Ground:
    """`slopes` has each row's rise for a metre of range. The floor may tilt, but never steps."""
    heights_m = np.empty_like(z_m)
    floor, below = np.zeros(z_m.shape, bool), np.zeros(z_m.shape, bool)
    ground_m, reached_m = np.zeros((2, z_m.shape[1]), np.float32)
    most_m = np.full_like(ground_m, FIRST_RISE_M)
    per_m = (1 / np.minimum(slopes, -1e-3)).astype(np.float32)[:, None]
    done = 0
    for rows in runs:
        range_m, off_m = ranges_m[rows], z_m[rows] - ground_m
        ahead_m = np.maximum(range_m - reached_m, 0) * SLOPE
        # Floor that has been rising may go on so behind an obstacle.
        climb = np.maximum(ground_m, 0) / (reached_m + 1) * (2.5 / SLOPE)
        rise_m = np.minimum(ahead_m, most_m + climb * ahead_m)
        # The shadow behind an edge is no stretch of floor over which it could have sloped down.
        crossing_m = (ground_m - camera_m) * per_m[rows]
        fall_m = (crossing_m - reached_m) * SLOPE
        below[rows] = low = off_m < -ROUGH_M - np.minimum(np.maximum(fall_m, 0), ahead_m)
        floor[rows] = on = (off_m < ROUGH_M + rise_m) & ~low
        heights_m[rows], done = ground_m, rows.stop
        if low.any():  # Nor is the mouth of a pit.
            pit = low[-1] & (off_m[-1] < -PIT_M)
            np.maximum(reached_m, np.minimum(crossing_m, range_m)[-1], out=reached_m, where=pit)
        count = on.sum(0, np.float32)
        if not count.any():
            continue
        follow_m = np.minimum(np.maximum(off_m, -1.5 * ahead_m), 1.5 * rise_m)
        shares = 1 / np.maximum(count, 1)
        heights_m[rows] += (follow_m := np.where(on, follow_m, 0))
        ground_m = ground_m + follow_m.sum(0) * shares
        reached_m = np.maximum(reached_m, np.where(on, range_m, 0).sum(0) * shares)
        most_m[count > 0] = MOST_RISE_M
    heights_m[done:] = ground_m
    return Ground(heights_m, floor, below)


def find_drops(
    ground: Ground,
    ranges_m: Floats,
    z_m: Floats,
    solid: Flags,
    crossings_m: Floats,
    first_rows: Ints,
    last_rows: Ints,
    camera_m: float,
    step_rad: float,
) -> Drops:
    """`crossings_m` is where each row's rays meet a flat floor, and each bearing is in view
    from one of `first_rows` to one of `last_rows`. Some sample must be below the floor."""
    columns, rows = np.nonzero(ground.below.T)
    count = len(z_m)
    numbers = np.arange(count, dtype=np.int16)[:, None]
    # The last floor or obstacle before each sample, and the first floor after it.
    befores = np.maximum.accumulate(np.where(ground.floor | solid, numbers, -1))[rows, columns]
    afters = np.minimum.accumulate(np.where(ground.floor, numbers, count)[::-1])[::-1]
    starts = np.flatnonzero(np.diff(columns * (count + 1) + befores, prepend=-2))
    ends = np.append(starts[1:], len(rows)) - 1
    column, before = columns[starts], befores[starts]
    first, middle, last = rows[starts], rows[(starts + ends) // 2], rows[ends]
    after = afters[last, column]
    resumes, after = after < count, np.minimum(after, count - 1)

    def at(values: Floats, row: Ints) -> Floats:
        picked: Floats = values[row, column]
        return picked

    gap_m = crossings_m[last] - crossings_m[first]
    edge_m = np.where(before < 0, crossings_m[first], at(ranges_m, before))
    top_m = at(ground.heights_m, first)
    least_m = np.maximum(noise_m(edge_m, camera_m - top_m), _LEAST_DROP_M)
    deep = at(z_m, middle) < np.minimum(top_m - least_m, -0.02)
    found = deep & (gap_m >= _LEAST_GAP_M) & (edge_m * _STEEP <= camera_m)
    found &= (before < 0) | ground.floor[before, column]  # An obstacle hides where the edge is.

    # A pit has a far side, which rises to where the floor goes on. A reflection lies beyond that.
    far_side_m = at(ranges_m, after)
    mirrored = resumes & (at(ranges_m, last) > 1.05 * far_side_m + 0.1)
    # So does the floor below a thin deck, but that is level, and shows along the whole gap.
    level = (np.abs(at(z_m, first) - at(z_m, last)) < 0.05) & (at(z_m, first) > -2)
    deck = found & mirrored & level & (gap_m >= 0.2)
    wide = crossings_m[first[deck]].sum() * step_rad >= 2 or deck.sum() > 0.9 * z_m.shape[1]
    mirrored &= ~(deck & wide)
    # A wall's reflection looks like the back of a shaft. But floors mirror only at flat angles.
    above = np.minimum(after + int(0.06 / step_rad), count - 1)
    upright = resumes & (np.abs(at(ranges_m, first) - far_side_m) < 0.1 * far_side_m)
    upright &= ~(np.abs(at(ranges_m, above) - far_side_m) > 0.1 * far_side_m)
    mirrored |= upright & (crossings_m[first] > max(1.7 * camera_m, 1.5))
    # And a box's reflection ends where the box does.
    for group in _side_by_side(np.flatnonzero(found & upright), column):
        ends = group[[0, -1]]
        outside = column[ends] + (-4, 4)
        beyond_m = ranges_m[above[ends], outside.clip(0, z_m.shape[1] - 1)]
        shown = np.isfinite(beyond_m) & (outside >= 0) & (outside < z_m.shape[1])
        if shown.any() and (beyond_m > 1.06 * far_side_m[ends])[shown].all():
            near = (column > outside[0]) & (column < outside[1])
            mirrored |= near & (at(ranges_m, middle) > 0.9 * far_side_m[group].min())
    # A bearing that leaves the picture's side shows too little to tell. It goes by the others.
    cut_short = (
        ~resumes & ~level & (last_rows[column] < min(last_rows.max(), np.argmax(crossings_m)))
    )
    found &= ~mirrored & ~(cut_short & ((found & mirrored).sum() > (found & ~cut_short).sum() / 2))

    unseen = (before < 0) & (edge_m < 1.5 * crossings_m[first_rows[column]])
    return Drops(first[found], column[found], edge_m[found], unseen[found])


def _side_by_side(runs: Ints, columns: Ints) -> list[Ints]:
    return np.split(runs, np.flatnonzero(np.diff(columns[runs]) > 3) + 1) if len(runs) else []


def floor_starts(crossings_m: Floats, first_rows: Ints) -> Ints:
    """2 x bearings: the flat index of each one's nearest floor, and of that a little farther on."""
    last = len(crossings_m) - 1
    rows = np.minimum(first_rows + 1, last)
    farther = np.minimum(np.searchsorted(crossings_m, crossings_m[rows] + 0.6), last)
    starts: Ints = np.array([rows, farther]) * len(rows) + np.arange(len(rows))
    return starts


def starts_lower(z_m: Floats, starts: Ints) -> Flags:
    """The bearings whose nearest floor is level, and a step down. A ramp would slope on."""
    near_m, far_m = z_m.take(starts)
    lower: Flags = (near_m < -_LOWER_M) & (near_m > -3 * _LOWER_M) & (np.abs(near_m - far_m) < 0.02)
    if not lower.any():
        return lower
    steady: Flags = cv2.blur(lower[None].astype(np.float32), (9, 1))[0] > 0.7
    return steady


def scale_error(
    ranges_m: Floats, z_m: Floats, inside: Flags, slopes: Floats, camera_m: float
) -> float | None:
    """How many times too far the floor is, if one plane fills the view at another height.

    A ramp or a pitching robot tilts the plane, and leaves its height under the camera as it is.
    """
    picked = np.s_[: int(slopes.searchsorted(-_STEEP / 2)) : 2, ::4]
    known, least_m = np.isfinite(z_m[picked]), min(_LOWER_M, 0.3 * camera_m)
    count = np.count_nonzero(known)
    if np.count_nonzero(np.abs(z_m[picked]) < 0.6 * least_m) > 0.02 * count:
        return None
    if count <= max(0.3 * np.count_nonzero(inside[picked]), 8):
        return None
    range_m, seen_m = ranges_m[picked][known], z_m[picked][known]
    # They are in the order of their rows, so these are the nearest quarter and the next.
    quarters = np.stack([range_m, seen_m])[:, : len(seen_m) // 4 * 2].reshape(2, 2, -1)
    (near_m, far_m), (near_z_m, far_z_m) = np.median(quarters, 2).tolist()
    tilt = (far_z_m - near_z_m) / max(far_m - near_m, 1e-9)
    under_m = near_z_m - tilt * near_m
    if abs(tilt) > 0.045 or abs(under_m) < least_m or under_m >= camera_m:
        return None
    on_plane = np.abs(seen_m - under_m - tilt * range_m) < 0.05 * (camera_m - under_m)
    # A table also fills the lower part of the view. Only the floor goes on towards the horizon.
    goes_on = under_m < 0 or on_plane[-2 * known.shape[1] :].mean() > 0.2
    return 1 - under_m / camera_m if goes_on and on_plane.mean() > 0.5 else None
