"""The work over a depth image's pixels, on the CPU. It is the reference for `depth.cu`.

Depth is resampled to elevations x bearings in the level frame. A hole shows nothing, and neither
does a value that its neighbours do not bear out.
"""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.scene.depth import metres
from amr_trt.scene.ground import Ground, floor_starts, follow_ground, noise_m, stretches
from amr_trt.scene.marks import MARK, MarkKind, Marks, spans
from amr_trt.scene.odometer import into
from amr_trt.scene.records import Flags, Floats, Ints
from amr_trt.scene.view import View

WALL_M = 1.5  # A plain surface within this range can fill the picture.
AGREE = 0.08  # Of its depth, between two samples of one surface.
MIN_DENSITY, DENSITY_BOX = 0.4, (11, 9)  # Of samples that agree, in so many columns and rows.
WALL_NOISE = 0.02  # Metres at 1 m. A stereo camera's noise grows with the range's square.
BORDER_SHARE = 0.1  # Of the view's height.

_HOLE_SHARE = 0.04  # Likewise.
_GUARD_RAD = math.radians(2.5)  # Pitch, and the timing of odometry, move a mark by this much.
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
        self.count = int(np.count_nonzero(self.inside))
        self.hole_rows = max(int(_HOLE_SHARE * len(self.inside)), 3)
        self.first_rows = self.inside.argmax(0)
        self.floor_starts = floor_starts(self.crossings_m, self.first_rows)
        self.last_rows = len(self.inside) - 1 - self.inside[::-1].argmax(0)
        self.columns = np.rint(view.bearings_rad / self.across_rad).astype(np.intp) + half

    def index(self, places_m: Floats, heights_m: Floats) -> tuple[Ints, Flags, Floats]:
        """The flat index of each point's direction, whether the table has it, and its range."""
        x, y = (places_m[..., axis].astype(np.float32) for axis in (0, 1))
        ranges_m, lowest_rad = np.sqrt(x * x + y * y), self.view.elevations_rad[0]
        elevations_rad = np.arctan2(heights_m - self.view.height_m, ranges_m, dtype=np.float32)
        rows = np.rint((elevations_rad - lowest_rad) / self.up_rad).astype(np.intp)
        columns = np.rint((np.arctan2(y, x) - self.bearings_rad.item(0)) / self.across_rad)
        height, width = self.inside.shape
        held = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return (rows * width + columns.astype(np.intp)) * held, held, ranges_m


@dataclass(slots=True)
class DepthSamples:
    """Grids are elevations x bearings. Those from the GPU last until its next image."""

    ranges_m: Floats  # NaN where the sample is not trusted, as `z_m` is.
    z_m: Floats
    ground: Ground
    raised: Flags  # Trusted, and above the floor.
    too_near: Flags
    seen: Flags  # Trusted, within the robot's height, and with no hole before it.
    seen_m: Floats  # The farthest of those on each bearing.
    passed_m: Floats  # How far the ray, and all around it, met nothing.
    things: Marks  # In the memory's frame.
    shown: int  # How many samples show anything.
    near: int  # How many show something within `WALL_M`.


