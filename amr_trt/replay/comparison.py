"""A run's figures against its golden, gathered frame by frame."""

from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes
from amr_trt.core.results import Named, Thresholds, threshold
from amr_trt.core.task import Task
from amr_trt.replay.golden import Golden, StoredFrame
from amr_trt.replay.labelled import Labelled
from amr_trt.replay.scene.comparison import Moment, SceneComparison
from amr_trt.replay.tolerances import Tolerances
from amr_trt.tasks.boxes.changes import KINDS, Change, ChangeLimits, changes_between, harm
from amr_trt.tasks.boxes.people import Flicker, LostPeople, is_person

_WORST_FRAMES = 6
_SAME_SCENE_NS = 10**9


@dataclass
class ClassTally:
    """Of one class, or of all. `golden` and `now` count detections; the sums are over `pairs`."""

    golden: int = 0
    now: int = 0
    kinds: Counter[str] = field(default_factory=Counter)
    pairs: int = 0
    drift: float = 0.0
    spread: float = 0.0

    def add(self, change: Change) -> None:
        self.kinds[change.kind] += 1
        self.golden += bool(change.old)
        if change.old and change.new and change.old.label == change.new.label:
            self.pairs += 1
            self.drift += change.new.score - change.old.score
            self.spread += abs(change.new.score - change.old.score)

    def figures(self) -> dict[str, Any]:
        return {
            "golden": self.golden,
            "now": self.now,
            **{kind: self.kinds[kind] for kind in (*KINDS, "flicker")},
            "score_drift": round(self.drift / self.pairs, 4) if self.pairs else None,
            "score_change": round(self.spread / self.pairs, 4) if self.pairs else None,
        }


@dataclass(eq=False)
class Exhibit:
    """One of the worst frames. `number` counts the frames that gave a result, from 1."""

    harm: float
    number: int
    frame: StoredFrame
    changes: list[Change]
    bgr: Bytes
    lost: list[Named]  # People.

    @property
    def rank(self) -> tuple[float, float]:
        return _rank(self.lost, self.harm)


def _rank(lost: list[Named], harm: float) -> tuple[float, float]:
    """The frame of the surest lost person comes first, as the verdict names it."""
    return max((person.score for person in lost), default=0), harm


