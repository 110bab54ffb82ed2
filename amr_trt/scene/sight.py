"""What one depth image shows: what is solid, where the floor ends, and which places are empty.

Depth is resampled to elevations x bearings in the level frame. A hole shows nothing, and neither
does a value that its neighbours do not bear out.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from amr_trt.scene.depth import Depth, metres
from amr_trt.scene.ground import (
    find_drops,
    follow_ground,
    noise_m,
    scale_error,
    starts_lower,
    stretches,
)
from amr_trt.scene.records import Flags, Floats, Ints
from amr_trt.scene.view import View

TOO_NEAR_M = 0.1  # Where a thing is put that is too near to measure.
WALL_M = 1.5  # A plain surface within this range can fill the picture.

_AGREE = 0.08  # Of its depth, between two samples of one surface.
_MIN_DENSITY = 0.4
_WALL_NOISE = 0.02  # Metres at 1 m. A stereo camera's noise grows with the range's square.
_MIN_COVER = 0.02
_GUARD_RAD = math.radians(2.5)  # Pitch, and the timing of odometry, move a mark by this much.
_HOLE_SHARE, _BORDER_SHARE = 0.04, 0.1  # Of the view's height.
_SHARES = np.linspace(0.08, 0.92, 7, dtype=np.float32)[:, None]  # Of a mark's height.
_LEFT_M = 0.2  # With this much of a thing's height seen to be empty, and none solid, it has left.
_CROSS_M = 0.12 * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])[:, None]
_SQUARE = np.ones((3, 3), np.uint8)


class Rays:
    """For one view and one size of depth: the pixel in each direction, and what its metre is."""

    def __init__(self, view: View, shape: tuple[int, ...]) -> None:
        self.view, self.shape, lens = view, shape, view.lens
        scale = np.array([lens.width / shape[1], lens.height / shape[0]])
        pixel_rad = float(scale[0] / lens.focal[0])
        self.across_rad = max(0.8 * view.step_rad, pixel_rad)
        self.up_rad = max(view.step_rad, pixel_rad)
        half = math.ceil((view.bearings_rad[-1] + view.step_rad) / self.across_rad)
        self.bearings_rad = np.arange(-half, half + 1) * self.across_rad
        lowest_rad, highest_rad = view.elevations_rad
        self.elevations_rad = np.arange(lowest_rad, highest_rad + self.up_rad, self.up_rad)
        self.slopes = np.tan(self.elevations_rad.clip(-1.56, 1.56))
        self.stretches = stretches(self.slopes, view.height_m)
        self.horizon = int(np.abs(self.slopes).argmin())
        self.crossings_m = -view.height_m / np.minimum(self.slopes, -1e-3)
        bearings, slopes = np.meshgrid(self.bearings_rad, self.slopes)
        towards = np.stack([np.cos(bearings), np.sin(bearings), slopes], -1)
        pixels = np.nan_to_num(lens.pixels(towards @ view.rotation), nan=-1e6) / scale
        within = (pixels >= 0) & (pixels < shape[::-1])
        whole = pixels.clip(0, (shape[1] - 1, shape[0] - 1)).astype(np.intp)
        self.pixels = whole[..., 1] * shape[1] + whole[..., 0]
        centres = (whole + 0.5) * scale
        rays = lens.depth_rays(centres) @ view.rotation.T.astype(np.float32)
        self.inside: Flags = within.all(-1) & np.isfinite(rays[..., 0]) & ~view.on_body(centres)
        self.x, self.y, self.up = np.nan_to_num(np.moveaxis(rays, -1, 0)).copy()
        self.across = np.hypot(self.x, self.y)

        guard = [2 * math.ceil(_GUARD_RAD / step) + 1 for step in (self.up_rad, self.across_rad)]
        # A step more, so that a mark from the image's last pixels is still in view.
        self.around = cv2.dilate(self.inside.view(np.uint8), _SQUARE).view(bool)
        self.inner = _eroded(self.inside, *guard)
        # Where several directions share a pixel, it must not count as several points.
        numbers = np.where(self.inside, self.pixels, -1)
        self.distinct = np.zeros(self.inside.shape, bool)
        self.distinct.flat[np.unique(numbers, return_index=True)[1]] = True
        self.distinct &= self.inside
        self.first_rows = self.inside.argmax(0)
        self.last_rows = len(self.inside) - 1 - self.inside[::-1].argmax(0)
        self.columns = np.rint(view.bearings_rad / self.across_rad).astype(np.intp) + half

    def index(self, places_m: Floats, heights_m: Floats) -> tuple[Ints, Flags, Floats]:
        """The flat index of each point's direction, whether the table has it, and its range."""
        x, y = places_m[..., 0], places_m[..., 1]
        ranges_m = np.hypot(x, y)
        elevations_rad = np.arctan2(heights_m - self.view.height_m, ranges_m)
        rows = np.rint((elevations_rad - self.elevations_rad[0]) / self.up_rad).astype(np.intp)
        columns = np.rint((np.arctan2(y, x) - self.bearings_rad[0]) / self.across_rad)
        height, width = self.inside.shape
        held = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return (rows * width + columns.astype(np.intp)) * held, held, ranges_m


