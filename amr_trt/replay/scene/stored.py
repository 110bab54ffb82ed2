"""A frame's scene as further keys of its line: how they are written, and how they are read back.

Masks, scans and grids are small PNGs in base64. Both sides of a comparison are read from a line,
so that both have been rounded alike.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.results import Detections, Mask
from amr_trt.replay.scene.details import detail_outputs, read_details
from amr_trt.replay.scene.tags import read_tags
from amr_trt.scene.events import Outputs
from amr_trt.scene.records import Floats, Ints, Objects, Obstacles, Recall, Scan
from amr_trt.scene.tags.sighting import TagSighting
from amr_trt.tasks.segmentation.comparison import as_stored

if TYPE_CHECKING:
    from amr_trt.scene.view import View

_UNKNOWN_CM, _CLEAR_CM = 0, 65535
_MARKED_CELL = 100
_NUMBERS = ("speed_percent", "person_m", "age_ms", "unseen_person_m")
_SPACES = ("scan", "grid", "obstacles", "lidar")

MaskLabels = Mapping[str, Sequence[str]]  # By each mask's name. A run stores them only once.


class Place(NamedTuple):
    """Of one detection. Each is None where it is off or unknown."""

    id: int | None = None
    range_m: float | None = None
    centre_m: list[float] | None = None
    size_m: list[float] | None = None
    velocity_mps: list[float] | None = None


class Space(NamedTuple):
    """N x 2, from under the camera: what is in the way, and the ends of the rays that are clear.

    A ray that is unknown has no length. `marks_m` are this frame's own, and `all_m` has the
    remembered ones too, of which `remembered_m` do not rest on a doubtful box. That is None in a
    run that had no memory.
    """

    marks_m: Floats
    clear_m: Floats
    bearings_rad: Floats
    all_m: Floats
    remembered_m: Floats | None = None


@dataclass
class StoredScene:
    """`outputs` names those that the frame gave."""

    outputs: set[str] = field(default_factory=set)
    places: list[Place] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    spaces: dict[str, Space] = field(default_factory=dict)
    speed_percent: float | None = None
    person_m: float | None = None
    age_ms: float | None = None
    unseen_person_m: float | None = None
    tags: TagSighting | None = field(default=None, kw_only=True)
    details: Detections | None = field(default=None, kw_only=True)
    dots: Floats | None = field(default=None, kw_only=True)  # As `Seen` has them.

    @classmethod
    def of(cls, line: Mapping[str, Any], labels: MaskLabels | None = None) -> "StoredScene":
        detections = line["detections"]
        scene = cls(
            set(),
            [_place(detection) for detection in detections],
            _masks(line.get("masks", {}), labels or {}),
            {name: _space(line[name]) for name in _SPACES if name in line},
            *(_number(line.get(key)) for key in _NUMBERS),
            tags=read_tags(line) if "tags" in line else None,
            details=read_details(line),
        )
        given = {
            "3D boxes": "frame_3d" in line,
            "velocities": any("velocity_mps" in detection for detection in detections),
            "the speed limit": scene.speed_percent is not None,
            "the scan": "scan" in line,
            "the grid": "grid" in line,
            "obstacles": "obstacles" in line,
            "the lidar": "lidar" in line,
            "tags": "tags" in line,
            **{f"the mask `{mask.name}`": True for mask in scene.masks},
            **detail_outputs(scene.details),
        }
        scene.outputs = {name for name, there in given.items() if there}
        return scene


# Writing.


def mask_keys(masks: Sequence[Mask]) -> dict[str, Any]:
    return {"masks": {mask.name: _png(as_stored(mask).classes) for mask in masks}} if masks else {}


def add_outputs(line: dict[str, Any], outputs: Outputs) -> None:
    """An output that is off, or that this frame could not give, has no key."""
    if objects := outputs.objects:
        line["frame_3d"] = objects.frame_id
        for row, detection in enumerate(line["detections"]):
            detection |= _place_keys(objects, row)
        for row in range(len(line["detections"]), len(objects.labels)):
            id = int(objects.ids[row])
            named = {"label": objects.labels[row], "id": id if id >= 0 else None}
            line.setdefault("followed", []).append(named | _place_keys(objects, row))
    if outputs.scan:
        line["scan"] = _scan_keys(outputs.scan)
    if grid := outputs.grid:
        line["grid"] = _cell_keys(grid.cells.view(np.uint8), grid.origin_m[:2], grid.resolution_m)
    if outputs.obstacles and outputs.view:
        line["obstacles"] = _obstacle_keys(outputs.obstacles, outputs.view)


def _place_keys(objects: Objects, row: int) -> dict[str, Any]:
    place = {
        "placed_by": objects.sources[row],
        "range_m": _rounded(float(objects.ranges_m[row])),
        "centre_m": _rounded_vector(objects.centres_m[row]),
        "size_m": _rounded_vector(objects.sizes_m[row]),
    }
    if objects.velocities_mps is not None:
        place["velocity_mps"] = _rounded_vector(objects.velocities_mps[row])
    return place


def _scan_keys(scan: Scan) -> dict[str, Any]:
    ranges_cm = np.nan_to_num(np.rint(scan.ranges_m * 100), nan=_UNKNOWN_CM, posinf=_CLEAR_CM)
    return {
        "angle_step_rad": round(scan.angle_step_rad, 7),
        "range_max_m": scan.range_max_m,
        "ranges_cm": _png(ranges_cm.astype(np.uint16)[None]),
    }


def _obstacle_keys(obstacles: Obstacles, view: "View") -> dict[str, Any]:
    """Both clouds as seen from above, like the scan and the grid."""
    turn = np.eye(3) if obstacles.frame_id == view.level.child else view.rotation
    marks_m, ends_m = (cloud @ turn[:2].T for cloud in (obstacles.points_m, obstacles.ray_ends_m))
    clear_cm = np.zeros((1, len(view.bearings_rad)), np.uint16)
    bearings = view.bearing_index(np.arctan2(ends_m[:, 1], ends_m[:, 0]))
    clear_cm[0, bearings] = np.rint(np.hypot(*ends_m.T) * 100)
    return {
        **mark_keys(marks_m, obstacles.recalls, view.config.resolution_m),
        "angle_step_rad": round(view.step_rad, 7),
        "clear_cm": _png(clear_cm),
    }


def mark_keys(marks_m: Floats, recalls: Ints, cell_m: float) -> dict[str, Any]:
    marks = np.floor(marks_m / cell_m).astype(np.intp)
    corner = marks.min(0) if len(marks) else np.zeros(2, np.intp)
    x, y = (marks - corner).T
    cells = np.zeros((y.max(initial=0) + 1, x.max(initial=0) + 1), np.uint8)
    cells[y, x] = _MARKED_CELL
    surest = np.zeros_like(cells)
    for recall in reversed(Recall):
        surest[y[recalls == recall], x[recalls == recall]] = recall
    return {**_cell_keys(cells, corner * cell_m, cell_m), "recalls": _png(surest)}


def _cell_keys(cells: NDArray[np.uint8], origin_m: Any, resolution_m: float) -> dict[str, Any]:
    return {
        "origin_m": _rounded_vector(origin_m),
        "resolution_m": resolution_m,
        "cells": _png(cells),
    }


def _png(values: NDArray[Any]) -> str:
    png = cv2.imencode(".png", np.ascontiguousarray(values), [cv2.IMWRITE_PNG_COMPRESSION, 9])[1]
    return base64.b64encode(png.tobytes()).decode()


def _rounded_vector(values: Floats) -> list[float | None] | None:
    parts = [_rounded(float(value)) for value in values]
    return None if None in parts else parts


def _rounded(value: float) -> float | None:
    """JSON has no NaN. Adding 0 turns -0.0 into 0.0."""
    return round(value, 3) + 0.0 if math.isfinite(value) else None


# Reading.


def _masks(pngs: Mapping[str, str], labels: MaskLabels) -> list[Mask]:
    return [
        Mask(name, tuple(labels.get(name, ())), _pixels(png, np.uint8))
        for name, png in pngs.items()
    ]


def _place(detection: Mapping[str, Any]) -> Place:
    id = detection.get("id")
    centre_m, size_m, velocity_mps = map(detection.get, ("centre_m", "size_m", "velocity_mps"))
    return Place(
        id if type(id) is int else None,
        _number(detection.get("range_m")),
        None if centre_m is None else _vector(centre_m, 3),
        None if size_m is None else _vector(size_m, 3),
        None if velocity_mps is None else _vector(velocity_mps, 3),
    )


def _space(stored: Mapping[str, Any]) -> Space:
    clear_m: Floats = np.empty((0, 2))
    marks_m, angles_rad = clear_m, clear_m[:, 0]
    if text := stored.get("ranges_cm") or stored.get("clear_cm"):
        (ranges_cm,) = _pixels(text, np.uint16)
        steps = np.arange(len(ranges_cm)) - (len(ranges_cm) - 1) / 2
        angles_rad = steps * _finite(stored["angle_step_rad"])
        ranges_m = np.minimum(ranges_cm / 100, _finite(stored.get("range_max_m", _CLEAR_CM)))
        clear_m = np.stack([np.cos(angles_rad), np.sin(angles_rad)], -1) * ranges_m[:, None]
        marks_m = clear_m[(ranges_cm != _UNKNOWN_CM) & (ranges_cm != _CLEAR_CM)]
    if "cells" in stored:
        cells = np.argwhere(_pixels(stored["cells"], np.uint8) == _MARKED_CELL)[:, ::-1]
        marks_m = (cells + 0.5) * _finite(stored["resolution_m"]) + _vector(stored["origin_m"], 2)
        if "recalls" in stored:
            recalls = _pixels(stored["recalls"], np.uint8)[cells[:, 1], cells[:, 0]]
            seen_m, kept_m = (marks_m[recalls == r] for r in (Recall.SEEN, Recall.REMEMBERED))
            return Space(seen_m, clear_m, angles_rad, marks_m, kept_m)
    return Space(marks_m, clear_m, angles_rad, marks_m)


def _pixels(text: str, kind: type) -> NDArray[Any]:
    data = np.frombuffer(base64.b64decode(text), np.uint8)
    try:
        pixels = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    except cv2.error:
        pixels = None
    if pixels is None or pixels.ndim != 2 or pixels.dtype != kind:
        raise ValueError("not a grey PNG")
    return np.asarray(pixels)


def _vector(values: Any, length: int) -> list[float]:
    if len(values) != length:
        raise ValueError(f"not {length} numbers")
    return [_finite(value) for value in values]


def _number(value: Any) -> float | None:
    return None if value is None else _finite(value)


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError("not a number")
    return float(value)
