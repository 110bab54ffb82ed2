"""What each layer in INT8 costs the detections, and how many runs of them the limits allow."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from amr_trt.core.progress import Progress
from amr_trt.core.results import Detections, Selection
from amr_trt.model.description import Model
from amr_trt.optimize.quantize.layers import QuantizableLayer
from amr_trt.optimize.quantize.qdq import Variants
from amr_trt.optimize.quantize.samples import CalibrationSample, detect
from amr_trt.tasks.boxes.comparison import overlaps
from amr_trt.tasks.boxes.task import Boxes

_CANDIDATES = Selection(score=0.02)


def sensitivities(
    model: Model,
    variants: Variants,
    layers: Sequence[QuantizableLayer],
    samples: Sequence[CalibrationSample],
    progress: Progress,
) -> dict[str, float]:
    """How much each layer, alone in INT8, disturbs the detections.

    It is taken before NMS and is smooth, since one layer's effect on mAP is lost in mAP's noise.
    """
    head = replace(model.require_boxes().head, nms=False)
    raw = replace(model, task=Boxes(head, model.outputs, model.labels))
    reference = detect(raw, variants.graph(()), samples, _CANDIDATES)
    mass = max(sum(float(np.square(one.scores).sum()) for one in reference), 1e-9)
    damage = {}
    for layer in progress(layers, len(layers), "Trying each layer"):
        found = detect(raw, variants.graph({layer.name}), samples, _CANDIDATES)
        pairs = zip(reference, found, strict=True)
        damage[layer.name] = sum(_distance(a, b) + _distance(b, a) for a, b in pairs) / (2 * mass)
    return damage


def _distance(first: Detections, second: Detections) -> float:
    """From each candidate to its likeliest twin: some families give them in no fixed order."""
    scores = first.scores[:, None]
    costs = (scores - second.scores) ** 2 + (scores * (1 - overlaps(first, second))) ** 2
    return float(np.hstack([costs, scores**2]).min(axis=1).sum())


def how_many(damages: Sequence[float], passes: Callable[[int], bool]) -> int:
    """At least 1, even if that fails, since a model with no INT8 is not a result.

    Trials are noisy, so bisection ends on a count that passed by luck, next to one that failed.
    The answer is therefore the count whose damage is nearest to half that of the failure.
    """
    good, bad = 1, len(damages)
    if passes(bad):
        return bad
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if passes(middle) else (good, middle)
    allowed = sum(damages[:bad]) / 2
    totals = list(accumulate(damages[:good]))
    return 1 + min(range(good), key=lambda index: (abs(totals[index] - allowed), index))
