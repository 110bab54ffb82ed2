"""Whether a variant is accurate enough on one half of the frames, and how sure that is."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amr_trt.core.errors import UserError, suggest
from amr_trt.core.options import setting
from amr_trt.core.results import Detections, Named, Selection
from amr_trt.model.description import Model
from amr_trt.replay.matches import COCO_IOUS, Doubles, Matches, Truth
from amr_trt.tasks.boxes.comparison import same_objects
from amr_trt.tasks.boxes.people import LostPeople, is_person
from amr_trt.tasks.instances.comparison import changed_percent
from amr_trt.tasks.poses.comparison import mean_shift_percent

PASSED = "passed"
UNSURE = "passed, but the interval crosses the limit"
TOO_FEW = "too few examples to tell"
FAILED = "failed"

MIN_EXAMPLES = 50  # With fewer, one object is more than 2 points of recall.
_MAP_SCORE = 0.01
_AGREEMENT_IOUS = (0.5, 0.75)
_RESAMPLES = 1000
_BLAME = "`amr-trt compare` shows the layers to blame."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gate:
    """`score` and `iou` are as deployed. `critical` pairs each name with its class."""

    score: float
    iou: float
    critical: tuple[tuple[str, int], ...]
    max_drop: float = setting(1.0, "Of mAP or agreement, in points.", between=(0, 100))
    max_recall_drop: float = setting(2.0, "Of each critical class, in points.", between=(0, 100))

    @property
    def selection(self) -> Selection:
        return Selection(min(_MAP_SCORE, self.score / 2), self.iou)


@dataclass(frozen=True)
class AccuracyCheck:
    """`fp32` and `int8` hold the figure itself, and then its bootstrap resamples.

    `lost` counts what FP32 saw clearly and INT8 does not see. Faint finds elsewhere can make up
    for those in the figure, and not on the floor.
    """

    name: str
    limit: float
    examples: int
    fp32: Doubles
    int8: Doubles
    lost: int = 0

    @property
    def enough(self) -> bool:
        return self.examples >= MIN_EXAMPLES

    @property
    def passed(self) -> bool:
        return self.verdict in (PASSED, UNSURE)

    @property
    def drop(self) -> float:
        return float(self.fp32[0] - self.int8[0])

    @property
    def scatter(self) -> float:
        """The drop's standard deviation, from one such set of frames to another."""
        return float(np.nanstd(self.fp32 - self.int8))

    @property
    def interval(self) -> tuple[float, float]:
        low, high = np.nanpercentile(self.fp32 - self.int8, [2.5, 97.5])
        # Resampling cannot show a change too rare to have been seen: the "rule of three".
        least = 100 * 3 / self.examples
        return min(float(low), self.drop - least), max(float(high), self.drop + least)

    @property
    def verdict(self) -> str:
        if self.lost:
            return FAILED
        if not self.enough:
            return FAILED if self.examples and self.interval[0] > self.limit else TOO_FEW
        if self.drop > self.limit:
            return FAILED
        return PASSED if self.interval[1] <= self.limit else UNSURE

    @property
    def has_room(self) -> bool:
        """A choice that only just passed on one half would fail on the other as often as not."""
        if self.lost or not self.examples:
            return not self.lost
        return self.drop + self.scatter <= self.limit

    def summary(self) -> dict[str, Any]:
        figures: dict[str, Any] = dict.fromkeys(("fp32", "int8", "drop", "interval"))
        if self.examples:
            values = {"fp32": self.fp32[0], "int8": self.int8[0], "drop": self.drop}
            figures = {key: round(float(value), 2) for key, value in values.items()}
            figures["interval"] = [round(end, 2) for end in self.interval]
        verdict = {"limit": self.limit, "examples": self.examples, "verdict": self.verdict}
        return {"name": self.name, **figures, "lost": self.lost, **verdict}