class Comparison:
    """With no golden, it only counts what was found. Where `labelled` knows the truth, a lost
    person or a sure loss counts only if the object is really there."""

    def __init__(
        self,
        golden: Golden | None,
        task: Task,
        score: float | Thresholds,
        tolerances: Tolerances,
        scene: SceneComparison,
        labelled: Labelled | None = None,
    ) -> None:
        self.golden, self.task, self.tolerances, self.scene = golden, task, tolerances, scene
        self.labelled, self.labelled_lost = labelled, 0
        self.data_changes = 0
        self.first_data_change: tuple[str, StoredFrame] | None = None
        before: dict[str, Any] = golden.about["settings"] if golden else {"iou": 1.0}
        old = Thresholds(before["score"], before.get("class_scores", {})) if golden else score
        self.limits = ChangeLimits(
            (old, score), before["iou"], tolerances.score_margin, tolerances.min_iou
        )
        self.total = ClassTally()
        self.classes: dict[str, ClassTally] = defaultdict(ClassTally)
        self.relabels: Counter[tuple[str, str]] = Counter()
        self.frames = self.compared = 0
        self.first_extra: StoredFrame | None = None
        self.surest_loss: tuple[float, str, StoredFrame] | None = None
        self.sure_losses = 0
        self.people = LostPeople(self.limits.scores, self.limits.nms_iou, tolerances.score_margin)
        self.surest_person: tuple[float, str, StoredFrame] | None = None
        self.flicker = Flicker()
        self.timeline = {name: array("H") for name in ("found", *KINDS)}
        self.stamps_ns = array("q")
        self._shifts = np.zeros(4)
        self._worst: list[Exhibit] = []

    def add(self, now: StoredFrame, frame: Frame) -> list[Change]:
        self.frames += 1
        self.stamps_ns.append(now.stamp_ns)
        self.total.now += len(now.found)
        for label, _, _ in now.found:
            self.classes[label].now += 1
        before = self.golden and self.golden.take(now)
        least = self.limits.scores[0]
        lost = self.labelled.add(before or None, now, frame, least) if self.labelled else []
        if before:
            self.compared += 1
            changes = changes_between(before.found, now.found, self.limits)
            for change in changes:
                self._count(change, now)
            lost = self._count_people(before.found, now, lost)
            if how := self.task.data_change(before.data, now.data):
                self.data_changes += 1
                self.first_data_change = self.first_data_change or (how, now)
            self._exhibit(now, changes, frame, lost)
        else:
            self.first_extra = self.first_extra or now
            changes = [Change("same", None, found) for found in now.found]
        self.scene.add(Moment(self.frames, before or None, now, frame), changes)
        counts = Counter(change.kind for change in changes) + Counter(found=len(now.found))
        for name, values in self.timeline.items():
            values.append(min(counts[name], 0xFFFF))
        return changes

    def worst(self) -> list[Exhibit]:
        return sorted(self._worst, key=lambda e: (*e.rank, -e.number), reverse=True)

    def mean_shift(self) -> list[float]:
        """Of the boxes that moved: right, down, wider and taller, as shares of their size."""
        return [float(part) for part in self._shifts / max(self.total.kinds["moved"], 1)]

    def _is_labelled(self, label: str) -> bool:
        return bool(self.labelled and self.labelled.covers(label))

    def _count_people(
        self, before: list[Named], now: StoredFrame, labelled: list[Named]
    ) -> list[Named]:
        """Gives all who are lost. `labelled` are those whom the labels show to be."""
        old, new = ([f for f in s if not self._is_labelled(f.label)] for s in (before, now.found))
        others = self.people.add(old, new, self.scene.people)
        lost = labelled + others * (self.tolerances.sure_score < 1)
        self.labelled_lost += len(labelled)
        for label, score, _ in lost:
            if not self.surest_person or score > self.surest_person[0]:
                self.surest_person = score, label, now
        return lost

    def _count(self, change: Change, where: StoredFrame) -> None:
        (kind, old, new), (label, score, _) = change, change.object
        self.total.add(change)
        self.classes[label].add(change)
        self.flicker.seen += bool(old)
        if kind == "flicker" and not (old and new):
            self.flicker.add(score, threshold(self.limits.scores[not old], label), went=bool(old))
        # The robot does not slow down for a person who has another label.
        lost = kind == "missing" or (kind == "relabelled" and is_person(label, self.scene.people))
        if lost and score > self.tolerances.sure_score and not self._is_labelled(label):
            self.sure_losses += 1
            if not self.surest_loss or score > self.surest_loss[0]:
                self.surest_loss = score, label, where
        if kind == "relabelled" and new:
            self.relabels[label, new.label] += 1
        elif kind == "moved" and old and new:
            low, high = np.subtract(new.box, old.box).reshape(2, 2)
            size = np.maximum(np.subtract(old.box[2:], old.box[:2]), 1)
            self._shifts += np.concatenate([(low + high) / 2 / size, (high - low) / size])

    def _exhibit(
        self, now: StoredFrame, changes: list[Change], frame: Frame, lost: list[Named]
    ) -> None:
        """A frame competes with its neighbours first, so that one event does not fill the page."""
        rivals = [e for e in self._worst if 0 < now.stamp_ns - e.frame.stamp_ns < _SAME_SCENE_NS]
        if not rivals and len(self._worst) == _WORST_FRAMES:
            rivals = self._worst
        rival, amount = min(rivals, key=lambda e: e.rank, default=None), harm(changes)
        if _rank(lost, amount) > (rival.rank if rival else (0, 0)):
            bgr = frame.payload.to_bgr().copy()
            exhibit = Exhibit(amount, self.frames, now, changes, bgr, lost)
            self._worst = [*(e for e in self._worst if e is not rival), exhibit]
