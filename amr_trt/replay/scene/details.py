"""Instance masks, keypoints and depth maps in a frame's line: written, read, compared and drawn."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from amr_trt.core.image import Bytes
from amr_trt.core.results import DepthMap, Detections, Named
from amr_trt.replay.tolerances import Tolerances
from amr_trt.tasks.boxes.changes import Change
from amr_trt.tasks.depth.comparison import changed_share, thinned
from amr_trt.tasks.depth.task import draw_depth
from amr_trt.tasks.instances.comparison import GRID, changed_percent, from_grids, on_grid
from amr_trt.tasks.instances.task import draw_instances
from amr_trt.tasks.poses.comparison import shift_percents
from amr_trt.tasks.poses.task import draw_poses

OF_EACH_BOX = MASKS, KEYPOINTS = "instance masks", "keypoints"


def with_details(line: dict[str, Any], found: Detections) -> dict[str, Any]:
    """The same line, which has `found`'s boxes already."""
    for row, detection in enumerate(line["detections"]):
        if found.instances is not None:
            detection["mask"] = _text(np.packbits(on_grid(found, row)))
        if found.keypoints is not None:
            detection["keypoints"] = found.keypoints[row].astype(float).round(2).tolist()
    if found.depth:
        values = thinned(found.depth).values
        scale = float(np.nanmax(np.abs(values), initial=0)) or 1.0
        line["depth_map"] = {
            "metric": found.depth.metric,
            "width": values.shape[1],
            "scale": scale,
            "values": _text((values / scale).astype("<f2")),
        }
    return line


def read_details(line: Mapping[str, Any]) -> Detections | None:
    """With a row for each of the line's detections, in which only the box is filled in."""
    detections, stored = line["detections"], line.get("depth_map")
    keys = {key for detection in detections for key in ("mask", "keypoints") if key in detection}
    if not keys and stored is None:
        return None
    found = Detections.of([one["box"] for one in detections], *np.zeros((2, len(detections))))
    if "mask" in keys:
        grids = [np.unpackbits(_array(one["mask"], "u1")).reshape(GRID, GRID) for one in detections]
        found.instances = from_grids(grids, found.boxes)
    if "keypoints" in keys:
        points = found.keypoints = np.array([one["keypoints"] for one in detections], np.float32)
        if points.shape[2:] != (3,) or not np.isfinite(points).all():
            raise ValueError("a keypoint is not three numbers")
    if stored is not None:
        values = _array(stored["values"], "<f2").astype(np.float32) * float(stored["scale"])
        if not values.size or np.isinf(values).any():
            raise ValueError("not a depth map")
        found.depth = DepthMap(values.reshape(-1, stored["width"]), bool(stored["metric"]))
    return found


def detail_outputs(found: Detections | None) -> dict[str, bool]:
    if found is None:
        return {}
    depth = f"{'metric' if found.depth and found.depth.metric else 'relative'} depth"
    given = {MASKS: found.instances, KEYPOINTS: found.keypoints, depth: found.depth}
    return {name: each is not None for name, each in given.items()}


def detail_changes(
    details: Sequence[Detections | None],
    found: Sequence[Sequence[Named]],
    changes: Sequence[Change],
    limits: Tolerances,
) -> dict[str, tuple[float, str]]:
    """By title: how far the frame is off, or 0 within the tolerance; and what happened.

    `details` and `found` are each the golden run's and then this one's.
    """
    old, new = details
    if old is None or new is None:
        return {}
    rows = {id(one): slice(row, row + 1) for side in found for row, one in enumerate(side)}
    pairs = [
        (after.label, old[rows[id(before)]], new[rows[id(after)]])
        for kind, before, after in changes
        if before and after and kind == "same"  # Any other box is reported as a box.
    ]
    off: dict[str, tuple[float, str]] = {}
    if pairs and old.instances is not None and new.instances is not None:
        percent, label = max((changed_percent(a, b), label) for label, a, b in pairs)
        off["An instance mask changed"] = (
            percent * (percent > limits.max_instance_change),
            f"{percent:.0f}% of the mask of a {label}",
        )
    if pairs and old.keypoints is not None and new.keypoints is not None:
        percent, label = max((float(shift_percents(a, b).max()), label) for label, a, b in pairs)
        off["A keypoint moved"] = (
            percent * (percent > limits.max_keypoint_shift),
            f"by {percent:.0f}% of the box of a {label}" if percent < 100 else "it came or went",
        )
    if old.depth and new.depth and old.depth.metric == new.depth.metric:
        percent = 100 * changed_share(old.depth, new.depth, limits.max_depth_change)
        off["The depth map changed"] = (
            percent * (percent > limits.max_mask_change),
            f"{percent:.3g}% of its pixels, by over {limits.max_depth_change:g}%",
        )
    return off


def draw_details(bgr: Bytes, found: Detections | None, scale: float) -> Bytes:
    """`bgr` is the frame's picture, `scale` times as large."""
    if found is None:
        return bgr
    found = found.with_boxes(found.boxes * scale)
    if found.instances is not None:
        found.instances = replace(found.instances, image_size=(bgr.shape[1], bgr.shape[0]))
    return draw_poses(draw_instances(draw_depth(bgr, found.depth), found), found.keypoints)


def _text(values: np.ndarray[Any, Any]) -> str:
    return base64.b64encode(values.tobytes()).decode()


def _array(text: str, kind: str) -> np.ndarray[Any, Any]:
    return np.frombuffer(base64.b64decode(text), kind)
