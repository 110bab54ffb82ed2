"""Each box's place: from depth where that shows the object, and else from its foot.

`fusion` then improves on it, where there is a lidar.
"""

from dataclasses import dataclass

import numpy as np

from amr_trt.core.instances import InstanceMasks
from amr_trt.core.results import Detections, Result
from amr_trt.scene import labels
from amr_trt.scene.bodies import Found
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.depth import Depth, metres
from amr_trt.scene.feet import Feet, find_feet
from amr_trt.scene.records import Flags, Floats, Ints
from amr_trt.scene.transforms import moved
from amr_trt.scene.view import View

_SIDE = 16  # Depth is sampled on a grid of this many points a side, in each box.
_SHARES = (np.stack(np.meshgrid(*[np.arange(_SIDE)] * 2), -1).reshape(-1, 2) + 0.5) / _SIDE
_WEIGHTS = np.sin(np.pi * _SHARES).prod(1).astype(np.float32)  # The middle is likeliest the object.
_WEIGHTS /= _WEIGHTS.sum()
# With less depth than this, what is left may be only the background around the object.
_MIN_COVER = 0.4
_ANCHOR_SHARE = 0.4  # Under a half, as more shows behind a chair or a person than in front.
_TRIM = 0.03
USUAL_DEPTH_M = 0.5


@dataclass(slots=True)
class Places:
    """NaN for a box with no usable range. `bounds_m` is N x 2 x 3: the least, then the most.

    `by_depth` says that depth shows the object. Where `by_lidar` does too, the figures are its.
    """

    feet: Feet
    by_depth: Flags
    ranges_m: Floats
    tops_m: Floats
    bounds_m: Floats
    by_lidar: Flags | None = None

    @property
    def kinds(self) -> Flags | Ints:
        """0 for the foot, 1 for depth and 2 for a lidar."""
        return self.by_depth if self.by_lidar is None else np.where(self.by_lidar, 2, self.by_depth)

    @property
    def sources(self) -> list[str]:
        ranged = np.isfinite(self.ranges_m).astype(int) + self.kinds
        return [("none", "ground", "depth", "lidar")[source] for source in ranged.tolist()]


def place(view: View, found: Detections, depth: Depth | None, pose: Floats | None) -> Places:
    """`pose` takes the level frame to that of the bounds. With None, they are left NaN."""
    boxes = found.boxes.astype(float)
    feet = find_feet(view, boxes, found.instances)
    ranges_m = np.where(feet.cut, np.nan, feet.ranges_m)
    bounds_m = np.full((len(boxes), 2, 3), np.nan)
    by_depth, tops_m = np.zeros(len(boxes), bool), feet.heights_m.copy()
    if pose is not None:
        halves = np.stack([feet.radii_m, feet.radii_m, feet.heights_m / 2], -1)
        centres = moved(pose, np.concatenate([feet.centres_m, halves[:, 2:]], 1))
        bounds_m[:, 0], bounds_m[:, 1] = centres - halves, centres + halves
    if depth is not None and len(boxes):
        surfaces = _find_surfaces(view, boxes, found.instances, depth, pose)
        # Nothing stands beyond its own foot: there, depth saw through glass or past a thin thing.
        beyond = surfaces.ranges_m > 1.25 * feet.distances_m + 0.3
        by_depth = np.isfinite(surfaces.ranges_m) & ~beyond
        ranges_m[by_depth] = surfaces.ranges_m[by_depth]
        tops_m[by_depth] = surfaces.tops_m[by_depth]
        if surfaces.bounds_m is not None:
            bounds_m[by_depth] = surfaces.bounds_m[by_depth]
    ranges_m[feet.own], by_depth[feet.own] = np.nan, False
    bounds_m[np.isnan(ranges_m)] = np.nan
    return Places(feet, by_depth, ranges_m, tops_m, bounds_m)


def founds_of(result: Result, places: Places, config: SceneConfig) -> list[Found]:
    """The detections that the memory must know of: movers, and what depth does not show."""
    feet = places.feet
    shown = places.by_depth & ~((feet.heights_m < 2 * config.min_height_m) & ~feet.cut)
    marked = ~shown
    if config.obstacle_classes:
        marked &= labels.among(result, config.obstacle_classes)
    movers = labels.movers(result, config)
    ranged = shown if places.by_lidar is None else shown | places.by_lidar
    ranges_m = np.where(ranged, places.ranges_m, feet.ranges_m)
    sines = np.where(ranged, np.sin(feet.half_angles_rad), feet.radii_m / feet.distances_m)
    sines = np.minimum(sines, 0.95)
    wanted = ~feet.own & (marked | movers) & (ranges_m < config.max_range_m)
    columns = {
        "label": np.array(result.labels, object)[result.detections.classes],
        "score": result.detections.scores,
        "moves": movers,
        "person": labels.among(result, config.people_classes),
        "bearing_rad": feet.bearings_rad,
        "half_rad": np.arcsin(sines),
        "distance_m": ranges_m / (1 - sines),
        "height_m": places.tops_m,
        "by_depth": shown,
        "cut": feet.cut & ~ranged,
        "clipped": feet.clipped,
        "marked": marked,
    }
    rows = zip(*(column[wanted].tolist() for column in columns.values()), strict=True)
    founds = [Found(**dict(zip(columns, row, strict=True))) for row in rows]
    for found in founds:
        found.slows = found.moves and found.label in config.slowing
    return founds


