"""The scene that a line holds, read back. Both sides of a comparison come through here."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.replay.scene.lines import CLEAR_CM, MARKED_CELL, UNKNOWN_CM
from amr_trt.scene.records import Floats, Recall

_NUMBERS = ("speed_percent", "person_m", "age_ms", "unseen_person_m")
SPACES = ("scan", "grid", "obstacles")

Labels = Mapping[str, Sequence[str]]  # Of each mask.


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
    masks: dict[str, NDArray[np.uint8]] = field(default_factory=dict)
    spaces: dict[str, Space] = field(default_factory=dict)
    speed_percent: float | None = None
    person_m: float | None = None
    age_ms: float | None = None
    unseen_person_m: float | None = None

    @classmethod
    def of(cls, line: Mapping[str, Any]) -> "StoredScene":
        detections = line["detections"]
        scene = cls(
            set(),
            [_place(detection) for detection in detections],
            {name: _pixels(text, np.uint8) for name, text in line.get("masks", {}).items()},
            {name: _space(line[name]) for name in SPACES if name in line},
            *(_number(line.get(key)) for key in _NUMBERS),
        )
        given = {
            "3D boxes": "frame_3d" in line,
            "velocities": any("velocity_mps" in detection for detection in detections),
            "the speed limit": scene.speed_percent is not None,
            "the scan": "scan" in line,
            "the grid": "grid" in line,
            "obstacles": "obstacles" in line,
            **{f"the mask `{name}`": True for name in scene.masks},
        }
        scene.outputs = {name for name, there in given.items() if there}
        return scene


def _place(detection: Mapping[str, Any]) -> Place:
    id = detection.get("id")
    vectors = (detection.get(key) for key in ("centre_m", "size_m", "velocity_mps"))
    return Place(
        id if type(id) is int else None,
        _number(detection.get("range_m")),
        *(None if vector is None else _vector(vector, 3) for vector in vectors),
    )


def _space(stored: Mapping[str, Any]) -> Space:
    clear_m: Floats = np.empty((0, 2))
    marks_m, angles_rad = clear_m, clear_m[:, 0]
    if text := stored.get("ranges_cm") or stored.get("clear_cm"):
        (ranges_cm,) = _pixels(text, np.uint16)
        steps = np.arange(len(ranges_cm)) - (len(ranges_cm) - 1) / 2
        angles_rad = steps * _finite(stored["angle_step_rad"])
        ranges_m = np.minimum(ranges_cm / 100, _finite(stored.get("range_max_m", CLEAR_CM)))
        clear_m = np.stack([np.cos(angles_rad), np.sin(angles_rad)], -1) * ranges_m[:, None]
        marks_m = clear_m[(ranges_cm != UNKNOWN_CM) & (ranges_cm != CLEAR_CM)]
    if "cells" in stored:
        cells = np.argwhere(_pixels(stored["cells"], np.uint8) == MARKED_CELL)[:, ::-1]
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
