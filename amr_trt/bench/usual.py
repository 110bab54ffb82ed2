"""The node that one would write without us, and write well: OpenCV and NumPy around the engine."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.backend import PlainEngine
from amr_trt.core.geometry import place
from amr_trt.core.image import Bytes
from amr_trt.core.results import MAX_DETECTIONS, Detections, Selection
from amr_trt.model.description import Model
from amr_trt.ros.probes.typed import bridged, detections_message

Floats = NDArray[np.float32]


class UsualDetector:
    def __init__(self, model: Model, engine: PlainEngine, selection: Selection) -> None:
        self._model, self._engine, self._selection = model, engine, selection
        self._size, self._preprocess = model.picture.size, model.picture.preprocess
        self._task = model.require_boxes()
        self._canvas = np.full((*self._size[::-1], 3), self._preprocess.pad, np.uint8)
        self._gain = self._preprocess.gain[:, None, None]
        self._offset = self._preprocess.offset[:, None, None]

    def on_image(self, image: Any) -> Any:
        """From a typed Image to a typed Detection2DArray."""
        return detections_message(image.header, self.detect(bridged(image)), self._model.labels)

    def detect(self, bgr: Bytes) -> Detections:
        planes = self._engine.input[0]
        at = place((bgr.shape[1], bgr.shape[0]), self._size, self._preprocess.resize)
        window = self._canvas[at.top : at.top + at.height, at.left : at.left + at.width]
        how = cv2.INTER_CUBIC if at.cubic else cv2.INTER_LINEAR
        window[...] = cv2.resize(bgr, (at.width, at.height), interpolation=how)
        order = -1 if self._preprocess.channels == "rgb" else 1
        for plane, channel in zip(planes, cv2.split(self._canvas)[::order], strict=True):
            plane[...] = channel
        if (self._gain != 1).any() or self._offset.any():
            planes *= self._gain
            planes += self._offset
        boxes, scores, classes = self._decode(self._engine.run())
        kept = np.argsort(-scores)
        if self._task.head.nms and len(scores):
            # Classes are moved apart, since OpenCV before 4.7 has no NMS by class.
            apart = boxes.astype(np.float64)
            apart[:, 0] += classes * 1e5
            kept = np.ravel(cv2.dnn.NMSBoxes(apart, scores, 0, self._selection.iou)).astype(int)
        boxes[:, 2:] += boxes[:, :2]
        corners = at.to_image(boxes[kept])
        found = Detections.of(corners, scores[kept], classes[kept])
        return found[np.flatnonzero((corners[:, 2:] > corners[:, :2]).all(axis=1))[:MAX_DETECTIONS]]

    def _decode(self, outputs: Any) -> tuple[Floats, Floats, NDArray[np.intp]]:
        """Left, top, width, height. Objectness goes first, as it rules out nearly every row."""
        head, outputs = self._task.candidates(outputs, self._selection)
        threshold = self._selection.score
        rows: NDArray[np.intp] = np.arange(head.rows)
        objectness: Floats = np.ones(head.rows, np.float32)
        if head.objectness:
            objectness = head.objectness.of(outputs)[:, 0]
            rows = np.flatnonzero(objectness > threshold)
        values = head.scores.of(outputs)[:, : head.score_columns]
        if head.objectness:
            values = values[rows]
        if head.softmax:
            values = np.exp(values - values.max(axis=1, keepdims=True))
            values /= values.sum(axis=1, keepdims=True)
        values = values[:, : head.classes]
        scores = values.max(axis=1)
        if head.sigmoid:
            scores = (1 + np.tanh(scores / 2)) / 2
        scores = scores * objectness[rows]
        good = scores > threshold
        rows, classes = rows[good], values[good].argmax(axis=1)
        if head.class_ids:
            classes = head.class_ids.of(outputs)[rows, 0].astype(np.intp)
        boxes = head.boxes.of(outputs)[rows, :4]
        if head.grid is not None:
            boxes[:, :2] += head.grid[rows, :2]
            boxes[:, 2:] = np.exp(boxes[:, 2:])
            boxes *= head.grid[rows, 2:]
        boxes *= head.box_scale * 2
        if head.corners:
            boxes[:, 2:] -= boxes[:, :2]
        else:
            boxes[:, :2] -= boxes[:, 2:] / 2
        np.maximum(boxes[:, 2:], 0, out=boxes[:, 2:])
        return boxes, scores[good], classes
