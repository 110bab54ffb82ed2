"""Detections matched to objects once, so that any resampling of the frames is quick to score."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from amr_trt.core.results import Detections

Doubles = NDArray[np.float64]

COCO_IOUS = tuple(np.linspace(0.5, 0.95, 10).tolist())
_RECALLS = np.linspace(0, 1, 101)


class Truth(NamedTuple):
    """`box` is x1, y1, x2, y2. A detection inside a `crowd` is neither right nor wrong."""

    box: tuple[float, ...]
    label: int
    crowd: bool = False


@dataclass(frozen=True)
class _Class:
    """`objects` is by frame. The rest is by detection, best first; the last two by IoU as well."""

    objects: Doubles
    frames: NDArray[np.intp]
    scores: Doubles
    right: NDArray[np.bool_]
    wrong: NDArray[np.bool_]


class Matches:
    """`weights` is resamples x frames: how many times each frame counts. Figures are in points."""

    def __init__(
        self,
        truth: Sequence[Sequence[Truth]],
        found: Sequence[Detections],
        ious: Sequence[float] = COCO_IOUS,
    ) -> None:
        by_class: dict[int, list[dict[str, Any]]] = {}
        for entry in filter(None, _evaluate(truth, found, ious)):
            by_class.setdefault(int(entry["category_id"]), []).append(entry)
        self._classes = {label: _gather(e, len(truth)) for label, e in by_class.items()}

    def mean_ap(self, weights: Doubles) -> Doubles:
        """pycocotools' figure; NaN for a resample that holds no object."""
        total, classes = np.zeros(len(weights)), np.zeros(len(weights))
        for matched in self._classes.values():
            objects = weights @ matched.objects
            for hits, precision in _curves(matched, weights):
                reached = np.searchsorted(_RECALLS, hits / np.maximum(objects, 1)[:, None], "right")
                total += _area(reached, precision) / (len(_RECALLS) * len(matched.right))
            classes += objects > 0
        return np.asarray(100 * total / np.where(classes > 0, classes, np.nan), np.float64)

    def pooled_ap(self, weights: Doubles) -> Doubles:
        """Each object counts alike. Near 100, one miss would cost mAP a whole step of recall."""
        total, objects = np.zeros(len(weights)), np.zeros(len(weights))
        for matched in self._classes.values():
            total += sum(_area(*curve) for curve in _curves(matched, weights)) / len(matched.right)
            objects += weights @ matched.objects
        return np.asarray(100 * total / np.where(objects > 0, objects, np.nan), np.float64)

    def recall(self, label: int, score: float, weights: Doubles) -> Doubles:
        """The share of a class's objects found above `score`, at the lowest IoU."""
        if label not in self._classes:
            return np.full(len(weights), np.nan)
        matched = self._classes[label]
        hits = matched.frames[matched.right[0] & (matched.scores > score)]
        objects = weights @ matched.objects
        shares: Doubles = weights[:, hits].sum(axis=1) / np.where(objects > 0, objects, np.nan)
        return 100 * shares


def _curves(matched: _Class, weights: Doubles) -> Iterator[tuple[Doubles, Doubles]]:
    """For each IoU, at each right detection: the hits so far, and the best precision from there."""
    counts = weights[:, matched.frames]
    for right, wrong in zip(matched.right, matched.wrong, strict=True):
        hits = counts[:, right].cumsum(axis=1)
        misses = (counts * wrong).cumsum(axis=1)[:, right]
        precision = hits / np.maximum(hits + misses, 1)
        yield hits, np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]


def _area(reached: NDArray[Any], precision: Doubles) -> Doubles:
    return np.asarray((precision * np.diff(reached, axis=1, prepend=0)).sum(axis=1), np.float64)


def _gather(entries: list[dict[str, Any]], frame_count: int) -> _Class:
    objects = np.zeros(frame_count)
    for entry in entries:
        objects[entry["image_id"]] = np.count_nonzero(np.asarray(entry["gtIgnore"]) == 0)
    scores = np.array([score for entry in entries for score in entry["dtScores"]])
    frames = np.array([entry["image_id"] for entry in entries for _ in entry["dtScores"]], np.intp)
    order = np.argsort(-scores, kind="stable")
    paired = np.hstack([entry["dtMatches"] for entry in entries])[:, order] > 0
    counted = np.hstack([entry["dtIgnore"] for entry in entries])[:, order] == 0
    return _Class(objects, frames[order], scores[order], paired & counted, ~paired & counted)


def _evaluate(
    truth: Sequence[Sequence[Truth]], found: Sequence[Detections], ious: Sequence[float]
) -> list[dict[str, Any] | None]:
    objects = [
        {**_annotation(frame, box, label), "iscrowd": int(crowd)}
        for frame, listed in enumerate(truth)
        for box, label, crowd in listed
    ]
    labels = {entry["category_id"] for entry in objects}
    detections = [
        {**_annotation(frame, box, label), "score": score}
        for frame, one in enumerate(found)
        for box, score, label in zip(
            one.boxes.tolist(), one.scores.tolist(), one.classes.tolist(), strict=True
        )
    ]

    def indexed(annotations: list[dict[str, Any]]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": frame} for frame in range(len(truth))],
            "categories": [{"id": label} for label in labels],
            "annotations": [{**entry, "id": i + 1} for i, entry in enumerate(annotations)],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(indexed(objects), indexed(detections), "bbox")
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.params.iouThrs = np.array(ious)
        evaluation.evaluate()
    return list(evaluation.evalImgs)


def _annotation(frame: int, box: Sequence[float], label: int) -> dict[str, Any]:
    x1, y1, x2, y2 = box
    size = [x2 - x1, y2 - y1]
    return {
        "image_id": frame,
        "category_id": label,
        "bbox": [x1, y1, *size],
        "area": size[0] * size[1],
    }
