"""Depth images, and their match to colour images by stamp."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.scene.records import Floats

_KEEP = 16  # Half a second at 30 fps, for a slow model's results.
_LEAST_SIDE = 8
_DIGEST_ROWS = 16
_SILENT_NS = 500 * 10**6
WAIT_NS = 250 * 10**6  # How long after its image a depth may come, in the nodes and in replay.


@dataclass(slots=True)
class Depth:
    """`values` is height x width: integers in millimetres, or floats in metres. It is kept."""

    values: NDArray[Any]
    stamp_ns: int
    frame_id: str = ""
    repeated_s: float | None = None  # For how long the camera has sent only earlier images.

    @property
    def digest(self) -> int | None:
        """None where there is nothing but holes, which a working camera repeats exactly."""
        rows = np.ascontiguousarray(self.values[:: max(len(self.values) // _DIGEST_ROWS, 1)])
        return None if np.isnan(metres(rows[:, ::8])).all() else zlib.crc32(rows.data)


def unit_of(values: NDArray[Any]) -> tuple[float, float]:
    """In metres, and the least value that means out of range."""
    return (1.0, 1e4) if values.dtype.kind == "f" else (0.001, 65535)


def metres(values: NDArray[Any]) -> Floats:
    """Holes become NaN, and so does what is out of range."""
    scale, most = unit_of(values)
    depth_m = values.astype(np.float32)
    depth_m[~((depth_m > 0) & (depth_m < most))] = np.nan
    depth_m *= scale
    return depth_m


class DepthBuffer:
    def __init__(self, tolerance_ms: float) -> None:
        self._tolerance_ns = round(tolerance_ms * 1e6)
        self._recent: tuple[Depth, ...] = ()
        self._first_asked_ns: int | None = None

    def add(self, depth: Depth) -> None:
        earlier = [old for old in self._recent if old.stamp_ns < depth.stamp_ns]
        self._recent = (*earlier[1 - _KEEP :], depth)

    def awaits(self, stamp_ns: int) -> bool:
        """Whether depth is coming in, and its next image should suit this stamp better."""
        stamps = [depth.stamp_ns for depth in self._recent[-2:]]
        if not stamps:  # The first frames wait for the first depth.
            self._first_asked_ns = self._first_asked_ns or stamp_ns
            return abs(stamp_ns - self._first_asked_ns) < WAIT_NS
        period_ns = stamps[-1] - stamps[0]
        near_ns = min(period_ns // 2, self._tolerance_ns)
        return near_ns < stamp_ns - stamps[-1] < max(_SILENT_NS, 1.5 * period_ns)

    def match(self, frame: Frame, model: str = "") -> Depth:
        """`model` names the depth model that fills this buffer, if no topic does."""
        if not (recent := self._recent):
            fix = "Remap `depth` to it, or set `depth` to false."
            raise FrameError(f"No depth has come. {f'Check `{model}`.' if model else fix}")
        depth = min(recent, key=lambda depth: abs(depth.stamp_ns - frame.stamp_ns))
        if (off_ns := abs(depth.stamp_ns - frame.stamp_ns)) > self._tolerance_ns:
            fix = "Check that it still comes, synchronised with the image."
            if model:
                fix = f"Lower the camera's rate until `{model}` and the detector take every frame."
            raise FrameError(
                f"The nearest depth is {off_ns / 1e6:.0f} ms from the image's stamp, over "
                f"`depth_tolerance_ms`. {fix}"
            )
        (height, width), image = depth.values.shape, frame.image
        fix = "Use depth that is aligned to the colour image."
        if abs(width * image.height / image.width - height) > 1:
            raise FrameError(
                f"Depth is {width}x{height}, but the image is {image.width}x{image.height}. {fix}"
            )
        if min(width, height) < _LEAST_SIDE:
            raise FrameError(
                f"Depth is {width}x{height}. Send at least {_LEAST_SIDE} pixels a side."
            )
        return depth
