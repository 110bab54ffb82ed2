"""Instance masks against others: an engine's known answer, a golden run, or the old model."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.errors import UserError
from amr_trt.core.instances import InstanceMasks
from amr_trt.core.results import Detections, Selection, Tensor
from amr_trt.core.task import Tensors
from amr_trt.core.trial import TrialFrame, TrialNotes, TriedModel
from amr_trt.tasks.boxes.comparison import best_twins, typical_change
from amr_trt.tasks.boxes.head import Head
from amr_trt.tasks.boxes.trial import BoxTrial
from amr_trt.tasks.instances.head import InstanceHead

GRID = 32  # A mask is stored and compared with this many cells along each side of its box.
_FLOAT_ERROR, _INT8_ERROR = 0.1, 0.3  # What rounding explains, as a share of the logits.
_MOST_CHANGED_PERCENT = 50  # Of the median object in a trial. A better model may differ much.


class InstanceTrial(BoxTrial):
    def judge(
        self,
        new: TriedModel,
        selection: Selection,
        samples: Sequence[TrialFrame],
        found: Sequence[Detections],
    ) -> TrialNotes:
        notes = super().judge(new, selection, samples, found)
        change = typical_change((sample.found for sample in samples), found, changed_percent)
        if change > _MOST_CHANGED_PERCENT:
            raise UserError(
                f"{new.name} finds the old model's boxes, but {change:.0f}% of a typical "
                "mask differs. Check its export. If the old model errs, set `model` and restart."
            )
        return notes


def instances_mismatch(
    head: Head, masks: InstanceHead, pairs: Sequence[tuple[Tensors, Tensors]], quantized: bool
) -> str:
    """By the logits, as a model for pallets finds no mask in the known answer's pictures."""
    slack, wrong = _INT8_ERROR if quantized else _FLOAT_ERROR, []
    for known, given in pairs:
        (weights, planes), (other_weights, other_planes) = map(masks.factors, (known, given))
        for row, _, twins in best_twins(head, known, given):
            expected = weights[row] @ planes
            errors = np.linalg.norm(other_weights[twins] @ other_planes - expected, axis=1)
            wrong.append(bool(errors.min() > slack * np.linalg.norm(expected)))
    if sum(wrong) > len(wrong) / 2:
        return f"{sum(wrong)} of the {len(wrong)} best masks differ from the known answer"
    return ""


def on_grid(found: Detections, row: int, area: Tensor | None = None) -> NDArray[np.uint8]:
    """That box's mask as 0 and 1, at GRID x GRID places across its box, or across `area`."""
    assert found.instances is not None
    box = found.boxes[row]
    low, high = np.reshape(box if area is None else area, (2, 2, 1))
    xs, ys = low + (high - low) * (np.arange(GRID) + 0.5) / GRID
    inside = ((box[1] <= ys) & (ys <= box[3]))[:, None] & (box[0] <= xs) & (xs <= box[2])
    return np.asarray(found.instances.covers(row, xs, ys) & inside, np.uint8)


def from_grids(grids: Sequence[NDArray[np.uint8]], boxes: Tensor) -> InstanceMasks:
    """The way back from `on_grid`. The image's size is not known."""
    patches = [(row * GRID * GRID, GRID, GRID) for row in range(len(grids))]
    logits = np.where(np.reshape(grids, len(boxes) * GRID * GRID), 1, -1).astype(np.int16)
    return InstanceMasks(logits, np.array(patches, np.int32).reshape(-1, 3), boxes.copy(), (0, 0))


def changed_percent(old: Detections, new: Detections) -> float:
    """Each has one box. The share of their masks that is over a cell away from the other mask."""
    both = np.vstack([old.boxes, new.boxes])
    area = np.concatenate([both[:, :2].min(axis=0), both[:, 2:].max(axis=0)])
    before, now = on_grid(old, 0, area), on_grid(new, 0, area)
    near_before, near_now = (cv2.dilate(side, np.ones((3, 3), np.uint8)) for side in (before, now))
    apart = np.count_nonzero((before > near_now) | (now > near_before))
    # A speck that comes and goes is no change of the object.
    return 100 * int(apart) / max(int(np.count_nonzero(before | now)), GRID)
