"""Whether a new segmentation model sees what the old one saw. A better one may differ much."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from amr_trt.frames.errors import UserError
from amr_trt.frames.results import Mask

_SIDE = 64
_LARGE, _LEAST_KEPT = 0.05, 0.1  # Shares: of all pixels, and of what the old model saw.
_LEAST_SAME = 0.5  # TwinLiteNet with no `scale` finds road nearly everywhere, and agrees on less.


def thinned(mask: Mask) -> Mask:
    rows, columns = (max(side // _SIDE, 1) for side in mask.classes.shape)
    return replace(mask, classes=mask.classes[::rows, ::columns].copy())


def check_masks(model: str, pairs: Sequence[tuple[Mask, Mask]]) -> None:
    """Each pair is the old model's and the new one's, of one head on one frame."""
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
