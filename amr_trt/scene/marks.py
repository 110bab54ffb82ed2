"""What depth or a lidar has shown to be in the way, kept as upright spans in cells of the floor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.scene.records import Flags, Floats, Ints

MOST_MARKS = 40_000
NOBODY = -1

MIN_POINTS = 2  # In a span. One alone is likely a pixel that flies between two surfaces.
BAND_M, BANDS = 0.1, 256
TALL_M = 0.6
PASSING_S = 1.0  # What has stood for less, and then leaves, is one thing that moves.
HALF, BITS = 2**26, 27  # Cells from the origin, which is 3,000 km at the usual size.


class MarkKind:
    """No enum, with which NumPy takes ten times as long to compare."""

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
        ("stood_s", "f4"),  # From when a lidar first saw it to when it last did.
        ("frame", "i4"),  # When it was last seen: the frame's number, the time, and the odometer.
        ("seen_s", "f8"),
        ("driven_m", "f8"),
        ("first_m", "f8"),  # The odometer when a lidar first saw it.
        ("solid", "u8"),  # The slices of its height that no lidar has seen through; 0 for all.
    ]
)
Marks = NDArray[Any]
_WHOLE = np.dtype((np.void, MARK.itemsize))


def cells_of(places_m: Floats, cell_m: float) -> Ints:
    whole = np.floor(places_m / cell_m).astype(np.int64) + HALF
    cells: Ints = whole[:, 0] << BITS | whole[:, 1]
    return cells


def centres_of(cells: Ints, cell_m: float) -> Floats:
    centres_m: Floats = (np.array([cells >> BITS, cells & 2**BITS - 1]).T + (0.5 - HALF)) * cell_m
    return centres_m


def spans(
    places_m: Floats, heights_m: Floats, cell_m: float, kind: int, tops: Flags | None
) -> Marks:
    """Points to marks, sorted by cell and height. What hangs above a gap is a mark of its own.

    `tops` says which points are of the upper part of a wall. `depth.cu` does the same.
    """
    if not len(places_m):
        return np.zeros(0, MARK)
    keys = _keys(cells_of(places_m, cell_m), heights_m)
    order = keys.argsort()
    keys, heights_m = keys[order], heights_m[order]
    starts = np.flatnonzero(np.diff(keys, prepend=keys[0] - BANDS) > 2)
    counts = np.diff(starts, append=len(keys))
    marks: Marks = np.zeros(len(starts), MARK)
    marks["cell"], marks["kind"], marks["owner"] = keys[starts] // BANDS, kind, NOBODY
    marks["place_m"] = np.add.reduceat(places_m.take(order, 0), starts) / counts[:, None]
    marks["low_m"] = np.minimum.reduceat(heights_m, starts)
    marks["high_m"] = np.maximum.reduceat(heights_m, starts)
    if tops is not None:
        marks["attached"] = np.logical_or.reduceat(tops.take(order), starts)
    return attach(marks.compress(counts >= MIN_POINTS))


def attach(marks: Marks) -> Marks:
    """Notes which short ones stand right by a tall one."""
    marks["attached"] |= short_beside(marks["cell"], tall(marks))
    return marks


def joined(*parts: Marks) -> Marks:
    """NumPy would copy them field by field."""
    return np.concatenate([part.view(_WHOLE) for part in parts]).view(MARK)


def tall(marks: Marks) -> Flags:
    high: Flags = marks["high_m"] >= np.maximum(marks["low_m"] + TALL_M / 2, TALL_M)
    return high


def beside(ours: Ints, theirs: Ints, cells: int) -> Flags:
    """Which of `ours` lie within so many cells of one of `theirs`."""
    if not (len(ours) and len(theirs)):
        return np.zeros(len(ours), bool)
    theirs = np.sort(theirs)
    firsts = ours + ((np.arange(-cells, cells + 1) << BITS) - cells)[:, None]  # Of each row.
    ahead = theirs.take(theirs.searchsorted(firsts), mode="clip") - firsts
    return np.asarray(((ahead >= 0) & (ahead <= 2 * cells)).any(0))


def short_beside(cells: Ints, high: Flags) -> Flags:
    """Which are not `high`, but lie within two cells of one that is."""
    short: Flags = ~high
    if short.any():
        short[short] = beside(cells[short], cells[high], 2)
    return short


def orphans(old: Marks, gone: Flags, new: Marks) -> Flags:
    """The short parts of a tall thing that has left, such as noise along the foot of a door."""
    if not gone.any():
        return gone
    cells, high = old["cell"], tall(old)
    lost: Flags = old["attached"] > 0
    lost[lost] = beside(cells[lost], cells[gone & high], 2)
    if lost.any():
        others = np.concatenate([cells[high & ~gone], new["cell"][tall(new)]])
        lost[lost] = ~beside(cells[lost], others, 2)
    return lost


def twins(old: Marks, new: Marks) -> Ints:
    """For each old mark, the new one that shows the same thing in the same cell, or -1.

    `new` is of one kind, from `spans`. One that is much taller and does not reach as low is
    another thing, such as a person who leans over a box that has passed out of view.
    """
    if not len(new):
        return np.full(len(old), -1)
    tops = _keys(old["cell"], old["high_m"] + BAND_M)
    at = np.searchsorted(_keys(new["cell"], new["low_m"]), tops, "right") - 1
    low_m, high_m = new["low_m"][at], new["high_m"][at]
    same = (at >= 0) & (new["cell"][at] == old["cell"]) & (new["kind"][at] == old["kind"])
    same &= high_m > old["low_m"] - BAND_M
    same &= (high_m < old["high_m"] + 2 * BAND_M) | (low_m < old["low_m"] + BAND_M / 2)
    return np.where(same, at, -1)


def covered(old: Marks, new: Marks, at: Ints) -> Flags:
    """Which old marks add nothing to their twins."""
    if not len(new):
        return np.zeros(len(old), bool)
    within: Flags = (at >= 0) & (new["low_m"][at] < old["low_m"] + 0.02)
    within &= new["high_m"][at] > old["high_m"] - 0.02
    return within


def _keys(cells: Ints, heights_m: Floats) -> Ints:
    bands = np.minimum(np.maximum((heights_m / BAND_M).astype(np.int64), 0), BANDS - 4)
    keys: Ints = cells * BANDS + bands
    return keys
