"""Depth against other depth: an engine's known answer, a golden run, or the old model."""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.core.results import DepthMap, Detections, Selection
from amr_trt.core.task import Tensors
from amr_trt.core.trial import TrialFrame, TrialNotes, TrialRules, TriedModel
from amr_trt.tasks.depth.kernels import DepthHead

_STORED_SIDE = 64  # A replay and a trial keep a map with at most this many pixels a side.
_FLOAT_ERROR, _INT8_ERROR = 0.05, 0.2  # What rounding explains, as a share of the values.
# In a trial, over this share of the pixels must be within that many percent of the old model's.
_LEAST_ALIKE, _ALIKE_PERCENT = 0.5, 25


class DepthTrial(TrialRules):
    def kept(self, found: Detections) -> Detections:
        return replace(found, depth=found.depth and thinned(found.depth))

    def judge(
        self,
        new: TriedModel,
        selection: Selection,
        samples: Sequence[TrialFrame],
        found: Sequence[Detections],
    ) -> TrialNotes:
        pairs = [(old.found.depth, now.depth) for old, now in zip(samples, found, strict=True)]
        changed = [changed_share(old, now, _ALIKE_PERCENT) for old, now in pairs if old and now]
        if not changed:  # The old model failed on every frame.
            return TrialNotes()
        if (alike := 1 - float(np.mean(changed))) <= _LEAST_ALIKE:
            raise UserError(
                f"On recent frames, the depth of {new.name} is within {_ALIKE_PERCENT}% of the old "
                f"model's on {alike:.0%} of the pixels. Check the manifest's `preprocess`, and "
                "that both give depth or both its inverse. If the old model errs, set `model` "
                "and restart."
            )
        return TrialNotes(f"depth like the old model's on {alike:.0%} of the pixels")


def depth_mismatch(
    head: DepthHead, pairs: Sequence[tuple[Tensors, Tensors]], quantized: bool
) -> str:
    slack = _INT8_ERROR if quantized else _FLOAT_ERROR
    for known, given in pairs:
        expected, error = known[head.tensor], given[head.tensor] - known[head.tensor]
        if np.abs(error).mean() > slack * np.abs(expected).mean():
            return f"its `{head.tensor}` differs from the known answer"
    return ""


def thinned(depth: DepthMap) -> DepthMap:
    step = math.ceil(max(depth.values.shape) / _STORED_SIDE)
    row, column = (min(step, side) // 2 for side in depth.values.shape)
    return replace(depth, values=depth.values[row::step, column::step].copy())


def changed_share(old: DepthMap, new: DepthMap, most_percent: float) -> float:
    """Of the pixels that moved further: by that percent of their metres, or of the map's range.

    Relative depth has no scale or offset of its own, so the new map is given the old one's first.
    """
    before = old.values
    now = cv2.resize(new.values, before.shape[::-1], interpolation=cv2.INTER_NEAREST)
    unit = before
    if not old.metric:
        now = (now - now.mean()) * (before.std() / max(now.std(), 1e-9)) + before.mean()
        unit = np.maximum(np.ptp(before), 1e-3 * np.abs(before))
    moved = np.abs(now - before) > unit * most_percent / 100
    return float((moved | (np.isnan(now) != np.isnan(before))).mean())
