"""A frame's scene as further keys of its line. Masks, scans and grids are small PNGs in base64."""

import base64
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.results import Mask
from amr_trt.scene.records import Floats, Objects, Obstacles, Outputs, Recall, Scan

if TYPE_CHECKING:
    from amr_trt.scene.view import View

MASK_SIDE = 160
UNKNOWN_CM, CLEAR_CM = 0, 65535
MARKED_CELL = 100


def mask_keys(masks: Sequence[Mask]) -> dict[str, Any]:
    return {"masks": {mask.name: _png(_small(mask.classes)) for mask in masks}} if masks else {}


def add_outputs(line: dict[str, Any], outputs: Outputs) -> None:
    """An output that is off, or that this frame could not give, has no key."""
    if outputs.objects:
        line["frame_3d"] = outputs.objects.frame_id
        for row, detection in enumerate(line["detections"]):
            detection |= _place(outputs.objects, row)
    if outputs.scan:
        line["scan"] = _scan(outputs.scan)
    if grid := outputs.grid:
        line["grid"] = _cells(grid.cells.view(np.uint8), grid.origin_m[:2], grid.resolution_m)
    if outputs.obstacles and outputs.view:
        line["obstacles"] = _obstacles(outputs.obstacles, outputs.view)


def _place(objects: Objects, row: int) -> dict[str, Any]:
    place = {
        "placed_by": objects.sources[row],
        "range_m": _rounded(float(objects.ranges_m[row])),
        "centre_m": _vector(objects.centres_m[row]),
        "size_m": _vector(objects.sizes_m[row]),
    }
    if objects.velocities_mps is not None:
        place["velocity_mps"] = _vector(objects.velocities_mps[row])
    return place


def _scan(scan: Scan) -> dict[str, Any]:
    ranges_cm = np.nan_to_num(np.rint(scan.ranges_m * 100), nan=UNKNOWN_CM, posinf=CLEAR_CM)
    return {
        "angle_step_rad": round(scan.angle_step_rad, 7),
        "range_max_m": scan.range_max_m,
        "ranges_cm": _png(ranges_cm.astype(np.uint16)[None]),
    }


def _obstacles(obstacles: Obstacles, view: "View") -> dict[str, Any]:
    """Both clouds as seen from above, like the scan and the grid."""
    turn = np.eye(3) if obstacles.frame_id == view.level.child else view.rotation
    marks_m, ends_m = (cloud @ turn[:2].T for cloud in (obstacles.points_m, obstacles.ray_ends_m))
    cell_m = view.config.resolution_m
    marks = np.floor(marks_m / cell_m).astype(np.intp)
    corner = marks.min(0) if len(marks) else np.zeros(2, np.intp)
    x, y = (marks - corner).T
    cells = np.zeros((y.max(initial=0) + 1, x.max(initial=0) + 1), np.uint8)
    cells[y, x] = MARKED_CELL
    recalls = np.zeros_like(cells)
    for recall in reversed(Recall):  # The surest of a cell's marks counts.
        recalls[y[obstacles.recalls == recall], x[obstacles.recalls == recall]] = recall
    clear_cm = np.zeros((1, len(view.bearings_rad)), np.uint16)
    bearings = view.bearing_index(np.arctan2(ends_m[:, 1], ends_m[:, 0]))
    clear_cm[0, bearings] = np.rint(np.hypot(*ends_m.T) * 100)
    return {
        **_cells(cells, corner * cell_m, cell_m),
        "angle_step_rad": round(view.step_rad, 7),
        "clear_cm": _png(clear_cm),
        "recalls": _png(recalls),
    }


def _cells(cells: NDArray[np.uint8], origin_m: Any, resolution_m: float) -> dict[str, Any]:
    return {"origin_m": _vector(origin_m), "resolution_m": resolution_m, "cells": _png(cells)}


def _small(classes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    step = math.ceil(max(classes.shape) / MASK_SIDE)
    rows, columns = (min(step, side) // 2 for side in classes.shape)
    return classes[rows::step, columns::step]


def _png(values: NDArray[Any]) -> str:
    png = cv2.imencode(".png", np.ascontiguousarray(values), [cv2.IMWRITE_PNG_COMPRESSION, 9])[1]
    return base64.b64encode(png.tobytes()).decode()


def _vector(values: Floats) -> list[float | None] | None:
    parts = [_rounded(float(value)) for value in values]
    return None if None in parts else parts


def _rounded(value: float) -> float | None:
    """JSON has no NaN. Adding 0 turns -0.0 into 0.0."""
    return round(value, 3) + 0.0 if math.isfinite(value) else None
