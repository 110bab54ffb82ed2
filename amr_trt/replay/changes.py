"""What became of each object between the golden run of a frame and the new one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from amr_trt.core.options import Option
from amr_trt.core.results import Named
from amr_trt.tasks.boxes.comparison import (
    NMS_MARGIN,
    SCORE_SLACK,
    Rows,
    left_over,
    numbered,
    overlaps,
    pair_up,
)
from amr_trt.tasks.boxes.people import MOST_ONE_WAY

KINDS = ("missing", "new", "relabelled", "moved")
_SAME_OBJECT_IOU = 0.5


@dataclass(frozen=True)
class Tolerances:
    score_margin: float = SCORE_SLACK
    min_iou: float = 0.85
    sure_score: float = 0.6
    max_missing: float = 1.0
    max_new: float = 1.0
    max_relabelled: float = 2.0
    max_moved: float = 4.0
    max_class_missing: float = 25.0
    max_one_way: float = MOST_ONE_WAY
    max_score_drift: float = 0.05
    max_latency_ms: float = 0.0
    max_gap_s: float = 0.5
    max_mask_change: float = 2.0
    max_shift_m: float = 0.2
    max_velocity_change_mps: float = 0.3
    max_speed_rise: float = 10.0
    max_speed_fall: float = 35.0
    max_changed_frames: float = 5.0
    max_id_switches: float = 10.0


_MEANINGS = {
    "score_margin": (1, "A change this close above the score threshold is flicker."),
    "min_iou": (1, "A box that overlaps its golden one less has moved."),
    "sure_score": (1, "One missing object above this score fails. With 1, not even a person does."),
    "max_missing": (100, "Percent of the golden run's objects."),
    "max_new": (100, "Percent of the golden run's objects."),
    "max_relabelled": (100, "Percent of the golden run's objects."),
    "max_moved": (100, "Percent of the golden run's objects."),
    "max_class_missing": (100, "Percent of one class that may be missing or relabelled."),
    "max_one_way": (100, "Percent of the objects that may flicker one way; 100 for any."),
    "max_score_drift": (1, "Of the mean score, overall and in each class."),
    "max_latency_ms": (1e6, "A budget for the 99th percentile; 0 for none."),
    "max_gap_s": (1e6, "How long CameraInfo, pose or depth may be missing, or not fit."),
    "max_mask_change": (100, "Percent of a mask's pixels in one frame."),
    "max_shift_m": (100, "Of a 3D box, or the edge of free space, within 4 m."),
    "max_velocity_change_mps": (100, "Of a 3D box within 4 m."),
    "max_speed_rise": (100, "Points of percent that the speed limit may be higher."),
    "max_speed_fall": (100, "Points of percent that the speed limit may be lower."),
    "max_changed_frames": (100, "Percent of frames that may be beyond each of those five."),
    "max_id_switches": (100, "More ID switches, as a percent of the golden run's tracks."),
}
TOLERANCE_OPTIONS = {
    key: Option(float, getattr(Tolerances, key), meaning, between=(0, most))
    for key, (most, meaning) in _MEANINGS.items()
}


class Change(NamedTuple):
    """`kind` is one of KINDS, `same` or `flicker`."""

    kind: str
    old: Named | None
    new: Named | None

    @property
    def object(self) -> Named:
        """As the golden run saw it, if it did."""
        found = self.old or self.new
        assert found
        return found


@dataclass(frozen=True)
class Limits:
    """The thresholds of the golden run and of the new one, about which detections flicker."""

    scores: tuple[float, float]
    nms_iou: float


def changes_between(
    old: Sequence[Named], new: Sequence[Named], limits: Limits, tolerances: Tolerances
) -> list[Change]:
    first, second = numbered(old, new)
    clear_old, clear_new = (score + tolerances.score_margin for score in limits.scores)
    changes = []

    def add(kind: str, i: int | None, j: int | None) -> None:
        before, after = None if i is None else old[i], None if j is None else new[j]
        clear = (before and before[1] > clear_old) or (after and after[1] > clear_new)
        changes.append(Change(kind if clear or kind == "same" else "flicker", before, after))

    least_iou = min(_SAME_OBJECT_IOU, tolerances.min_iou)
    pairs = pair_up(first, second, overlaps(first, second), least_iou)
    for i, j, iou in pairs:
        add("same" if iou >= tolerances.min_iou else "moved", i, j)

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


def _on_nms_limit(row: int, own: Rows, other: Rows, limits: Limits) -> bool:
    """A second box on one object, which NMS only just kept in one run and removed in the other."""
    box = own[row : row + 1]
    nearest = np.delete(overlaps(box, own), row).max(initial=0)
    covered = overlaps(box, other).max(initial=0)
    least = max(limits.nms_iou - NMS_MARGIN, NMS_MARGIN)
    return bool(covered > least and nearest < limits.nms_iou + NMS_MARGIN)


def harm(changes: Sequence[Change]) -> float:
    """For ranking frames: a confident object counts for more, and a lost one for most."""
    weights = {"missing": 2.0, "relabelled": 1.5, "new": 1.0, "moved": 1.0}
    total = sum(weights.get(change.kind, 0) * change.object[1] for change in changes)
    return total + sum(abs(new[1] - old[1]) for _, old, new in changes if old and new)
