"""Detections and masks drawn on their picture."""

import colorsys
import re
import subprocess
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.frames.frame import Bytes
from amr_trt.frames.results import Mask

_FONT = cv2.FONT_HERSHEY_SIMPLEX
# Words with a letter outside ASCII. Neighbours stay together, as some scripts run to the left.
_WORD = r"[^ #]*[^\0-\x7f][^ #]*"
_BEYOND_ASCII = re.compile(rf"({_WORD}(?: {_WORD})*)")


class Caption:
    """A line of text, sized for boxes whose lines are `line` thick.

    OpenCV draws only ASCII. Other words come from a font of the system, or else as code points.
    """

    def __init__(self, text: str, line: int) -> None:
        self._scale, self._weight = max(line / 3.5, 0.4), max(line // 2, 1)
        self._parts: list[tuple[int, str | Bytes]] = []
        self.width = self.height = self.below = 0
        for part in [text] if text.isascii() else filter(None, _BEYOND_ASCII.split(text)):
            shown = part if part.isascii() else part.encode("ascii", "backslashreplace").decode()
            (width, height), below = cv2.getTextSize(shown, _FONT, self._scale, self._weight)
            ink = None if part.isascii() else _lettering(part, height + below + 2)
            self._parts.append((self.width, shown if ink is None else ink))
            self.width += width if ink is None else ink.shape[1]
            self.height, self.below = height, below

    def write(self, canvas: Bytes, x: int, y: int, colour: Sequence[int]) -> None:
        """`y` is the base line."""
        for offset, part in self._parts:
            if isinstance(part, str):
                cv2.putText(canvas, part, (x + offset, y), _FONT, self._scale, colour, self._weight)
                continue
            left, top = x + offset, y - self.height - 2
            ink = part[max(-top, 0) :, max(-left, 0) :, None]
            under = canvas[max(top, 0) :, max(left, 0) :][: len(ink), : ink.shape[1]]
            share = ink[: len(under), : under.shape[1]] / 255
            under[:] = under * (1 - share) + share * colour


@lru_cache(1024)
def _lettering(words: str, height: int) -> Bytes | None:
    """How much ink each pixel has, or None if no font has all the letters."""
    from PIL import Image, ImageDraw, ImageFont

    pattern = ":scalable=true:charset=" + " ".join(f"{ord(letter):x}" for letter in words)
    try:
        # fc-match always answers, if need be with a font that would draw empty boxes.
        (best,) = _fonts("fc-match", "sans" + pattern)
        if best not in _fonts("fc-list", pattern):
            return None
        index, _, file = best.partition(b" ")
        font = ImageFont.truetype(file, height - 2, int(index))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    left, top, right, bottom = map(round, font.getbbox(words, anchor="ls"))
    top, bottom = min(top, -round(0.75 * height)), max(bottom, round(0.25 * height))
    ink = Image.new("L", (max(right - left, 1) + 1, bottom - top))
    ImageDraw.Draw(ink).text((-left, -top), words, 255, font, anchor="ls")
    return np.asarray(ink.resize((ink.width, height)))


def _fonts(tool: str, pattern: str) -> list[bytes]:
    command = [tool, "--format", "%{index} %{file}\n", pattern]
    return subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.splitlines()


def draw(
    bgr: Bytes, rows: NDArray[np.float32], labels: Sequence[str], ids: Sequence[int] = ()
) -> Bytes:
    """A copy of the picture, with the best boxes on top. A negative ID is none."""
    canvas = np.array(bgr, order="C")
    line = max(round(max(canvas.shape) / 400), 1)
    for row, (*box, score, label) in reversed([*enumerate(rows.tolist())]):
        x1, y1, x2, y2 = map(round, box)
        colour = _colour(label, 0.6)
        track = f"#{ids[row]}" if ids and ids[row] >= 0 else ""
        text = Caption(f"{labels[int(label)]}{track} {score:.2f}", line)
        width, height, below = text.width, text.height, text.below
        top = max(y1 - height - below - 2, 0)
        cv2.rectangle(canvas, (x1, y1), (x2, y2), colour, line)
        cv2.rectangle(canvas, (x1, top), (x1 + width + 2, top + height + below + 2), colour, -1)
        text.write(canvas, x1 + 1, top + height + 2, (0, 0, 0))
    return canvas


def draw_masks(bgr: Bytes, masks: Sequence[Mask]) -> Bytes:
    """A copy of the picture, of any size, tinted by class. Each head's class 0 stays clear."""
    canvas, tinted = np.array(bgr, order="C"), 0
    for mask in masks:
        size, count = (canvas.shape[1], canvas.shape[0]), len(mask.labels)
        classes = cv2.resize(mask.classes, size, interpolation=cv2.INTER_NEAREST)
        palette = np.array([_colour(tinted + number, 1) for number in range(count)], np.uint8)
        shown = (classes > 0) & (classes < count)
        canvas[shown] = canvas[shown] // 2 + palette[classes[shown]] // 2
        tinted += count - 1
    return canvas


def _colour(number: float, saturation: float) -> list[float]:
    """Golden-ratio hues keep neighbouring classes apart."""
    return [255 * part for part in colorsys.hsv_to_rgb(number * 0.618 % 1, saturation, 1)]
