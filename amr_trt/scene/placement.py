"""Each box's place: from depth where that shows the object, and else from its foot."""

from dataclasses import dataclass

import numpy as np

from amr_trt.frames.results import Result
from amr_trt.scene import labels
from amr_trt.scene.bodies import Found
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.depth import Depth
from amr_trt.scene.feet import Feet, find_feet
from amr_trt.scene.records import Flags, Floats
from amr_trt.scene.surfaces import find_surfaces
from amr_trt.scene.transforms import moved
from amr_trt.scene.view import View


@dataclass(slots=True)
class Places:
    """NaN for a box with no usable range. `bounds_m` is N x 2 x 3: the least, then the most."""

    feet: Feet
    by_depth: Flags
    ranges_m: Floats
    tops_m: Floats
    bounds_m: Floats

    @property
    def sources(self) -> list[str]:
        ranged = np.isfinite(self.ranges_m).astype(int) + self.by_depth
        return [("none", "ground", "depth")[source] for source in ranged.tolist()]


def place(view: View, boxes: Floats, depth: Depth | None, pose: Floats | None) -> Places:
    """`pose` takes the level frame to that of the bounds. With None, they are left NaN."""
    feet = find_feet(view, boxes)
    ranges_m = np.where(feet.cut, np.nan, feet.ranges_m)
    bounds_m = np.full((len(boxes), 2, 3), np.nan)
    by_depth, tops_m = np.zeros(len(boxes), bool), feet.heights_m.copy()
    if pose is not None:
        halves = np.stack([feet.radii_m, feet.radii_m, feet.heights_m / 2], -1)
        centres = moved(pose, np.concatenate([feet.centres_m, halves[:, 2:]], 1))
        bounds_m[:, 0], bounds_m[:, 1] = centres - halves, centres + halves
    if depth is not None and len(boxes):
        surfaces = find_surfaces(view, boxes, depth, pose)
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
        marked &= labels.among(result, config, "obstacle_classes")
    movers = labels.movers(result, config)
    ranges_m = np.where(shown, places.ranges_m, feet.ranges_m)
    sines = np.where(shown, np.sin(feet.half_angles_rad), feet.radii_m / feet.distances_m)
    sines = np.minimum(sines, 0.95)
    wanted = ~feet.own & (marked | movers) & (ranges_m < config.max_range_m)
    columns = {
        "label": np.array(result.labels, object)[result.detections.classes],
        "score": result.detections.scores,
        "moves": movers,
        "person": labels.people(result, config),
        "bearing_rad": feet.bearings_rad,
        "half_rad": np.arcsin(sines),
        "distance_m": ranges_m / (1 - sines),
        "height_m": places.tops_m,
        "by_depth": shown,
        "cut": feet.cut & ~shown,
        "clipped": feet.clipped,
        "marked": marked,
    }
    rows = zip(*(column[wanted].tolist() for column in columns.values()), strict=True)
    return [Found(**dict(zip(columns, row, strict=True))) for row in rows]