@dataclass(slots=True)
class _Surfaces:
    """`ranges_m` is NaN where depth does not show the object. Bounds are N x 2 x 3."""

    ranges_m: Floats
    tops_m: Floats
    bounds_m: Floats | None


def _find_surfaces(
    view: View, boxes: Floats, masks: InstanceMasks | None, depth: Depth, pose: Floats | None
) -> _Surfaces:
    """The surface that each box shows in depth, apart from the floor and what lies behind it.

    `pose` takes the level frame to that of the bounds; None if they are not wanted.
    """
    lens, (height, width) = view.lens, depth.values.shape
    sizes = boxes[:, 2:] - boxes[:, :2]
    pixels = boxes[:, None, :2] + sizes[:, None] * _SHARES
    scale = np.array([width / lens.width, height / lens.height])
    whole = (pixels * scale).astype(np.intp).clip(0, (width - 1, height - 1))
    depth_m = metres(depth.values[whole[..., 1], whole[..., 0]])
    if view.body is not None:
        depth_m[view.on_body(pixels)] = np.nan
    rays = lens.depth_rays((whole + 0.5) / scale).reshape(-1, 3)
    points = (view.rotation.astype(np.float32) @ rays.T).reshape(3, len(boxes), -1) * depth_m
    points[2] += view.height_m
    ranges_m = np.sqrt(points[0] ** 2 + points[1] ** 2)
    own = None if masks is None else _mask_weights(masks, pixels)
    if own is None:
        covered = np.isfinite(ranges_m) @ _WEIGHTS >= _MIN_COVER
    else:
        covered = (np.isfinite(ranges_m) * own).sum(1) >= _MIN_COVER
        ranges_m[own == 0] = np.nan
    ranges_m[~(points[2] > view.config.min_height_m / 2)] = np.nan

    rows, order = np.arange(len(boxes))[:, None], ranges_m.argsort(1)
    ranked_m = ranges_m[rows, order]
    weights = _WEIGHTS[order] if own is None else own[rows, order]
    weights = (weights * np.isfinite(ranked_m)).cumsum(1)
    anchor = (weights >= _ANCHOR_SHARE * weights[:, -1:]).argmax(1)[:, None]
    anchor_m = ranked_m[rows, anchor]
    # The object runs from the anchor to a gap, and is no deeper than it is wide.
    gaps = np.diff(ranked_m, axis=1, prepend=ranked_m[:, :1]) > 0.15 + 0.02 * anchor_m
    runs = gaps.cumsum(1, np.int16)
    width_m = (sizes / lens.focal)[:, view.down % 2, None] * anchor_m
    reach_m = np.maximum(width_m, 0.3)
    kept = (runs == runs[rows, anchor]) & (np.abs(ranked_m - anchor_m) <= reach_m)
    kept &= (covered & (weights[:, -1] > 0.1))[:, None]
    near_m, far_m = _ends(ranked_m[None], kept)[..., 0].T
    tops_m = points[2][rows, order].max(1, initial=0, where=kept)
    if pose is None:
        return _Surfaces(near_m, tops_m, None)
    turned = (pose[:3, :3].astype(np.float32) @ points.reshape(3, -1)).reshape(points.shape)
    inside = np.empty_like(kept)
    inside[rows, order] = kept
    bounds_m = _ends(turned, inside)
    # Its back is hidden, by more from some places than from others. Suppose that it has one.
    hidden_m = (np.minimum(width_m[:, 0], USUAL_DEPTH_M) - (far_m - near_m)).clip(0)
    away = bounds_m[..., :2].sum(1)
    away *= (hidden_m / np.maximum(np.hypot(*away.T), 1e-6))[:, None]
    bounds_m[:, 0, :2] += np.minimum(away, 0)
    bounds_m[:, 1, :2] += np.maximum(away, 0)
    return _Surfaces(near_m, tops_m, bounds_m + pose[:3, 3])


def _mask_weights(masks: InstanceMasks, pixels: Floats) -> Floats:
    """Each box's samples count alike within its mask. An empty mask says nothing."""
    weights = np.tile(_WEIGHTS, (len(pixels), 1))
    for row, grid in enumerate(pixels):
        if (shown := masks.covers(row, grid[:_SIDE, 0], grid[::_SIDE, 1]).ravel()).any():
            weights[row] = shown / shown.sum()
    return weights


def _ends(values: Floats, kept: Flags) -> Floats:
    """Axes x N x samples to N x 2 x axes: the least and the most, past a few strays."""
    ranked = np.sort(np.where(kept, values, np.nan))
    last = np.maximum(kept.sum(1) - 1, 0)
    trim = (last * _TRIM).astype(np.intp)
    ends: Floats = ranked[:, np.arange(len(kept))[:, None], np.stack([trim, last - trim], 1)]
    return ends.transpose(1, 2, 0)
