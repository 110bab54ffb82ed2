"""What one depth image shows: what is solid, where the floor ends, and which places are empty."""

from dataclasses import dataclass

import numpy as np

from amr_trt.scene.depth import Depth, metres
from amr_trt.scene.depth_kernels import DepthKernels
from amr_trt.scene.depth_samples import DepthSamples, Rays, sample_depth
from amr_trt.scene.ground import find_drops, scale_error, starts_lower
from amr_trt.scene.records import Flags, Floats

TOO_NEAR_M = 0.1  # Where a thing is put that is too near to measure.

_MIN_COVER = 0.02
_SHARES = np.linspace(0.08, 0.92, 7, dtype=np.float32)[:, None]  # Of a mark's height.
_LEFT_M = 0.2  # With this much of a thing's height seen to be empty, and none solid, it has left.
_CROSS_M = 0.12 * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])[:, None]


@dataclass(slots=True)
class Emptiness:
    """For upright spans: which are `gone`, and the heights that remain of the others."""

    gone: Flags
    low_m: Floats
    high_m: Floats


class Sight:
    """Places are in the level frame, and heights are above the floor where they stand.

    `things` are marks, in the frame that `pose` leads to. `too_near_m` is N x 3, and `edges_m` is
    N x 2. `unseen_edges_rad` are the bearings on which the floor has ended before the view begins.
    `clear_m` is, for each of the view's bearings, how far all was seen. `scale` is None unless the
    floor contradicts it. With `kernels`, it lasts until they read another image.
    """

    def __init__(
        self, rays: Rays, depth: Depth, pose: Floats, kernels: DepthKernels | None = None
    ) -> None:
        self._rays, view = rays, rays.view
        values = depth.values.take(rays.pixels)
        self._samples = samples = (kernels.sample if kernels else sample_depth)(rays, values, pose)
        self.things, self.too_near_m = samples.things, self._put_near(samples.too_near)

        self.edges_m: Floats = np.zeros((0, 2))
        seen_m = samples.seen_m
        unseen = starts_lower(samples.z_m, rays.floor_starts)
        if samples.ground.below.any():
            seen_m = self._stop_at_drops(samples, unseen)
        self.unseen_edges_rad = rays.bearings_rad[unseen]
        seen_m = (seen_m * ~unseen).take(rays.columns)
        self.clear_m: Floats = np.minimum(seen_m, view.config.max_range_m)

        self.all_holes = samples.shown <= _MIN_COVER * rays.count
        self.walled = samples.near > 0.6 * rays.count
        self.scale = scale_error(
            samples.ranges_m, samples.z_m, rays.inside, rays.slopes, view.height_m
        )
        usual_m = metres(values[::4, ::4][rays.inside[::4, ::4]])
        usual_m.sort()  # NaN comes last.
        known = int(usual_m.searchsorted(np.inf))
        self.usual_m = float(usual_m[known // 2]) if known > rays.count / 160 else None

    def emptiness(self, places_m: Floats, low_m: Floats, high_m: Floats, moved: Flags) -> Emptiness:
        """Of spans that were solid. One that the robot has `moved` from may be a little off, so
        the rim of the view says nothing of it."""
        heights_m, empty, gone = self._probe(places_m, low_m, high_m, moved)
        low_m, high_m = low_m.copy(), high_m.copy()
        for end_m, way in ((low_m, 1), (high_m, -1)):
            if len(shorter := empty[::way][0].nonzero()[0]):
                end_m[shorter] = heights_m[::way][empty[::way, shorter].argmin(0), shorter]
        return Emptiness(gone, low_m, high_m)

    def shows_gone(self, places_m: Floats, low_m: Floats, high_m: Floats) -> Flags:
        """Only the `gone` of `emptiness`, for spans that may all be a little off."""
        return self._probe(places_m, low_m, high_m, np.ones(1, bool))[2]

    def shows_floor(self, places_m: Floats) -> Flags:
        """Whether there is floor at each place, and all round it."""
        index, held, ranges_m = self._rays.index(places_m + _CROSS_M, np.zeros(()))
        there = np.abs(self._samples.ranges_m.take(index) - ranges_m) < 0.06 * ranges_m
        return np.asarray((held & there & self._samples.ground.floor.take(index)).all(0))

    def shows_way(self, places_m: Floats) -> Flags:
        """Whether a ray passes along each one's bearing."""
        view, bearings_rad = self._rays.view, np.arctan2(places_m[:, 1], places_m[:, 0])
        passes: Flags = self.clear_m[view.bearing_index(bearings_rad)] > 0
        passes &= np.abs(bearings_rad) <= view.bearings_rad[-1]
        return passes

    def _probe(
        self, places_m: Floats, low_m: Floats, high_m: Floats, moved: Flags
    ) -> tuple[Floats, Flags, Flags]:
        """A few heights in each span, which of those are empty, and which spans are gone."""
        rays, tall_m = self._rays, high_m - low_m
        heights_m = low_m + _SHARES * tall_m
        index, held, ranges_m = rays.index(places_m, heights_m)
        passed_m = self._samples.passed_m.take(index) * (held & (rays.inner.take(index) | ~moved))
        empty = passed_m > 1.03 * ranges_m + 0.06
        if not empty.any():
            return heights_m, empty, empty[0].copy()
        blocked = (passed_m > 0) & ~empty
        share = empty.sum(0, np.uint8) / len(_SHARES)
        return heights_m, empty, (share == 1) | (~blocked.any(0) & (share * tall_m >= _LEFT_M))

    def _stop_at_drops(self, samples: DepthSamples, unseen: Flags) -> Floats:
        """How far each bearing was seen before one. It adds to `edges_m` and to `unseen`."""
        rays = self._rays
        drops = find_drops(
            samples.ground,
            samples.ranges_m,
            samples.z_m,
            samples.raised,
            rays.crossings_m,
            rays.first_rows,
            rays.last_rows,
            rays.view.height_m,
            rays.across_rad,
        )
        if not len(drops.rows):
            return samples.seen_m
        edges = ~drops.unseen & (drops.ranges_m < rays.view.config.max_range_m)
        self.edges_m = on_bearings(rays.bearings_rad[drops.columns[edges]], drops.ranges_m[edges])
        unseen[drops.columns[drops.unseen]] = True
        stops = np.zeros(samples.seen.shape, bool)
        stops[drops.rows, drops.columns] = True
        before = samples.seen & ~np.logical_or.accumulate(stops)
        seen_m: Floats = np.where(before, samples.ranges_m, 0).max(0)
        return seen_m

    def _put_near(self, too_near: Flags) -> Floats:
        if not too_near.any():
            return np.zeros((0, 3))
        rays, config = self._rays, self._rays.view.config
        rows, columns = np.divmod(np.flatnonzero(too_near), too_near.shape[1])
        heights_m = rays.view.height_m + TOO_NEAR_M * rays.slopes[rows]
        return np.column_stack(
            [
                on_bearings(rays.bearings_rad[columns], np.full(len(rows), TOO_NEAR_M)),
                heights_m.clip(config.min_height_m, config.max_height_m),
            ]
        )


def on_bearings(bearings_rad: Floats, ranges_m: Floats) -> Floats:
    places_m: Floats = np.stack([np.cos(bearings_rad), np.sin(bearings_rad)], -1)
    return places_m * ranges_m[:, None]
