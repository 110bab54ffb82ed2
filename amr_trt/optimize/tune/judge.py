"""Whether a route is accurate, and whether it is really faster."""

from collections.abc import Sequence

import numpy as np

# For each frame, rows of box, score and class; None where the model gave NaN.
Found = Sequence[Sequence[Sequence[float]] | None]

SCORE_SLACK = 0.1
MIN_IOU = 0.6  # Under NMS's limit: of two close candidates, either may be the one that is kept.
MIN_DETECTIONS = 20
_LEAST_NOISE = 0.01  # Clocks drift by this much between minutes, which no short timing shows.


def count(found: Found, score: float) -> int:
    return sum(row[4] > score for rows in found for row in rows or ())


def mismatch_percent(reference: Found, found: Found, score: float) -> float:
    """Of the detections above `score`, on both sides, those that the other side lacks.

    Both sides go down to `score - SCORE_SLACK`, so that rounding across the threshold is no loss.
    """
    strays = 0
    for theirs, ours in zip(reference, found, strict=True):
        if theirs is None or ours is None:
            return 100.0
        strays += _strays(theirs, ours, score) + _strays(ours, theirs, score)
    return 100 * strays / max(count(reference, score) + count(found, score), 1)


def noise_ms(*timings: Sequence[float]) -> float:
    """Each timing is the medians of several rounds. This is the widest of their spreads."""
    spreads = [float(np.ptp(np.percentile(rounds, [10, 90]))) for rounds in timings]
    return max(*spreads, _LEAST_NOISE * max(map(median, timings)))


def beats(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    return median(holder) - median(challenger) > noise_ms(challenger, holder)


def median(rounds: Sequence[float]) -> float:
    return float(np.median(rounds))


def _strays(
    these: Sequence[Sequence[float]], those: Sequence[Sequence[float]], score: float
) -> int:
    """A detection can be the twin of only one, so that a doubled box counts."""
    others, strays = np.array(those, float).reshape(-1, 6), 0
    for row in (np.array(row) for row in these if row[4] > score):
        sides = np.minimum(others[:, 2:4], row[2:4]) - np.maximum(others[:, :2], row[:2])
        shared = sides.clip(0).prod(1)
        union = (others[:, 2:4] - others[:, :2]).prod(1) + (row[2:4] - row[:2]).prod() - shared
        alike = (others[:, 5] == row[5]) & (abs(others[:, 4] - row[4]) < SCORE_SLACK)
        overlaps = np.where(alike, (shared + 1e-9) / (union + 1e-9), 0)
        if overlaps.max(initial=0) > MIN_IOU:
            others[overlaps.argmax(), 5] = -1  # No class.
        else:
            strays += 1
    return strays
