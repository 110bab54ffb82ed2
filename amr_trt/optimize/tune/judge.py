"""Whether a route is accurate, and whether it is really faster."""

from collections.abc import Sequence

import numpy as np

from amr_trt.core.results import Detections
from amr_trt.tasks.boxes.comparison import TWIN_IOU, left_over, pair_up, twins
from amr_trt.tasks.boxes.people import LostPeople

# As a tuning's log holds it: each frame's `Detections.rows`, or None where the model gave NaN.
Found = Sequence[Sequence[Sequence[float]] | None]

MIN_DETECTIONS = 20
_LEAST_NOISE = 0.01  # Clocks drift by this much between minutes, which no short timing shows.


def count(found: Found, score: float) -> int:
    return sum(int((_detections(rows).scores > score).sum()) for rows in found)


def mismatch_percent(reference: Found, found: Found, score: float) -> float:
    """Of the detections above `score`, on both sides, those that the other side lacks.

    Both sides go down to `score - SCORE_SLACK`, so that rounding across the threshold is no loss.
    """
    strays = 0
    for theirs, ours in zip(reference, found, strict=True):
        if theirs is None or ours is None:
            return 100.0
        first, second = _detections(theirs), _detections(ours)
        # One to one, so that a doubled box counts.
        pairs = pair_up(first, second, twins(first, second), TWIN_IOU, score)
        strays += sum(map(len, left_over(first, second, pairs, score)))
    return 100 * strays / max(count(reference, score) + count(found, score), 1)


def people_lost(
    reference: Found, found: Found, labels: Sequence[str], score: float, iou: float
) -> str:
    """Why the route is rejected, however few detections differ. Empty if it is not."""
    losses = LostPeople((score, score), iou)
    for theirs, ours in zip(reference, found, strict=True) if labels else ():
        losses.add(_detections(theirs).named(labels), _detections(ours).named(labels))
    return losses.fault()


def _detections(rows: Sequence[Sequence[float]] | None) -> Detections:
    return Detections(np.array(rows or (), np.float32).reshape(-1, 6))


def noise_ms(*timings: Sequence[float]) -> float:
    """Each timing is the medians of several rounds. This is the widest of their spreads."""
    spreads = [float(np.ptp(np.percentile(rounds, [10, 90]))) for rounds in timings]
    return max(*spreads, _LEAST_NOISE * max(map(median, timings)))


def beats(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    return median(holder) - median(challenger) > noise_ms(challenger, holder)


def median(rounds: Sequence[float]) -> float:
    return float(np.median(rounds))