def sample_depth(rays: Rays, values: NDArray[Any], pose: Floats) -> DepthSamples:
    """`values` has the pixel of each ray. `pose` takes the level frame to the memory's."""
    view, config = rays.view, rays.view.config
    depth_m = metres(values)
    valid = np.isfinite(depth_m)
    smooth_m = cv2.medianBlur(np.where(valid, depth_m, 0), 3)
    agrees = np.abs(depth_m - smooth_m) < AGREE * smooth_m
    dense = cv2.blur(agrees.astype(np.float32), DENSITY_BOX) > MIN_DENSITY
    trusted = agrees & dense & rays.inside
    sure_m = np.where(trusted, smooth_m, np.float32(np.nan))
    ranges_m, z_m = sure_m * rays.across, sure_m * rays.up + view.height_m
    ground = follow_ground(ranges_m, z_m, rays.slopes, rays.stretches, view.height_m)

    heights_m = depth_m * rays.up + view.height_m - ground.heights_m
    raw_m = depth_m * rays.across
    least_m = np.maximum(0.8 * noise_m(raw_m, view.height_m), config.min_height_m)
    least_m += 0.15 * np.maximum(ground.heights_m, 0)  # A ramp is known less well.
    raised, passable = (heights_m > least_m) & rays.inside, heights_m < config.max_height_m
    solid = raised & passable & (raw_m < config.max_range_m) & _has_neighbours(depth_m)
    things: Marks = np.zeros(0, MARK)
    if config.obstacles:
        at = np.flatnonzero(solid & rays.distinct)
        along_m = depth_m.take(at)
        places_m = into(pose, np.stack([along_m * rays.x.take(at), along_m * rays.y.take(at)], -1))
        tops = _tops(rays, at, raw_m)
        things = spans(places_m, heights_m.take(at), config.resolution_m, MarkKind.THING, tops)
    too_near = cv2.medianBlur(np.isneginf(values).view(np.uint8), 3).view(bool) & rays.inside

    holes = _holes(rays, ~trusted & ~solid & rays.inside)
    seen = ~np.logical_or.accumulate(holes) & trusted & passable & ~ground.below
    # A ray that ends on the floor has passed all that could stand just before that place.
    passed_m = np.where(valid, depth_m, smooth_m) * rays.across
    passed_m += np.float32(0.3) * (ground.floor & (heights_m < config.min_height_m / 2))
    return DepthSamples(
        ranges_m,
        z_m,
        ground,
        raised & trusted,
        too_near,
        seen,
        np.where(seen, ranges_m, 0).max(0),
        cv2.erode(passed_m, _SQUARE) * (dense & rays.around),
        things,
        int(np.count_nonzero(trusted | too_near)),
        int(np.count_nonzero(too_near | (raised & (raw_m < WALL_M)))),
    )


def _tops(rays: Rays, at: Ints, raw_m: Floats) -> Flags:
    """Above the camera, a point tops a wall if its bearing meets one at the camera's height."""
    ranges_m, beside = raw_m.take(at), np.ones((1, 5), np.uint8)
    wall_m = raw_m[max(rays.horizon - 3, 0) : rays.horizon + 4]
    nearest_m = cv2.erode(np.fmin.reduce(wall_m, keepdims=True, initial=1e6), beside)
    farthest_m = cv2.dilate(np.fmax.reduce(wall_m, keepdims=True, initial=0), beside)
    columns, slack_m = at % raw_m.shape[1], 0.05 + WALL_NOISE * ranges_m**2
    tops: Flags = ranges_m > nearest_m.take(columns) - slack_m
    tops &= ranges_m < farthest_m.take(columns) + slack_m
    tops &= rays.up.take(at) > 0
    return tops


def _holes(rays: Rays, unknown: Flags) -> Flags:
    """Those that could hide a thing. Aligned depth often has an empty border, which cannot."""
    height = len(unknown)
    border = int(np.median((rays.inside & ~unknown).argmax(0) - rays.first_rows))
    if 0 < border < BORDER_SHARE * height:
        unknown = unknown & (np.arange(height)[:, None] > rays.first_rows + border)
    return _eroded(unknown, rays.hole_rows, 1)


def _eroded(flags: Flags, height: int, width: int) -> Flags:
    box = np.ones((height, width), np.uint8)
    eroded = cv2.erode(flags.view(np.uint8), box, borderType=cv2.BORDER_CONSTANT, borderValue=[0])
    return np.asarray(eroded).view(bool)


def _has_neighbours(depth_m: Floats) -> Flags:
    """Two of the four, as a pole or a wire has. A stray value, or a flying pixel, has fewer."""
    count, most_m = np.zeros(depth_m.shape, np.uint8), AGREE * depth_m
    for one, other in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
        alike = np.abs(depth_m[one] - depth_m[other]) < most_m[one]
        count[one] += alike
        count[other] += alike
    return count >= 2
