"""A frame's scene drawn for the report and the video: on its picture, and from above."""

import base64
import math
from collections.abc import Sequence

import cv2
import numpy as np

from amr_trt.core.drawing import class_colour, draw_captioned
from amr_trt.core.image import Bytes
from amr_trt.replay.golden import StoredFrame
from amr_trt.replay.scene.details import draw_details
from amr_trt.replay.scene.stored import Place, StoredScene
from amr_trt.scene.records import Floats
from amr_trt.scene.tags.sighting import draw_tags
from amr_trt.tasks.boxes.changes import KINDS, Change
from amr_trt.tasks.segmentation.task import draw_masks

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_DARK, _RING, _WHITE, _RED = (39, 33, 28), (110, 100, 90), (255, 255, 255), (82, 82, 255)
# What is clear, and what is marked. The scan lies on top.
_COLOURS = {
    "obstacles": ((110, 75, 45), _RED),
    "lidar": (_DARK, (255, 220, 90)),
    "grid": (_DARK, (32, 176, 255)),
    "scan": ((70, 120, 50), (32, 176, 255)),
}


def annotated(
    bgr: Bytes,
    frame: StoredFrame,
    names: Sequence[str],
    scale: float = 1.0,
    changes: Sequence[Change] = (),
) -> Bytes:
    """`bgr` is the frame's picture, `scale` times as large. `names` holds its boxes' labels.

    `changes` from a golden run are drawn in red.
    """
    scene = frame.scene
    picture = draw_masks(
        draw_details(bgr, scene.details, scale), [mask for mask in scene.masks if mask.labels]
    )
    if scene.dots is not None:
        _draw_dots(picture, scene.dots, scale)
    draw_tags(picture, scene.tags.tags if scene.tags else (), scale)
    boxes: list[tuple[Sequence[float], str, Sequence[float]]]
    boxes = [(c.object.box, f"{c.kind} {c.object.label}", _RED) for c in changes if c.kind in KINDS]
    for (label, score, box), place in zip(frame.found, scene.places, strict=True):
        words = " ".join([f"{label} {score:.2f}", *_facts(place)])
        boxes.append((box, words, class_colour(names.index(label), 0.6)))
    draw_captioned(picture, [([scale * x for x in box], text, ink) for box, text, ink in boxes])
    line = round(20 * _font_scale(picture) / 0.5)
    notes = [f"limit {scene.speed_percent:.0f}%"] if scene.speed_percent is not None else []
    notes += [f"predicted from {scene.age_ms:.0f} ms ago"] if scene.age_ms else []
    for number, text in enumerate(notes):
        _write(picture, text, 6, len(picture) - 8 - number * line)
    return picture


def from_above(scene: StoredScene, side: int, range_m: float) -> Bytes:
    """The camera looks up, from the bottom or with a lidar from the middle.

    A ring is a metre, or five past 10 m.
    """
    plan = np.full((side, side, 3), _DARK, np.uint8)
    scale, camera = side / range_m / 1.25, (side // 2, side * 9 // 10)
    if "lidar" in scene.spaces:
        scale, camera = side / range_m / 2.1, (side // 2, side // 2)

    def pixels(points_m: Floats) -> list[list[int]]:
        places: list[list[int]] = np.rint(camera - points_m[:, ::-1] * scale).astype(int).tolist()
        return places

    spaces = [(scene.spaces[name], *_COLOURS[name]) for name in _COLOURS if name in scene.spaces]
    for space, clear, _ in spaces:
        cv2.fillPoly(plan, [np.array([camera, *pixels(space.clear_m)], np.int32)], clear)
    for metres in range(0, math.floor(range_m) + 1, 1 if range_m <= 10 else 5)[1:]:
        cv2.circle(plan, camera, round(metres * scale), _RING, 1, cv2.LINE_AA)
        if side >= 200:
            at = camera[0] + 3, camera[1] - round(metres * scale) - 3
            cv2.putText(plan, f"{metres} m", at, _FONT, side / 1100, _WHITE, 1, cv2.LINE_AA)
    for space, _, marked in spaces:
        for point in pixels(space.all_m):
            cv2.circle(plan, point, max(side // 200, 1), marked, cv2.FILLED)
    return plan


def scaled(bgr: Bytes, scale: float) -> Bytes:
    height, width = (max(round(side * scale), 1) for side in bgr.shape[:2])
    return np.asarray(cv2.resize(bgr, (width, height), interpolation=cv2.INTER_AREA))


def jpeg(bgr: Bytes) -> str:
    """In base64."""
    data = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    return base64.b64encode(data.tobytes()).decode()


def _draw_dots(picture: Bytes, dots: Floats, scale: float) -> None:
    """From red at 1 m, through green, to blue at 30 m."""
    levels = np.interp(np.log(dots[:, 2] + 1e-6), np.log([1, 30]), [235, 20]).astype(np.uint8)
    palette = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_TURBO)[:, 0].tolist()
    radius = max(max(picture.shape) // 700, 1)
    for place, level in zip(np.rint(dots[:, :2] * scale).astype(int).tolist(), levels, strict=True):
        cv2.circle(picture, place, radius, palette[level], cv2.FILLED)


def _facts(place: Place) -> list[str]:
    facts = [] if place.id is None else [f"#{place.id}"]
    facts += [] if place.range_m is None else [f"{place.range_m:.1f} m"]
    return facts + ([f"{math.hypot(*place.velocity_mps):.1f} m/s"] if place.velocity_mps else [])


def _font_scale(picture: Bytes) -> float:
    return max(max(picture.shape) / 1200, 0.4)


def _write(picture: Bytes, text: str, x: int, y: int) -> None:
    scale = _font_scale(picture)
    weight = max(round(scale * 1.5), 1)
    (width, height), below = cv2.getTextSize(text, _FONT, scale, weight)
    x = max(min(x, picture.shape[1] - width), 0)
    cv2.rectangle(picture, (x - 1, y - height - 2), (x + width, y + below - 1), _DARK, cv2.FILLED)
    cv2.putText(picture, text, (x, y), _FONT, scale, _WHITE, weight, cv2.LINE_AA)