@dataclass(slots=True)
class Emptiness:
    """For upright spans: which are `gone`, and the heights that remain of the others."""

    gone: Flags
    low_m: Floats
    high_m: Floats


class Sight:
    """Places are in the level frame, and heights are above the floor where they stand.

    `solid_m` is N x 3, and so is `too_near_m`. `edges_m` is N x 2. `unseen_edges_rad` are the
    bearings on which the floor has ended before the view begins. `clear_m` is, for each of the
    view's bearings, how far all was seen. `scale` is None unless the floor contradicts it.
    """

    def __init__(self, rays: Rays, depth: Depth) -> None:
        self._rays, view, config = rays, rays.view, rays.view.config
        values = depth.values.take(rays.pixels)
        depth_m = metres(values)
        valid = np.isfinite(depth_m)
        smooth_m = cv2.medianBlur(np.where(valid, depth_m, 0), 3)
        agrees = np.abs(depth_m - smooth_m) < _AGREE * smooth_m
        dense = cv2.blur(agrees.astype(np.float32), (11, 9)) > _MIN_DENSITY
        trusted = agrees & dense & rays.inside
        sure_m = np.where(trusted, smooth_m, np.float32(np.nan))
        ranges_m, z_m = sure_m * rays.across, sure_m * rays.up + view.height_m
        ground = follow_ground(ranges_m, z_m, rays.slopes, rays.stretches, view.height_m)
        self._floor_m = np.where(ground.floor, ranges_m, np.nan)

        heights_m = depth_m * rays.up + view.height_m - ground.heights_m
        raw_m = depth_m * rays.across
        least_m = np.maximum(0.8 * noise_m(raw_m, view.height_m), config.min_height_m)
        least_m += 0.15 * np.maximum(ground.heights_m, 0)  # A ramp is known less well.
        raised, passable = (heights_m > least_m) & rays.inside, heights_m < config.max_height_m
        solid = raised & passable & (raw_m < config.max_range_m) & _has_neighbours(depth_m)
        at = np.flatnonzero(solid & rays.distinct)
        along_m = depth_m.take(at)
        self.solid_m: Floats = np.stack(
            [along_m * rays.x.take(at), along_m * rays.y.take(at), heights_m.take(at)], -1
        )
        self.tops = self._tops(at, raw_m)
        too_near = cv2.medianBlur(np.isneginf(values).view(np.uint8), 3).view(bool) & rays.inside
        self.too_near_m = self._put_near(too_near)

        drops = find_drops(
            ground,
            ranges_m,
            z_m,
            raised & trusted,
            rays.crossings_m,
            rays.first_rows,
            rays.last_rows,
            view.height_m,
            rays.across_rad,
        )
        bearings_rad = rays.bearings_rad[drops.columns]
        edges = ~drops.unseen & (drops.ranges_m < config.max_range_m)
        self.edges_m = on_bearings(bearings_rad[edges], drops.ranges_m[edges])
        unseen = starts_lower(z_m, rays.crossings_m, rays.first_rows)
        unseen[drops.columns[drops.unseen]] = True
        self.unseen_edges_rad = rays.bearings_rad[unseen]

        stops = self._holes(~trusted & ~solid & rays.inside)
        stops[drops.rows, drops.columns] = stops[0, unseen] = True
        before = ~np.logical_or.accumulate(stops)
        seen_m = np.where(before & trusted & passable & ~ground.below, ranges_m, 0).max(0)
        self.clear_m: Floats = np.minimum(seen_m[rays.columns], config.max_range_m)

        # A ray that ends on the floor has passed all that could stand just before that place.
        passed_m = np.where(valid, depth_m, smooth_m) * rays.across
        passed_m += np.float32(0.3) * (ground.floor & (heights_m < config.min_height_m / 2))
        self._passed_m = cv2.erode(passed_m, _SQUARE) * (dense & rays.around)

        samples = np.count_nonzero(rays.inside)
        self.all_holes = np.count_nonzero(trusted | too_near) <= _MIN_COVER * samples
        self.walled = np.count_nonzero(too_near | (raised & (raw_m < WALL_M))) > 0.6 * samples
        self.scale = scale_error(ranges_m, z_m, rays.inside, rays.slopes, view.height_m)
        usual_m = depth_m[::4, ::4][(valid & rays.inside)[::4, ::4]]
        self.usual_m = float(np.median(usual_m)) if len(usual_m) > samples / 160 else None

    def emptiness(self, places_m: Floats, low_m: Floats, high_m: Floats, moved: Flags) -> Emptiness:
        """Of spans that were solid. One that the robot has `moved` from may be a little off, so
        the rim of the view says nothing of it."""
        rays, tall_m = self._rays, high_m - low_m
        heights_m = low_m + _SHARES * tall_m
        index, held, ranges_m = rays.index(places_m, heights_m)
        passed_m = self._passed_m.take(index) * (held & (rays.inner.take(index) | ~moved))
        empty = passed_m > 1.03 * ranges_m + 0.06
        blocked = (passed_m > 0) & ~empty
        gone = empty.all(0) | (~blocked.any(0) & (empty.mean(0) * tall_m >= _LEFT_M))
        each = np.arange(len(low_m))
        lowest, highest = empty.argmin(0), len(_SHARES) - 1 - empty[::-1].argmin(0)
        return Emptiness(
            gone,
            np.where(empty[0], heights_m[lowest, each], low_m),
            np.where(empty[-1], heights_m[highest, each], high_m),
        )

    def shows_floor(self, places_m: Floats) -> Flags:
        """Whether there is floor at each place, and all round it."""
        index, held, ranges_m = self._rays.index(places_m + _CROSS_M, np.zeros(()))
        there = np.abs(self._floor_m.take(index) - ranges_m) < 0.06 * ranges_m
        everywhere: Flags = (held & there).all(0)
        return everywhere

    def shows_way(self, places_m: Floats) -> Flags:
        """Whether a ray passes along each one's bearing."""
        view, bearings_rad = self._rays.view, np.arctan2(places_m[:, 1], places_m[:, 0])
        passes: Flags = self.clear_m[view.bearing_index(bearings_rad)] > 0
        passes &= np.abs(bearings_rad) <= view.bearings_rad[-1]
        return passes

    def _tops(self, at: Ints, raw_m: Floats) -> Flags:
        """Above the camera, a point tops a wall if its bearing meets one at the camera's height."""
        rays, ranges_m, beside = self._rays, raw_m.take(at), np.ones((1, 5), np.uint8)
        wall_m = raw_m[max(rays.horizon - 3, 0) : rays.horizon + 4]
        nearest_m = cv2.erode(np.fmin.reduce(wall_m, keepdims=True, initial=1e6), beside)
        farthest_m = cv2.dilate(np.fmax.reduce(wall_m, keepdims=True, initial=0), beside)
        columns, slack_m = at % raw_m.shape[1], 0.05 + _WALL_NOISE * ranges_m**2
        tops: Flags = ranges_m > nearest_m.take(columns) - slack_m
        tops &= ranges_m < farthest_m.take(columns) + slack_m
        tops &= rays.up.take(at) > 0
        return tops

    def _put_near(self, too_near: Flags) -> Floats:
        rays, config = self._rays, self._rays.view.config
        rows, columns = np.divmod(np.flatnonzero(too_near), too_near.shape[1])
        heights_m = rays.view.height_m + TOO_NEAR_M * rays.slopes[rows]
        return np.column_stack(
            [
                on_bearings(rays.bearings_rad[columns], np.full(len(rows), TOO_NEAR_M)),
                heights_m.clip(config.min_height_m, config.max_height_m),
            ]
        )

    def _holes(self, unknown: Flags) -> Flags:
        """Those that could hide a thing. Aligned depth often has an empty border, which cannot."""
        rays, height = self._rays, len(unknown)
        border = int(np.median((rays.inside & ~unknown).argmax(0) - rays.first_rows))
        if 0 < border < _BORDER_SHARE * height:
            unknown = unknown & (np.arange(height)[:, None] > rays.first_rows + border)
        return _eroded(unknown, max(int(_HOLE_SHARE * height), 3), 1)


def on_bearings(bearings_rad: Floats, ranges_m: Floats) -> Floats:
    places_m: Floats = np.stack([np.cos(bearings_rad), np.sin(bearings_rad)], -1)
    return places_m * ranges_m[:, None]


def _eroded(flags: Flags, height: int, width: int) -> Flags:
    box = np.ones((height, width), np.uint8)
    eroded = cv2.erode(flags.view(np.uint8), box, borderType=cv2.BORDER_CONSTANT, borderValue=[0])
    return np.asarray(eroded).view(bool)


def _has_neighbours(depth_m: Floats) -> Flags:
    """Two of the four, as a pole or a wire has. A stray value, or a flying pixel, has fewer."""
    count, most_m = np.zeros(depth_m.shape, np.uint8), _AGREE * depth_m
    for one, other in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
        alike = np.abs(depth_m[one] - depth_m[other]) < most_m[one]
        count[one] += alike
        count[other] += alike
    return count >= 2
