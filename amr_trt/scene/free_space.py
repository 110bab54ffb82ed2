"""A class mask to a scan and a grid, through tables of the pixel that shows each place."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.errors import FrameError, suggest
from amr_trt.core.results import Mask
from amr_trt.scene.records import MARK_HEIGHT_M, Flags, Floats, Grid, Ints, Scan
from amr_trt.scene.view import View

_USUAL_FLOORS = ("floor", "drivable")
_NEAREST_M, _RANGE_RATIO = 0.1, 1.01
# The robot's body hides where each bearing starts. If it hides more than this, that is unknown.
_HIDDEN_START_M = 1.0
_UNSEEN, _OTHER, _FLOOR = 0, 1, 2  # In this order, so that the heads combine by their maximum.
_CELLS = np.array([-1, -1, 0], np.int8)

Heads = list[tuple[NDArray[np.uint8], NDArray[np.uint8]]]


class FreeSpace:
    def __init__(self, view: View) -> None:
        self._view, config = view, view.config
        count = int(np.log(config.max_range_m / _NEAREST_M) / np.log(_RANGE_RATIO))
        ranges_m = config.max_range_m * _RANGE_RATIO ** np.arange(-count, 1.0)
        index, inside, seen = view.fan(ranges_m)
        if not seen.any():
            raise FrameError(
                f"The camera sees no floor within {config.max_range_m:g} m. Check its pose and "
                "`ignore_polygons`, or raise `max_range_m`."
            )
        first = int(seen.any(0).argmax())
        self._latest_start_m = (
            np.maximum(ranges_m[inside.argmax(1)], ranges_m[first]) + _HIDDEN_START_M
        )
        self._ranges_m = ranges_m[first:]
        self._fan = index[:, first:].copy(), seen[:, first:].copy()
        if config.grid:
            self._lay_grid()

    def measure(self, masks: Sequence[Mask]) -> tuple[Scan | None, Grid | None]:
        return self._measure(self._heads(masks))

    def _measure(self, heads: Heads) -> tuple[Scan | None, Grid | None]:
        view, config = self._view, self._view.config
        states = _states(heads, *self._fan)
        started = _from_first(states != _UNSEEN)
        start_m = self._ranges_m[started.argmax(1)]
        stops = started & (states != _FLOOR)
        stop = stops.argmax(1)
        hit = states[np.arange(len(stop)), stop] == _OTHER
        # The edge lies between the last sample of floor and this one.
        hit_m = np.maximum(self._ranges_m[stop] / _RANGE_RATIO**0.5, start_m)
        scan = None
        if config.scan:
            ranges_m = np.where(hit, hit_m, np.where(stops.any(1), np.nan, np.inf))
            ranges_m[~started[:, -1] | (start_m > self._latest_start_m)] = np.nan
            scan = Scan(
                view.level.child,
                float(view.bearings_rad[0]),
                view.step_rad,
                float(self._ranges_m[0] / _RANGE_RATIO),
                config.max_range_m,
                ranges_m.astype(np.float32),
            )
        return scan, self._grid(heads, view.bearings_rad[hit], hit_m[hit]) if config.grid else None

    def unknown(self) -> tuple[Scan | None, Grid | None]:
        """For a picture that shows nothing."""
        return self._measure([])

    def _lay_grid(self) -> None:
        view, config = self._view, self._view.config
        half = int(config.max_range_m / config.resolution_m) + 1
        centres_m = (np.arange(-half, half) + 0.5) * config.resolution_m
        x_m, y_m = np.meshgrid(centres_m, centres_m)
        index, seen = view.floor_pixels(x_m, y_m)
        seen &= np.hypot(x_m, y_m) <= config.max_range_m
        if view.body is not None:
            seen &= ~view.body.take(index)
        left, top, width, height = cv2.boundingRect(seen.view(np.uint8))
        left, top = max(left - 1, 0), max(top - 1, 0)
        window = np.s_[top : top + height + 2, left : left + width + 2]
        self._cells = index[window].copy(), seen[window].copy()
        self._origin_m = (left - half) * config.resolution_m, (top - half) * config.resolution_m

    def _grid(self, heads: Heads, bearings_rad: Floats, ranges_m: Floats) -> Grid:
        """Past an obstacle's foot, its pixels only hide the floor: that is unknown."""
        cells = _CELLS.take(_states(heads, *self._cells))
        (left_m, bottom_m), cell_m = self._origin_m, self._view.config.resolution_m
        x = ((ranges_m * np.cos(bearings_rad) - left_m) / cell_m).astype(np.intp)
        y = ((ranges_m * np.sin(bearings_rad) - bottom_m) / cell_m).astype(np.intp)
        cells[y.clip(0, cells.shape[0] - 1), x.clip(0, cells.shape[1] - 1)] = 100
        return Grid(self._view.level.child, cell_m, (left_m, bottom_m, -MARK_HEIGHT_M), cells)

    def _heads(self, masks: Sequence[Mask]) -> Heads:
        """The classes of each head that knows floor, and what each of its numbers means."""
        lens, named = self._view.lens, self._view.config.floor_classes
        wanted = floor_labels([label for mask in masks for label in mask.labels], named)
        heads: Heads = []
        for mask in masks:
            if floors := [number for number, label in enumerate(mask.labels) if label in wanted]:
                assert mask.classes.shape == (lens.height, lens.width)
                meaning = np.full(256, _OTHER, np.uint8)
                meaning[floors], meaning[255] = _FLOOR, _UNSEEN
                heads.append((mask.classes, meaning))
        return heads


def floor_labels(labels: Sequence[str], named: Sequence[str]) -> Sequence[str]:
    """Those of all heads' `labels` that mean floor."""
    if not labels:
        raise FrameError("`floor_model` gives no masks. Name a segmentation model.")
    wanted = named or [label for label in _USUAL_FLOORS if label in labels] or ["floor"]
    if missing := [label for label in wanted if label not in labels]:
        raise FrameError(
            f"`floor_model` has no label `{missing[0]}`. Set `floor_classes`. "
            f"{suggest(missing[0], dict.fromkeys(labels))}"
        )
    return wanted


def _states(heads: Heads, index: Ints, seen: Flags) -> NDArray[np.uint8]:
    each = [cv2.LUT(classes.take(index), meaning) for classes, meaning in heads]
    states: NDArray[np.uint8] = np.maximum.reduce(each or [np.uint8(_UNSEEN)]) * seen
    return states


def _from_first(flags: Flags) -> Flags:
    """True from each row's first True on."""
    columns = np.arange(flags.shape[1], dtype=np.int16)
    first = np.where(flags.any(1), flags.argmax(1), len(columns)).astype(np.int16)
    onward: Flags = columns >= first[:, None]
    return onward
