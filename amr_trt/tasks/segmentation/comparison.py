"""Masks against others: an engine's known answer, a golden run, or the model before an update."""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.core.results import Detections, Mask, Selection
from amr_trt.core.task import Tensors
from amr_trt.core.trial import TrialFrame, TrialNotes, TrialRules, TriedModel
from amr_trt.tasks.segmentation.heads import MaskHead

# Of a mask's scores, as a share of their spread: what rounding explains in floats, and in INT8.
_FLOAT_ERROR, _INT8_ERROR = 0.1, 0.3
_STORED_SIDE = 160  # A replay stores a mask with at most this many pixels a side.
_TRIAL_SIDE = 64  # A mask is kept for a trial with about this many pixels a side.
_LARGE, _LEAST_KEPT = 0.05, 0.1  # Shares: of all pixels, and of what the old model saw.
_LEAST_SAME = 0.5  # TwinLiteNet with no `scale` finds road nearly everywhere, and agrees on less.


class MaskTrial(TrialRules):
    def kept(self, found: Detections) -> Detections:
        return Detections.without_boxes(map(_thinned, found.masks))

    def judge(
        self,
        new: TriedModel,
        selection: Selection,
        samples: Sequence[TrialFrame],
        found: Sequence[Detections],
    ) -> TrialNotes:
        pairs: list[tuple[Mask, Mask]] = []
        for sample, now in zip(samples, found, strict=True):
            # A frame that the old model failed on has none.
            pairs += zip(sample.found.masks, now.masks, strict=False)
        _check_masks(new.name, pairs)
        return TrialNotes()


def _thinned(mask: Mask) -> Mask:
    rows, columns = (max(side // _TRIAL_SIDE, 1) for side in mask.classes.shape)
    return replace(mask, classes=mask.classes[::rows, ::columns].copy())


def _check_masks(model: str, pairs: Sequence[tuple[Mask, Mask]]) -> None:
    """Each pair is the old model's and the new one's, of one head on one frame.

    This is lenient, since a better model may differ much.
    """
    for head, labels in {old.name: old.labels for old, _ in pairs}.items():
        old, new = (
            np.concatenate([mask.classes.ravel() for mask in side if mask.name == head])
            for side in zip(*pairs, strict=True)
        )
        was, now = (np.bincount(side, minlength=len(labels)) / side.size for side in (old, new))
        faults = [
            f"gives {label} {after:.0%} of the pixels, and the old model gave it {before:.0%}"
            for label, before, after in zip(labels, was, now, strict=True)
            if before >= _LARGE and after < _LEAST_KEPT * before
        ]
        if (same := np.mean(old == new)) < _LEAST_SAME:
            faults.append(f"agrees with the old model on {same:.0%} of the pixels")
        if faults:
            raise UserError(
                f"On recent frames, the mask `{head}` of {model} {faults[0]}. Check the manifest's "
                "`preprocess`, and the order of its labels. If the old model errs, point the "
                "camera elsewhere."
            )


def mask_mismatch(head: MaskHead, known: Tensors, given: Tensors, quantized: bool) -> str:
    slack = _INT8_ERROR if quantized else _FLOAT_ERROR
    expected, found = (side[head.tensor].reshape(head.planes, -1) for side in (known, given))
    if head.planes == 1:
        differs = np.mean(expected != found) > slack
    else:  # By the scores, as a model for floors may see one class in all of a portrait.
        spread = np.linalg.norm(expected - expected.mean(axis=0))
        error = found - expected
        differs = np.linalg.norm(error - error.mean(axis=0)) > slack * spread
    return f"its `{head.tensor}` differs from the known answer" if differs else ""


def as_stored(mask: Mask) -> Mask:
    """As small as a replay keeps it."""
    step = math.ceil(max(mask.classes.shape) / _STORED_SIDE)
    rows, columns = (min(step, side) // 2 for side in mask.classes.shape)
    return replace(mask, classes=mask.classes[rows::step, columns::step])


def mask_changes(
    before: Sequence[Mask], now: Sequence[Mask], most_percent: float
) -> dict[str, tuple[float, str]]:
    """`mask_change` for each head that both have, under a title for a report."""
    return {
        f"The mask `{old.name}` changed": mask_change(old, new, most_percent)
        for old in before
        for new in now
        if old.name == new.name
    }


def same_numbers(first: Mask, second: Mask, most_percent: float) -> bool:
    """For a mask from a message, which has class numbers and no labels."""
    alike = first.classes.shape == second.classes.shape
    return alike and bool(100 * (first.classes != second.classes).mean() <= most_percent)


def mask_change(before: Mask, now: Mask, most_percent: float) -> tuple[float, str]:
    """The percent of pixels with another label, and what happened; or 0, within the tolerance."""
    old, new = before.classes, now.classes
    fitted = cv2.resize(new, old.shape[::-1], interpolation=cv2.INTER_NEAREST)
    pairs, counts = np.unique(old.astype(np.uint16) << 8 | fitted, return_counts=True)
    names = [(_name(before.labels, p >> 8), _name(now.labels, p & 255)) for p in pairs.tolist()]
    shares = [(100 * n / old.size, a, b) for n, (a, b) in zip(counts.tolist(), names, strict=True)]
    changed = [(share, a, b) for share, a, b in shares if a != b]
    percent = sum(share for share, _, _ in changed)
    if percent > most_percent:
        return percent, "{0:.3g}% of its pixels, mostly from {2} to {3}".format(
            percent, *max(changed)
        )
    for share, label, other in changed:  # A thin class, such as a lane, never covers that much.
        had = sum(part for part, a, _ in shares if a == label)
        if share > max(had / 2, most_percent / 10) and most_percent < 100:
            return percent, f"{share / had:.0%} of {label} became {other}"
    return 0.0, ""


def _name(labels: Sequence[str], number: int) -> str:
    return labels[number] if number < len(labels) else f"class {number}"
