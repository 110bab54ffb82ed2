"""A run and its golden run against labels, which tell a better model from one that only differs."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.geometry import turned_boxes
from amr_trt.core.image import Bytes
from amr_trt.core.results import Named, Thresholds, threshold
from amr_trt.replay.accuracy import Dataset, MaskScore, open_labels
from amr_trt.replay.dataset import FrameNames
from amr_trt.replay.golden import StoredFrame
from amr_trt.replay.run import FrameRunner
from amr_trt.replay.tolerances import Tolerances
from amr_trt.sources.files import read_image
from amr_trt.tasks.boxes.comparison import numbered, overlaps, pair_up
from amr_trt.tasks.boxes.people import Flicker, is_person

_ROBOFLOW = re.compile(r"_(jpe?g|png)\.rf\.\w+$")  # What its export adds to a picture's name.
_FOUND_IOU, _KEPT_IOU = 0.5, 0.3
_PRECISION_POINTS, _FEW = 5, 2
_SIDES = "golden", "now"


class FrameLabels:
    """The labels of some of an input's frames, which are found by their pictures' names."""

    def __init__(self, path: Path, input: Path, stills: bool, exif: bool) -> None:
        self.path, self._input, self.stills, self._exif = path, input, stills, exif
        # Frames are found by name, so a set's folder means all its splits, and not only `val`.
        is_split = os.path.isfile(path / "data.yaml") and os.path.isdir(path / "images")
        try:
            self.set = open_labels(path, path / "images" if is_split else None, "--labels", exif)
        except UserError:
            if not stills:
                raise
            self.set = open_labels(
                path, input if input.is_dir() else input.parent, "--labels", exif
            )
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for index, file in enumerate(self.set.files):
            for name in {file.name, _ROBOFLOW.sub("", file.stem)}:
                self._by_name[name].append(index)
        self.used = False

    def find(self, frame: Frame, name: str, turn_deg: int) -> tuple[int, int] | None:
        """Its picture's number, and how far that is turned: `--dataset` stores pictures upright."""
        if not (found := self._by_name.get(frame.source) or self._by_name.get(name)):
            return None
        file, *others = (self.set.files[index] for index in found)
        if others:
            raise UserError(f"Both {file} and {others[0]} may be {frame.source}. Rename one.")
        theirs, ours = read_image(file, self._exif).to_bgr(), frame.payload.to_bgr()
        turned = {turn: np.rot90(ours, -turn // 90) for turn in (0, turn_deg)}
        if not (turns := [turn for turn in turned if turned[turn].shape == theirs.shape]):
            raise UserError(
                f"{file} is {theirs.shape[1]}x{theirs.shape[0]}, and its frame is "
                f"{ours.shape[1]}x{ours.shape[0]}. Export the labels without resizing."
            )
        return found[0], min(turns, key=lambda turn: _distance(theirs, turned[turn]))

    def check_used(self) -> None:
        if not self.used:
            raise UserError(
                f"{self.path} labels no frame of {self._input} with any class that the model has. "
                "A picture must have its frame's name, which for a bag or a video is the one that "
                f"`--dataset` gave it. The first is {self.set.files[0].name}."
            )


class Labelled:
    """One model's results on one camera. `frames` counts those that have labels."""

    def __init__(
        self,
        labels: FrameLabels,
        runner: FrameRunner,
        limits: Tolerances,
        people: Sequence[str],
    ) -> None:
        self._labels, self._limits, self._people = labels, limits, people
        self._sensor, self._names = runner.pipeline.sensor, FrameNames()
        known, dataset = runner.pipeline.model.labels, labels.set
        has_boxes = isinstance(dataset, Dataset) and any(map(dataset.category, known))
        self._boxes = dataset if isinstance(dataset, Dataset) and has_boxes else None
        self.head = next((h for h, n in runner.mask_labels.items() if dataset.outlines(n)), "")
        self._indices: set[int] = set()
        self._found: dict[str, list[dict[str, Any]]] = defaultdict(list)  # By side.
        self._masks: dict[str, MaskScore] = {}
        self.is_labelled = False  # Of the last frame.
        self.people_found, self.faint = 0, Flicker()

    @property
    def judges_boxes(self) -> bool:
        return bool(self._boxes and "golden" in self._found)

    @property
    def judges_masks(self) -> bool:
        return len(self._masks) == len(_SIDES)

    def covers(self, label: str) -> bool:
        """Whether the labels say what the last frame holds of that class."""
        return self.is_labelled and bool(self._boxes and self._boxes.category(label))

    def add(
        self, before: StoredFrame | None, now: StoredFrame, frame: Frame, least: float | Thresholds
    ) -> list[Named]:
        """Gives the labelled people who are lost. `least` has the golden run's thresholds."""
        name = self._names.of(frame, self._labels.stills)
        match = (self._boxes or self.head) and self._labels.find(
            frame, name, self._sensor.config.turn_deg
        )
        self.is_labelled = False
        if not match or match[0] in self._indices:
            return []
        (index, turn_deg), self._labels.used, self.is_labelled = match, True, True
        self._indices.add(index)
        size, turned = frame.payload.to_bgr().shape[1::-1], {}
        for side, stored in zip(_SIDES, (before, now), strict=True):
            if stored is None:
                continue
            boxes = turned_boxes(numbered(stored.found)[0].boxes, size, turn_deg).tolist()
            turned[side] = [f._replace(box=b) for f, b in zip(stored.found, boxes, strict=True)]
            if self._boxes:
                self._found[side] += self._boxes.entries(index, turned[side])
            for mask in (mask for mask in stored.scene.masks if mask.name == self.head):
                truth = self._labels.set.mask(index, mask.labels)
                found = np.ascontiguousarray(np.rot90(mask.classes, -turn_deg // 90))
                self._masks.setdefault(side, MaskScore(mask.labels)).add(truth, found)
        if not (before and self._boxes):
            return []
        lost = self._lost(self._boxes.objects(index), turned["golden"], turned["now"], least)
        return [before.found[row] for row in lost]

    def figures(self) -> dict[str, Any]:
        """As `eval` gives them, for each side. They count only what is above the thresholds."""
        figures: dict[str, Any] = {"frames": len(self._indices)} if self._indices else {}
        for side, found in self._found.items():
            assert self._boxes
            figures.setdefault("boxes", {})[side] = self._boxes.evaluate(found, self._indices)[0]
        for side, score in self._masks.items():
            figures.setdefault("masks", {})[side] = score.figures()
        return figures

    def _lost(
        self, truth: list[Named], old: list[Named], new: list[Named], least: float | Thresholds
    ) -> list[int]:
        """Rows of `old`. A faint one who goes has only flickered, as without labels."""
        people = [one for one in truth if is_person(one.label, self._people)]

        # Only a label of `people_classes` slows the robot, so another name for a person is no help.
        names = {*self._people, *(one.label for one in (*old, *people))}

        def matched(side: list[Named], least_iou: float) -> tuple[dict[int, int], set[int]]:
            """Each found person's row; and all who have a box, which a close one is for several."""
            labels = enumerate(one.label for one in side)
            rows = [n for n, name in labels if name in names and is_person(name, self._people)]
            first, second = numbered(people, [side[row] for row in rows])
            iou = overlaps(first, second, by_class=False)
            paired = {i: rows[j] for i, j, _ in pair_up(first, second, iou, least_iou)}
            return paired, {*paired, *np.flatnonzero((iou >= _FOUND_IOU).any(axis=1)).tolist()}

        found, kept, lost = matched(old, _FOUND_IOU)[0], matched(new, _KEPT_IOU)[1], []
        self.people_found += len(found)
        self.faint.seen += len(found)
        self.faint.came += len(matched(new, _FOUND_IOU)[0].keys() - matched(old, _KEPT_IOU)[1])
        for row in (found[person] for person in found.keys() - kept):
            label, score, _ = old[row]
            if score > threshold(least, label) + self._limits.score_margin:
                lost.append(row)
            else:
                self.faint.add(score, threshold(least, label), went=True)
        return lost


def about_accuracy(figures: dict[str, Any], limits: Tolerances) -> Iterator[tuple[str, bool]]:
    """How this run is worse than the golden one, and whether that fails it."""
    old, new = figures["golden"], figures["now"]
    measure = "mAP" if "mAP" in new else "mIoU"
    gain = (new[measure] or 0) - (old[measure] or 0)
    if -gain > limits.max_accuracy_drop:
        fell = f"{measure} fell from {old[measure]:.1f} to {new[measure]:.1f}"
        yield f"It is worse: {fell}, by more than {limits.max_accuracy_drop:g}.", True
    if (old["precision"] or 0) - (new["precision"] or 0) > _PRECISION_POINTS and (
        new["false"] - old["false"] > _FEW
    ):
        # A better detector may only need a higher threshold. A mask has none.
        better = measure == "mAP" and gain > limits.max_accuracy_drop
        fell = f"from {old['precision']:.1f}% to {new['precision']:.1f}%"
        yield f"More of what it finds is false: precision fell {fell}.", not better
    for name, was in old["classes"].items() if measure == "mAP" else ():
        had, has = was["found"], new["classes"].get(name, {"found": 0})["found"]
        if had - has > max(had * limits.max_class_missing / 100, 2 * math.sqrt(had)):
            yield f"It finds {has:,} labelled objects of {name}, against {had:,} before.", True


def _distance(first: Bytes, second: Bytes) -> float:
    small = (cv2.resize(np.ascontiguousarray(each), (32, 32)) for each in (first, second))
    return float(cv2.absdiff(*small).mean())
