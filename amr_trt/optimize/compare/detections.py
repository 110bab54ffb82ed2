"""The difference between two runs' detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amr_trt.frames.results import Result
from amr_trt.pipeline.serial import Failure
from amr_trt.replay.boxes import overlaps
from amr_trt.replay.matches import Rows

MIN_IOU = 0.5
MAX_SCORE_CHANGE = 0.15
_KINDS = ("same", "rescored", "missing", "extra")
_WORST_FRAMES = 5


@dataclass(frozen=True)
class Seen:
    """One frame's outcome, without its pixels."""

    source: str
    stamp_ns: int
    labels: tuple[str, ...]
    rows: Rows
    failure: str = ""

    @classmethod
    def of(cls, outcome: Result | Failure) -> "Seen":
        where = outcome.frame.source, outcome.frame.stamp_ns
        if isinstance(outcome, Failure):
            return cls(*where, (), np.zeros((0, 6), np.float32), outcome.reason)
        return cls(*where, outcome.labels, outcome.detections.rows.copy())


def difference(
    reference: Sequence[Seen], candidate: Sequence[Seen], score: float
) -> dict[str, Any]:
    """Both runs keep scores below `score` too, so that just crossing it is not a lost object."""
    totals, changes, ious = dict.fromkeys(_KINDS, 0), [], []
    failed, frames = [], []
    for before, after in zip(reference, candidate, strict=True):
        where = {"source": before.source, "stamp_ns": before.stamp_ns}
        if before.failure or after.failure:
            sides = {"reference": before, "model": after}.items()
            failed += [
                {**where, "side": side, "reason": seen.failure}
                for side, seen in sides
                if seen.failure
            ]
            continue
        names = list(dict.fromkeys(before.labels + after.labels))
        first, second = _by_name(before, names), _by_name(after, names)
        pairs = _pairs(first, second, score)
        moved = [abs(float(first[i, 4] - second[j, 4])) for i, j, _ in pairs]
        rescored = sum(change > MAX_SCORE_CHANGE for change in moved)
        counts = {
            "same": len(pairs) - rescored,
            "rescored": rescored,
            "missing": len({*np.flatnonzero(first[:, 4] > score)} - {i for i, _, _ in pairs}),
            "extra": len({*np.flatnonzero(second[:, 4] > score)} - {j for _, j, _ in pairs}),
        }
        totals = {kind: totals[kind] + counts[kind] for kind in _KINDS}
        changes += moved
        ious += [iou for _, _, iou in pairs]
        frames.append((sum(counts.values()) - counts["same"], {**where, **counts}))
    frames.sort(key=lambda frame: -frame[0])
    total = sum(totals.values())
    return {
        "frames": len(reference),
        "agreement": round(100 * totals["same"] / total, 2) if total else None,
        **totals,
        "mean_score_change": round(float(np.mean(changes)), 4) if changes else None,
        "mean_iou": round(float(np.mean(ious)), 4) if ious else None,
        "worst_frames": [frame for wrong, frame in frames[:_WORST_FRAMES] if wrong],
        "failed_frames": failed,
    }


def _by_name(seen: Seen, names: list[str]) -> Rows:
    """Two models may number the same classes differently."""
    rows = seen.rows.copy()
    rows[:, 5] = [names.index(seen.labels[int(label)]) for label in rows[:, 5]]
    return rows


def _pairs(first: Rows, second: Rows, score: float) -> list[tuple[int, int, float]]:
    """One to one, closest first. At least one of each pair is above `score`."""
    iou = overlaps(first, second)
    counts = np.maximum(first[:, 4:5], second[:, 4]) > score
    closeness = iou - np.abs(first[:, 4:5] - second[:, 4])
    possible = np.argwhere(counts & (iou >= MIN_IOU)).tolist()
    partners: dict[int, int] = {}
    for i, j in sorted(possible, key=lambda pair: -closeness[pair[0], pair[1]]):
        if i not in partners and j not in partners.values():
            partners[i] = j
    return [(i, j, float(iou[i, j])) for i, j in partners.items()]
