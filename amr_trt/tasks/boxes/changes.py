"""What became of each object between an old run of a frame and a new one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from amr_trt.core.results import Detections, Named, Thresholds, threshold
from amr_trt.tasks.boxes.comparison import (
    NMS_MARGIN,
    left_over,
    numbered,
    overlaps,
    pair_up,
)

KINDS = ("missing", "new", "relabelled", "moved")
_SAME_OBJECT_IOU = 0.5


class Change(NamedTuple):
    """`kind` is one of KINDS, `same` or `flicker`."""

    kind: str
    old: Named | None
    new: Named | None

    @property
    def object(self) -> Named:
        """As the old run saw it, if it did."""
        found = self.old or self.new
        assert found
        return found


@dataclass(frozen=True)
class ChangeLimits:
    """`scores` are the thresholds of the old run and of the new one.

    A box flickers within `score_margin` above those, and has moved if it overlaps under `min_iou`.
    """

    scores: tuple[float | Thresholds, float | Thresholds]
    nms_iou: float
    score_margin: float
    min_iou: float


def changes_between(
    old: Sequence[Named], new: Sequence[Named], limits: ChangeLimits
) -> list[Change]:
    first, second = numbered(old, new)
    changes = []

    def add(kind: str, i: int | None, j: int | None) -> None:
        before, after = None if i is None else old[i], None if j is None else new[j]
        clear = any(
            one and one.score > threshold(scores, one.label) + limits.score_margin
            for one, scores in zip((before, after), limits.scores, strict=True)
        )
        changes.append(Change(kind if clear or kind == "same" else "flicker", before, after))

    least_iou = min(_SAME_OBJECT_IOU, limits.min_iou)
    pairs = pair_up(first, second, overlaps(first, second), least_iou)
    for i, j, iou in pairs:
        add("same" if iou >= limits.min_iou else "moved", i, j)

    lost, gained = left_over(first, second, pairs)
    rest = first[lost], second[gained]
    pairs = pair_up(*rest, overlaps(*rest, by_class=False), _SAME_OBJECT_IOU)
    for i, j, _ in pairs:
        add("relabelled", lost[i], gained[j])

    only_old, only_new = left_over(*rest, pairs)
    for i in lost[only_old].tolist():
        add("flicker" if _on_nms_limit(i, first, second, limits) else "missing", i, None)
    for j in gained[only_new].tolist():
        add("flicker" if _on_nms_limit(j, second, first, limits) else "new", None, j)
    return changes


def _on_nms_limit(row: int, own: Detections, other: Detections, limits: ChangeLimits) -> bool:
    """A second box on one object, which NMS only just kept in one run and removed in the other."""
    box = own[row : row + 1]
    nearest = np.delete(overlaps(box, own), row).max(initial=0)
    covered = overlaps(box, other).max(initial=0)
    least = max(limits.nms_iou - NMS_MARGIN, NMS_MARGIN)
    return bool(covered > least and nearest < limits.nms_iou + NMS_MARGIN)


def harm(changes: Sequence[Change]) -> float:
    """For ranking frames: a confident object counts for more, and a lost one for most."""
    weights = {"missing": 2.0, "relabelled": 1.5, "new": 1.0, "moved": 1.0}
    total = sum(weights.get(change.kind, 0) * change.object.score for change in changes)
    return total + sum(abs(new.score - old.score) for _, old, new in changes if old and new)
