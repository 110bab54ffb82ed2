"""Captions and colours, for all that draws on a picture."""

import colorsys
import re
import subprocess
from collections.abc import Sequence
from functools import lru_cache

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
