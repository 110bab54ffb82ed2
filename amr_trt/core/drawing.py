"""Captions and colours, for all that draws on a picture."""

import colorsys
import re
import subprocess
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import cv2
import numpy as np

from amr_trt.core.image import Bytes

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


class CaptionRoom:
    """Finds each caption of a picture a place by its box, where it lies on no earlier one."""

    def __init__(self, width: float, height: float) -> None:
        self._width, self._height = width, height
        self._taken: list[tuple[float, float, float, float]] = []

    def place(
        self, box: Sequence[float], width: float, height: float
    ) -> tuple[float, float] | None:
        """Its top left corner, or None if there is no room."""
        x1, y1, x2, y2 = box
        if x1 > self._width or y1 > self._height:
            return None
        tops = [y1 - height, y2, y1 - 2 * height, y2 + height, y2 + 2 * height]
        if (x2 - x1) * (y2 - y1) > 4 * width * height:  # It would hide a small object.
            tops = [y1 - height, y1, y2 - height, y2, y1 + height]
        for top, left in product(tops, (x1, x2 - width)):
            x, y = max(min(left, self._width - width), 0), max(min(top, self._height - height), 0)
            right, bottom = x + width, y + height
            if not any(x < c and a < right and y < d and b < bottom for a, b, c, d in self._taken):
                self._taken.append((x, y, right, bottom))
                return x, y
        return None


def draw_captioned(
    canvas: Bytes, boxes: Sequence[tuple[Sequence[float], str, Sequence[float]]]
) -> None:
    """Each is corners, a caption and a colour. The first have the first choice of room."""
    line, room = max(round(max(canvas.shape) / 400), 1), CaptionRoom(*canvas.shape[1::-1])
    rounded = [[round(min(max(side, 0), 2**15)) for side in box] for box, _, _ in boxes]
    for (x1, y1, x2, y2), (_, _, colour) in zip(rounded[::-1], boxes[::-1], strict=True):
        cv2.rectangle(canvas, (x1, y1), (x2, y2), colour, line)
    for box, (_, words, colour) in zip(rounded, boxes, strict=True):
        text = Caption(words, line)
        width, height = text.width + 3, text.height + text.below + 3
        if place := room.place(box, width, height):
            x, y = map(int, place)
            cv2.rectangle(canvas, (x, y), (x + width - 1, y + height - 1), colour, -1)
            text.write(canvas, x + 1, y + text.height + 2, (0, 0, 0))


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


def class_colour(number: float, saturation: float) -> list[float]:
    """Golden-ratio hues keep neighbouring classes apart."""
    return [255 * part for part in colorsys.hsv_to_rgb(number * 0.618 % 1, saturation, 1)]
