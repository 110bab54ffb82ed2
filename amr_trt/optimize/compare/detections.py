"""The difference between two runs' detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amr_trt.frames.results import Result, Selection
from amr_trt.pipeline.serial import Failure
from amr_trt.replay.boxes import Named, left_over, numbered, overlaps, pair_up
from amr_trt.replay.matches import Rows
from amr_trt.scene.losses import Losses, named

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

    def named(self) -> list[Named]:
        return named(self.rows.tolist(), self.labels)


def difference(
    reference: Sequence[Seen], candidate: Sequence[Seen], score: float, iou: float = Selection.iou
) -> dict[str, Any]:
    """Both runs keep scores below `score` too, so that just crossing it is not a lost object."""
    totals, changes, ious = dict.fromkeys(_KINDS, 0), [], []
    failed, frames, people = [], [], Losses((score, score), iou)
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
        people.add(before.named(), after.named())
        first, second = numbered(before.named(), after.named())
        pairs = pair_up(first, second, overlaps(first, second), MIN_IOU, score)
        missing, extra = left_over(first, second, pairs, score)
        moved = [abs(float(first[i, 4] - second[j, 4])) for i, j, _ in pairs]
        rescored = sum(change > MAX_SCORE_CHANGE for change in moved)
        counts = {
            "same": len(pairs) - rescored,
            "rescored": rescored,
            "missing": len(missing),
            "extra": len(extra),
        }
        totals = {kind: totals[kind] + counts[kind] for kind in _KINDS}
        changes += moved
        ious += [overlap for _, _, overlap in pairs]
        frames.append((sum(counts.values()) - counts["same"], {**where, **counts}))
    frames.sort(key=lambda frame: -frame[0])
    total = sum(totals.values())
    return {
        "frames": len(reference),
        "agreement": round(100 * totals["same"] / total, 2) if total else None,
        **totals,
        "mean_score_change": round(float(np.mean(changes)), 4) if changes else None,
        "mean_iou": round(float(np.mean(ious)), 4) if ious else None,
        "people_lost": people.fault() or None,
        "worst_frames": [frame for wrong, frame in frames[:_WORST_FRAMES] if wrong],
        "failed_frames": failed,
    }
