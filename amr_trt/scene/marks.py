"""What depth has shown to be in the way, kept as upright spans in cells of the floor."""

from enum import IntEnum
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.scene.records import Flags, Floats, Ints

MOST_MARKS = 40_000
NOBODY = -1

_MIN_POINTS = 2  # In a span. One alone is likely a pixel that flies between two surfaces.
_BAND_M, _BANDS = 0.1, 256
_TALL_M = 0.6
_HALF, _BITS = 2**26, 27  # Cells from the origin, which is 3,000 km at the usual size.


class MarkKind(IntEnum):
    THING = 0
    DROP = 1  # The edge of one.
    TOO_NEAR = 2  # Its range is a guess.


MARK = np.dtype(
    [
        ("cell", "i8"),
        ("place_m", "f8", 2),  # The mean of what was measured there.
        ("low_m", "f4"),
        ("high_m", "f4"),
        ("kind", "i4"),
        ("owner", "i4"),  # The body of a mover, with which it goes.
        ("attached", "i4"),  # A mere part of something tall, with which it goes.
        ("camera", "i4"),  # The last to see it, which publishes it.
        ("frame", "i4"),  # When that was: the frame's number, the time, and the odometer.
        ("seen_s", "f8"),
        ("driven_m", "f8"),
    ]
)
Marks = NDArray[Any]


def cells_of(places_m: Floats, cell_m: float) -> Ints:
    whole = np.floor(places_m / cell_m).astype(np.int64) + _HALF
    cells: Ints = whole[:, 0] << _BITS | whole[:, 1]
    return cells


def centres_of(cells: Ints, cell_m: float) -> Floats:
    centres_m: Floats = (np.stack(np.divmod(cells, 2**_BITS), -1) + (0.5 - _HALF)) * cell_m
    return centres_m


def spans(
    places_m: Floats, heights_m: Floats, cell_m: float, kind: MarkKind, tops: Flags | None
) -> Marks:
    """Points to marks, sorted by cell and height. What hangs above a gap is a mark of its own.

    `tops` says which points are of the upper part of a wall.
    """
    if not len(places_m):
        return np.zeros(0, MARK)
    keys = _keys(cells_of(places_m, cell_m), heights_m)
    order = keys.argsort()
    keys, heights_m = keys[order], heights_m[order]
    starts = np.flatnonzero(np.diff(keys, prepend=keys[0] - _BANDS) > 2)
    counts = np.diff(starts, append=len(keys))
    marks: Marks = np.zeros(len(starts), MARK)
    marks["cell"], marks["kind"], marks["owner"] = keys[starts] // _BANDS, kind, NOBODY
    marks["place_m"] = np.add.reduceat(places_m.take(order, 0), starts) / counts[:, None]
    marks["low_m"] = np.minimum.reduceat(heights_m, starts)
    marks["high_m"] = np.maximum.reduceat(heights_m, starts)
    if tops is not None:
        marks["attached"] = np.logical_or.reduceat(tops.take(order), starts)
    marks = marks.compress(counts >= _MIN_POINTS)
    marks["attached"] |= ~tall(marks) & beside(marks, marks.compress(tall(marks)), 2)
    return marks


def tall(marks: Marks) -> Flags:
    high: Flags = marks["high_m"] >= np.maximum(marks["low_m"] + _TALL_M / 2, _TALL_M)
    return high


def beside(marks: Marks, others: Marks, cells: int) -> Flags:
    """Which lie within so many cells of one of the `others`, which must all be near each other."""
    if not len(others):
        return np.zeros(len(marks), bool)
    ours, theirs = (np.array(np.divmod(each["cell"], 2**_BITS)) for each in (marks, others))
    corner = theirs.min(1, keepdims=True) - cells - 1
    grid = np.zeros((theirs - corner).max(1) + cells + 2, np.uint8)
    grid[tuple(theirs - corner)] = 1
    grown = cv2.dilate(grid, np.ones((2 * cells + 1,) * 2, np.uint8))
    near: Flags = grown.take(np.ravel_multi_index(tuple(ours - corner), grid.shape, "clip")) > 0
    return near


def orphans(old: Marks, gone: Flags, new: Marks) -> Flags:
    """The short parts of a tall thing that has left, such as noise along the foot of a door."""
    left = old.compress(gone & tall(old))
    if not len(left):
        return np.zeros(len(old), bool)
    others = np.concatenate([old.compress(~gone), new])
    others = others.compress(tall(others) & beside(others, left, 4))
    lost: Flags = (old["attached"] > 0) & beside(old, left, 2) & ~beside(old, others, 2)
    return lost


def twins(old: Marks, new: Marks) -> Ints:
    """For each old mark, the new one that shows the same thing in the same cell, or -1.

    `new` is of one kind, from `spans`. One that is much taller and does not reach as low is
    another thing, such as a person who leans over a box that has passed out of view.
    """
    if not len(new):
        return np.full(len(old), -1)
    tops = _keys(old["cell"], old["high_m"] + _BAND_M)
    at = np.searchsorted(_keys(new["cell"], new["low_m"]), tops, "right") - 1
    low_m, high_m = new["low_m"][at], new["high_m"][at]
    same = (at >= 0) & (new["cell"][at] == old["cell"]) & (new["kind"][at] == old["kind"])
    same &= high_m > old["low_m"] - _BAND_M
    same &= (high_m < old["high_m"] + 2 * _BAND_M) | (low_m < old["low_m"] + _BAND_M / 2)
    return np.where(same, at, -1)


def covered(old: Marks, new: Marks, at: Ints) -> Flags:
    """Which old marks add nothing to their twins."""
    if not len(new):
        return np.zeros(len(old), bool)
    within: Flags = (at >= 0) & (new["low_m"][at] < old["low_m"] + 0.02)
    within &= new["high_m"][at] > old["high_m"] - 0.02
    return within


def _keys(cells: Ints, heights_m: Floats) -> Ints:
    keys: Ints = cells * _BANDS + (heights_m / _BAND_M).astype(np.int64).clip(0, _BANDS - 4)
    return keys
