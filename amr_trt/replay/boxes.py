"""Which detections of two runs are the same object. Every comparison of runs asks here."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from amr_trt.replay.matches import Rows
from amr_trt.scene.losses import SCORE_SLACK as SCORE_SLACK
from amr_trt.scene.losses import Named as Named
from amr_trt.scene.losses import overlaps as overlaps

Pair = tuple[int, int, float]  # A row of each side, and their IoU.

TWIN_IOU = 0.6  # Under NMS's limit: of two close candidates, either may be the one that is kept.


def numbered(*sides: Iterable[Named]) -> list[Rows]:
    """Rows whose class numbers agree between the sides, which two models' own may not."""
    numbers: dict[str, int] = {}
    tables = [
        [(*box, score, numbers.setdefault(label, len(numbers))) for label, score, box in side]
        for side in sides
    ]
    return [np.array(table, np.float32).reshape(-1, 6) for table in tables]


def twins(first: Rows, second: Rows) -> Rows:
    """`overlaps`, but 0 for two detections that differ by more than rounding explains."""
    iou = overlaps(first, second)
    iou[(iou <= TWIN_IOU) | (np.abs(first[:, 4:5] - second[:, 4]) >= SCORE_SLACK)] = 0
    return iou


def pair_up(
    first: Rows, second: Rows, iou: Rows, min_iou: float, score: float = -np.inf
) -> list[Pair]:
    """One to one, closest in place and score first. One of each pair, or both, is above `score`."""
    counts = np.maximum(first[:, 4:5], second[:, 4]) > score
    closeness = iou - np.abs(first[:, 4:5] - second[:, 4])
    possible = np.argwhere(counts & (iou >= min_iou)).tolist()
    pairs, taken_first, taken_second = [], set(), set()
    for i, j in sorted(possible, key=lambda pair: -closeness[pair[0], pair[1]]):
        if i not in taken_first and j not in taken_second:
            taken_first.add(i)
            taken_second.add(j)
            pairs.append((i, j, float(iou[i, j])))
    return pairs


def left_over(
    first: Rows, second: Rows, pairs: Sequence[Pair], score: float = -np.inf
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows of each side that are above `score` and in no pair."""
    alone = first[:, 4] > score, second[:, 4] > score
    for i, j, _ in pairs:
        alone[0][i] = alone[1][j] = False
    return np.flatnonzero(alone[0]), np.flatnonzero(alone[1])
