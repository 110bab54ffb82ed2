"""Detections drawn on their picture."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.frames.frame import Bytes

_FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw(bgr: Bytes, rows: NDArray[np.float32], labels: Sequence[str]) -> Bytes:
    """A copy of the picture, with the best boxes on top."""
    canvas = np.array(bgr, order="C")
    line = max(round(max(canvas.shape) / 400), 1)
    scale, weight = max(line / 3.5, 0.4), max(line // 2, 1)
    for *box, score, label in rows[::-1].tolist():
        x1, y1, x2, y2 = map(round, box)
        # Golden-ratio hues keep neighbouring classes apart.
        colour = [255 * part for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.6, 1)]
        text = f"{labels[int(label)]} {score:.2f}"
        (width, height), below = cv2.getTextSize(text, _FONT, scale, weight)
        top = max(y1 - height - below - 2, 0)
        cv2.rectangle(canvas, (x1, y1), (x2, y2), colour, line)
        cv2.rectangle(canvas, (x1, top), (x1 + width + 2, top + height + below + 2), colour, -1)
        cv2.putText(canvas, text, (x1 + 1, top + height + 2), _FONT, scale, (0, 0, 0), weight)
    return canvas
