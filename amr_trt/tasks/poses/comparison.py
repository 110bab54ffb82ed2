"""Keypoints against others: an engine's known answer, a golden run, or the old model."""

from collections.abc import Sequence

import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.core.results import Detections, Selection, Tensor
from amr_trt.core.task import Tensors
from amr_trt.core.trial import TrialFrame, TrialNotes, TriedModel
from amr_trt.tasks.boxes.comparison import SCORE_SLACK, best_twins, typical_change
from amr_trt.tasks.boxes.head import Head
from amr_trt.tasks.boxes.trial import BoxTrial
from amr_trt.tasks.poses.head import SEEN, PoseHead

_FLOAT_PERCENT, _INT8_PERCENT = 3, 10  # What rounding explains.
_MOST_SHIFT_PERCENT = 15  # Of the median pose in a trial. A better model may differ much.
_SLACK_PX = 1


class PoseTrial(BoxTrial):
    def judge(
        self,
        new: TriedModel,
        selection: Selection,
        samples: Sequence[TrialFrame],
        found: Sequence[Detections],
    ) -> TrialNotes:
        notes = super().judge(new, selection, samples, found)
        shift = typical_change((sample.found for sample in samples), found, mean_shift_percent)
        if shift > _MOST_SHIFT_PERCENT:
            raise UserError(
                f"{new.name} finds the old model's boxes, but typical keypoints lie "
                f"{shift:.0f}% of a box away. Check their order. If the old model errs, "
                "set `model` and restart."
            )
        return notes


def poses_mismatch(
    head: Head, poses: PoseHead, pairs: Sequence[tuple[Tensors, Tensors]], quantized: bool
) -> str:
    """Unseen keypoints count too, as the known answer's pictures may show none."""
    slack, wrong = _INT8_PERCENT if quantized else _FLOAT_PERCENT, []
    for known, given in pairs:
        for row, box, twins in best_twins(head, known, given):
            expected, found = poses.of(known, [row]), poses.of(given, twins)
            near = _percents(expected, found, box).mean(axis=1) <= slack
            alike = np.abs(found - expected)[..., 2].mean(axis=1) <= SCORE_SLACK
            wrong.append(not (near & alike).any())
    if sum(wrong) > len(wrong) / 2:
        return f"{sum(wrong)} of the {len(wrong)} best poses differ from the known answer"
    return ""


def shift_percents(old: Detections, new: Detections) -> Tensor:
    """Each has one box. How far each keypoint that either sees has moved; or one 0 for none.

    A keypoint that one side clearly sees and the other clearly does not has moved by 100.
    """
    assert old.keypoints is not None and new.keypoints is not None
    if old.keypoints.shape != new.keypoints.shape:
        return np.array([100], np.float32)
    least, most = np.sort([old.keypoints[0, :, 2], new.keypoints[0, :, 2]], axis=0)
    shifts = _percents(old.keypoints[0], new.keypoints[0], old.boxes[0]).clip(0, 99)
    shifts[(most > SEEN + SCORE_SLACK) & (least < SEEN - SCORE_SLACK)] = 100
    return shifts[most >= SEEN] if (most >= SEEN).any() else np.zeros(1, np.float32)


def mean_shift_percent(old: Detections, new: Detections) -> float:
    return float(shift_percents(old, new).mean())


def _percents(first: Tensor, second: Tensor, box: Tensor) -> Tensor:
    """Of the box's longer side."""
    beyond = np.maximum(np.linalg.norm((first - second)[..., :2], axis=-1) - _SLACK_PX, 0)
    return np.asarray(100 * beyond / max(*(box[2:] - box[:2]), 1), np.float32)