class Judge:
    """Without `truth`, what FP32 detects stands in for it."""

    def __init__(
        self,
        gate: Gate,
        groups: Sequence[int],
        reference: Sequence[Detections],
        truth: Sequence[Sequence[Truth]] | None,
    ) -> None:
        self._gate, self._weights, self._reference = gate, _resamples(groups), reference
        self._name, self._ious = ("mAP", COCO_IOUS) if truth else ("agreement", _AGREEMENT_IOUS)
        self._truth = truth or _as_truth(reference, gate.score)
        # FP32's weaker detections count here, so that a score can cross the threshold both ways.
        self._recall_truth = truth or _as_truth(reference, gate.score / 2)
        self._objects = sum(not thing.crowd for frame in self._truth for thing in frame)
        if not self._objects or not any((one.scores > gate.score).any() for one in reference):
            raise UserError(
                "One half of `--data` has no object that the FP32 model detects, so accuracy "
                "cannot be measured. Give frames that show its classes, or lower `--score`."
            )
        labels = [thing.label for frame in self._truth for thing in frame if not thing.crowd]
        self._examples = [labels.count(label) for _, label in gate.critical]
        self._fp32 = self._measure(reference)
        if self._fp32[0][0] <= Gate.max_drop:
            raise UserError(
                f"The FP32 model's own {self._name} is {self._fp32[0][0]:.2f}, so it has nothing "
                "to lose. Check the labels, and the manifest's `preprocess`."
            )

    def checks(self, found: Sequence[Detections]) -> list[AccuracyCheck]:
        gate, int8 = self._gate, self._measure(found)
        checks = [AccuracyCheck(self._name, gate.max_drop, self._objects, self._fp32[0], int8[0])]
        recalls = zip(gate.critical, self._examples, self._fp32[1:], int8[1:], strict=True)
        for (name, label), count, before, after in recalls:
            # Whoever widens the limit has chosen to lose some.
            lost = (
                self._lost(name, label, found)
                if gate.max_recall_drop <= Gate.max_recall_drop
                else 0
            )
            limit = gate.max_recall_drop
            checks.append(AccuracyCheck(f"recall of {name}", limit, count, before, after, lost))
        if self._reference[0].instances is not None:
            checks.append(self._of_each_box("mask agreement", changed_percent, found))
        if self._reference[0].keypoints is not None:
            checks.append(self._of_each_box("keypoint agreement", mean_shift_percent, found))
        return checks

    def _of_each_box(
        self,
        name: str,
        percent_off: Callable[[Detections, Detections], float],
        found: Sequence[Detections],
    ) -> AccuracyCheck:
        """100 less the mean change from FP32's, over the objects that both find."""
        sums = np.zeros((len(found), 2))  # Each frame's changes, and how many there are.
        for number, (before, after) in enumerate(zip(self._reference, found, strict=True)):
            pairs = same_objects([before[before.scores > self._gate.score]], [after])
            changes = [percent_off(*pair) for pair in pairs]
            sums[number] = sum(changes), len(changes)
        change, count = (self._weights @ sums).T
        whole = np.full(len(count), 100.0)
        kept = whole - change / np.maximum(count, 1)
        return AccuracyCheck(name, self._gate.max_drop, int(count[0]), whole, kept)

    def _lost(self, name: str, label: int, found: Sequence[Detections]) -> int:
        """A critical class is held to the rule for people."""
        losses = LostPeople((self._gate.score, self._gate.score), self._gate.iou)
        for sides in zip(self._reference, found, strict=True):
            before, after = (_named(one[one.classes == label], name) for one in sides)
            losses.add(before, after, people=(name,))
        return losses.lost

    def _measure(self, found: Sequence[Detections]) -> list[Doubles]:
        """The main figure, and each recall."""
        matches = Matches(self._truth, found, self._ious)
        figure = matches.mean_ap if self._name == "mAP" else matches.pooled_ap
        figures = [figure(self._weights)]
        if self._recall_truth is not self._truth:
            matches = Matches(self._recall_truth, found, self._ious[:1])
        for _, label in self._gate.critical:
            figures.append(matches.recall(label, self._gate.score, self._weights))
        return figures


def conclusion(checks: Sequence[Mapping[str, Any]]) -> str:
    """Why the summaries of these checks are no pass, and what to do. Empty for a pass."""
    if lost := [f"{check['lost']} under {check['name']}" for check in checks if check["lost"]]:
        return f"INT8 loses objects that FP32 sees clearly: {', '.join(lost)}. {_BLAME}"
    if any(check["verdict"] == FAILED for check in checks):
        return _BLAME
    if few := [check["name"] for check in checks if check["verdict"] == TOO_FEW]:
        return (
            f"The held-out half has too few examples to judge {' and '.join(few)}. Give `--data` "
            f"with over {2 * MIN_EXAMPLES} of each. If this model need find no people, name the "
            "classes that matter with `--critical`."
        )
    return ""


def critical_classes(model: Model, names: Sequence[str] | None) -> tuple[tuple[str, int], ...]:
    if names is None:
        names = [label for label in model.labels if is_person(label)]
        if not names:
            log.warning("%s has no `person`, so no recall is gated. See `--critical`.", model.name)
    for name in names:
        if name not in model.labels:
            raise UserError(
                f"`--critical` names `{name}`, which {model.name} does not detect. "
                + suggest(name, model.labels)
            )
    return tuple((name, model.labels.index(name)) for name in dict.fromkeys(names))


def _resamples(groups: Sequence[int]) -> Doubles:
    """Whole groups are drawn, as the frames of one say little more than a single frame does."""
    distinct, group_of = np.unique(groups, return_inverse=True)
    count = len(distinct)
    draws = np.random.RandomState(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    return np.vstack([np.ones(count), draws]).astype(np.float64)[:, group_of]


def _named(found: Detections, name: str) -> list[Named]:
    pairs = zip(found.scores.tolist(), found.boxes.tolist(), strict=True)
    return [Named(name, score, box) for score, box in pairs]


def _as_truth(found: Sequence[Detections], above: float) -> list[list[Truth]]:
    return [
        [
            Truth(tuple(box), label)
            for box, label in zip(one.boxes.tolist(), one.classes.tolist(), strict=True)
        ]
        for one in (each[each.scores > above] for each in found)
    ]
