"""Which people a changed model no longer finds. Every gate on a change of model asks here.

An average hides a lost person among the objects that are still found, so each one is looked for.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.results import Named, Selection, Thresholds, threshold
from amr_trt.tasks.boxes.comparison import NMS_MARGIN, SCORE_SLACK, numbered, overlaps

MOST_ONE_WAY = 2.0  # Percent of the objects.
_PEOPLES_PART = 0.25  # Of that, for people.
# A still object that sits on the threshold may round the same way in every frame.
_ROUNDING = 0.005
_REDRAWN_IOU, _SHARED_IOU = 0.3, 0.5
_USUAL_PEOPLE = {"person", "persons", "people", "pedestrian", "human", "worker"}


def is_person(label: str, people: Collection[str] = ()) -> bool:
    """`people` is `people_classes`, where a gate has that setting."""
    return label in people or label.casefold() in _USUAL_PEOPLE


@dataclass
class Flicker:
    """Counts of the boxes that were `seen` before, and of faint ones that went or came."""

    seen: int = 0
    went: int = 0
    came: int = 0

    def add(self, score: float, least: float, went: bool) -> None:
        if score > least + _ROUNDING:
            self.went += went
            self.came += not went

    def one_way(self, most_percent: float) -> int:
        """How many more went than came, or below 0 the reverse. It is 0 where noise would do."""
        fewer, more = sorted((self.went, self.came))
        excess, chance = more - fewer, 2 * math.sqrt(more + fewer)
        if self.went > self.came:  # In a small run, half of all is too many whatever the odds.
            chance = min(chance, max(self.seen / 2, 1))
        beyond = excess > max(chance, self.seen * most_percent / 100) and more >= 3 * fewer
        return (self.went - self.came) * beyond


class LostPeople:
    """The people of the same frames, before and after a change.

    `scores` are the thresholds of the two sides. Somebody who is gone is lost if the score was
    over `margin` above the threshold, and else has only flickered.
    """

    def __init__(
        self,
        scores: tuple[float | Thresholds, float | Thresholds],
        nms_iou: float = Selection.iou,
        margin: float = SCORE_SLACK,
    ) -> None:
        self._scores, self._margin = scores, margin
        self._shared_iou = min(_SHARED_IOU, max(nms_iou - NMS_MARGIN, _REDRAWN_IOU))
        self.flicker = Flicker()
        self.clear = self.lost = self.kept = 0

    def add(
        self, before: Iterable[Named], after: Iterable[Named], people: Collection[str] = ()
    ) -> list[Named]:
        """Those who are lost in this frame."""
        old, new = (
            [p for p in side if p.score >= threshold(least, p.label) and is_person(p.label, people)]
            for side, least in zip((before, after), self._scores, strict=True)
        )
        if not (old or new):
            return []
        same = self._same(old, new, people)
        gone, gained = (
            [one for one, paired in zip(side, np.ravel(same.any(axis)), strict=True) if not paired]
            for side, axis in ((old, 1), (new, 0))
        )
        for alone, least in zip((gone, gained), self._scores, strict=True):
            for label, score, _ in alone:
                if score <= threshold(least, label) + self._margin:
                    self.flicker.add(score, threshold(least, label), went=alone is gone)
        clear = [p for p in old if p.score > threshold(self._scores[0], p.label) + self._margin]
        lost = [one for one in gone if any(one is p for p in clear)]
        self.flicker.seen += len(old)
        self.clear += len(clear)
        self.lost += len(lost)
        self.kept += len(old) - len(gone)
        return lost

    def _same(
        self, old: list[Named], new: list[Named], people: Collection[str]
    ) -> NDArray[np.bool_]:
        """Which boxes are on one person, with a row for each old box."""
        first, second = numbered(old, new)
        iou = overlaps(first, second, by_class=False)
        # Only a label of `people` slows the robot, so a name that merely means a person is no help.
        for row, (label, _, _) in enumerate(old):
            iou[row] *= [other == label or other in people for other, _, _ in new]
        # NMS may keep either of two boxes on a person, or both, so a close box serves for several.
        # A loose one serves only its nearest, or a neighbour could stand in for somebody lost.
        nearest = iou == iou.max(axis=0, initial=0)
        same: NDArray[np.bool_] = (iou >= self._shared_iou) | (nearest & (iou >= _REDRAWN_IOU))
        return same

    def fade(self, most_percent: float = MOST_ONE_WAY) -> bool:
        """Whether the faint people go, and few come."""
        return self.flicker.one_way(most_percent * _PEOPLES_PART) > 0

    def fault(self) -> str:
        """Why a change that should alter nothing but rounding fails. Empty if it does not."""
        if self.lost:
            return f"It loses {self.lost:,} of {self.clear:,} people who were clearly seen."
        if self.fade():
            went, came = self.flicker.went, self.flicker.came
            return f"It loses {went:,} faint people of {self.flicker.seen:,}, and gains {came:,}."
        return ""
