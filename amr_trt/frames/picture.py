"""Whether a frame shows the world as it is now, judged from a few thousand of its pixels."""

import zlib
from dataclasses import dataclass

import numpy as np

from amr_trt.frames.encodings import TWO_PLANES, Layout, pixel_bytes
from amr_trt.frames.frame import Bytes, Image
from amr_trt.frames.health import Fault, Problem

BLANK = frozenset({Fault.COVERED, Fault.FEATURELESS})  # A near wall can explain these.
_REMEMBERED = 64
_SIDE = 48
_YUV = TWO_PLANES | {Layout.YUYV, Layout.UYVY}
_YUV_BLACK, _YUV_WHITE = 16, 235
_DARK = 14  # Levels above black.
_FLAT = 0.4  # Levels of deviation, without the noise.


def brightness(image: Image) -> Bytes:
    """A grid over the whole image. A colour counts as its strongest channel."""
    size, places = pixel_bytes(image.layout), (np.arange(_SIDE) + 0.5) / _SIDE
    # Even ones, which are all of one colour in a Bayer pattern.
    rows, columns = ((places * side).astype(np.intp) & ~1 for side in (image.height, image.width))
    at = (rows * image.step)[:, None] + columns * size
    second = image.layout is Layout.UYVY or (image.layout is Layout.MONO16 and not image.big_endian)
    channels = range(3) if size >= 3 else [int(second)]
    grid: Bytes = np.maximum.reduce([image.data[channel:][at] for channel in channels])
    return grid


def is_covered(grid: Bytes, layout: Layout) -> bool:
    """Dark and without shapes. A dim scene still has shapes, and a blank wall is not dark."""
    if grid.sum() > grid.size * (_DARK + _YUV_BLACK * (layout in _YUV)):
        return False
    # Neighbours share the scene and not the noise, of which a covered sensor has much.
    levels = grid - grid.mean()
    shared = ((levels[1:] * levels[:-1]).mean() + (levels[:, 1:] * levels[:, :-1]).mean()) / 2
    return bool(shared < _FLAT**2 + 3 * levels.var() / _SIDE)


def is_clipped(grid: Bytes, layout: Layout) -> bool:
    """Pure white has no noise, so a working camera repeats it exactly."""
    return bool(grid.min() >= (_YUV_WHITE if layout in _YUV else 255))


@dataclass(frozen=True)
class Checks:
    """A camera's settings. 0 turns one off."""

    covered_s: float = 2.0
    frozen_s: float = 3.0
    max_age_s: float = 1.0


@dataclass(frozen=True)
class Glance:
    """It owns its samples, and so outlives the frame's pixels."""

    grid: Bytes
    layout: Layout
    digest: int | None


def glance(image: Image) -> Glance:
    grid = brightness(image)
    digest = None if is_clipped(grid, image.layout) else zlib.crc32(grid.data)
    return Glance(grid, image.layout, digest)


def judge_picture(glance: Glance, checks: Checks) -> Problem | None:
    if checks.covered_s and is_covered(glance.grid, glance.layout):
        return Problem(Fault.COVERED, "Its frames are black. Uncover its lens, or light the scene.")
    return None


def judge_age(age_s: float, checks: Checks) -> Problem | None:
    if not 0 < checks.max_age_s < abs(age_s):
        return None
    if age_s < 0:
        return Problem(Fault.FUTURE_STAMPS, f"Its stamps are {-age_s:.1f} s ahead of our clock.")
    return Problem(Fault.OLD_STAMPS, f"Its stamps are {age_s:.1f} s old.")


class Repeats:
    """Notices a stream that is frozen, or goes round a ring of old buffers."""

    def __init__(self) -> None:
        self._seen: dict[int, None] = {}
        self._new_s = 0.0

    def add(self, digest: int, now_s: float) -> float | None:
        """How long the stream has repeated earlier digests, or None if this one is new."""
        if digest in self._seen:
            return max(now_s - self._new_s, 0.0)
        self._seen[digest], self._new_s = None, now_s
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        return None
