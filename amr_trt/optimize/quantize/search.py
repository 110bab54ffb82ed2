"""What each layer in INT8 costs the detections, and how many runs of them the limits allow."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace

import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.core.progress import Progress
from amr_trt.core.results import Detections, Selection
from amr_trt.model.description import Model
from amr_trt.optimize.quantize.gate import AccuracyCheck, Gate, Judge
from amr_trt.optimize.quantize.layers import QuantizableLayer
from amr_trt.optimize.quantize.qdq import Variants
from amr_trt.optimize.quantize.samples import CalibrationSample, detect
from amr_trt.tasks.boxes.comparison import overlaps

_CANDIDATES = Selection(score=0.02)
_OTHER_ODDS = (0.7, 0.85, 1.2, 1.4)  # Times those of the threshold.
_LUCK = 1.5  # Scatters to keep clear of a limit. Each half has luck of its own, so over 1.
_FAR_OVER = 2  # Times a limit. That is no bad luck, and the drop there follows no slope.
_BACK_OFF = 0.85  # Of the noise of a trial that failed.
_AROUND = (1, 1.4, 1, 0.7)  # Times the best noise so far: where the first trials are.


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
    task = copy(model.require_boxes())
    task.head = replace(task.head, nms=False)
    raw = replace(model, task=task)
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


def steadied(
    gate: Gate, judge: Callable[[Gate], Judge]
) -> Callable[[Sequence[Detections]], list[AccuracyCheck]]:
    """The gate's checks, with each drop averaged over a few thresholds around `score`.

    Which objects happen to lie just over the threshold is the same luck in every trial, and it
    says nothing of other frames. What is lost is counted at the threshold itself.
    """
    judges = [judge(gate)]
    for odds in _OTHER_ODDS:
        with suppress(UserError):  # Nothing is found at that threshold.
            score = gate.score * odds / (1 + gate.score * (odds - 1))
            judges.append(judge(replace(gate, score=score)))

    def averaged(own: AccuracyCheck, *others: AccuracyCheck) -> AccuracyCheck:
        drop = np.mean([own.drop, *(check.drop for check in others if check.examples)])
        return replace(own, int8=own.int8 + own.drop - drop)

    return lambda found: list(map(averaged, *(each.checks(found) for each in judges)))


def how_many(damages: Sequence[float], trial: Callable[[int], Sequence[AccuracyCheck]]) -> int:
    """At least 1, even if that fails, since a model with no INT8 is not a result.

    One trial says little: a few objects near a threshold decide it, and more INT8 often scores
    better than less. But on average a drop grows as the noise does, which is the root of the
    damage. So a slope is fitted to all the trials, for each check, and the answer lies where the
    steepest one leaves room. Its own trial must keep within the limits too.
    """
    noise = np.sqrt(np.cumsum(damages) + 1e-12)
    used: dict[int, list[float]] = {}  # By count: the share of each limit that drop and luck take.
    most = len(damages)

    def within(allowed: float) -> int:
        return min(max(int(np.searchsorted(noise, allowed, "right")), 1), most)

    def attempt(count: int, tolerated: float) -> bool:
        nonlocal most
        checks = trial(count)
        judged = [check for check in checks if check.examples]
        if all(check.drop <= _FAR_OVER * check.limit for check in judged):
            used[count] = [(c.drop + _LUCK * c.scatter) / max(c.limit, 1e-9) for c in judged]
        over = any(check.drop > tolerated * check.limit for check in judged)
        if failed := over or any(check.lost for check in checks):
            most = within(_BACK_OFF * noise[count - 1])
        return not failed

    def fitted() -> float:
        if not used:
            return float(noise[most - 1] / 2)
        levels = noise[np.array(list(used)) - 1]
        slope = (levels @ np.array(list(used.values()))).max() / (levels @ levels)
        return float(min(1 / max(slope, 1e-12), noise[most - 1]))

    attempt(most, _FAR_OVER)
    for factor in _AROUND:
        attempt(within(factor * fitted()), _FAR_OVER)
    while not attempt(count := within(fitted()), 1) and count > 1:
        pass
    return count
