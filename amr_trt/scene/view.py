"""A lens at its place over the floor.

All geometry is done in the level frame: on the floor under the camera, with z up and x the way
that the camera looks. There, a pixel's bearing does not depend on its depth.
"""

import math
import re
from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np

from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.health import Fault
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.lens import Lens
from amr_trt.scene.records import MARK_HEIGHT_M, Blindness, Flags, Floats, Ints, Transform

_MIN_STEP_RAD = math.radians(0.2)
_HIGHEST_M = 15.0


class View:
    """`mount` takes the optical frame, `frame_id`, to the base frame.

    `body` marks the pixels within `polygons`, which show the robot itself.
    """

    def __init__(
        self,
        lens: Lens,
        mount: Floats,
        frame_id: str,
        config: SceneConfig,
        polygons: Sequence[Floats],
    ) -> None:
        self.lens, self.mount, self.frame_id, self.config = lens, mount, frame_id, config
        x, y, z = mount[:3, 3].tolist()
        self.height_m = z - config.floor_z_m
        if self.height_m < 0.02:
            raise FrameError(
                f"The camera is {self.height_m:.2f} m above the floor. Correct its pose, "
                "`base_frame` or `floor_z_m`."
            )
        if self.height_m > _HIGHEST_M:
            raise Blindness(
                Fault.BAD_SCALE,
                f"The camera's pose puts it {self.height_m:g} m above the floor. Give the pose "
                "and `floor_z_m` in metres.",
            )
        if mount[2, 2] > 0.7:
            raise FrameError(
                f"The z axis of `{frame_id}` points up, so it is no optical frame, or the camera "
                "faces the ceiling. Give the image a frame with z forward and y down."
            )
        ahead = mount[:2, 2] if mount[2, 2] > -0.999 else -mount[:2, 1]
        yaw = math.atan2(ahead[1], ahead[0])
        cos, sin = math.cos(yaw), math.sin(yaw)
        self.base_from_level: Floats = np.array(
            [[cos, -sin, 0, x], [sin, cos, 0, y], [0, 0, 1, config.floor_z_m], [0, 0, 0, 1]]
        )
        self.rotation: Floats = self.base_from_level[:3, :3].T @ mount[:3, :3]
        self.level = Transform(
            config.base_frame,
            f"{frame_id.lstrip('/')}_level",
            (x, y, config.floor_z_m + MARK_HEIGHT_M),
            (0.0, 0.0, math.sin(yaw / 2), math.cos(yaw / 2)),
        )
        # The image's edge that is towards the floor: 0 bottom, 1 left, 2 top, 3 right.
        self.down = round(math.atan2(self.rotation[2, 0], 1e-6 - self.rotation[2, 1]) / 1.5708) % 4
        self.body = _body_mask(polygons, lens.width, lens.height) if polygons else None

        xs, ys = np.linspace(0, lens.width, 33), np.linspace(0, lens.height, 33)
        rays = self.rays(np.stack(np.meshgrid(xs, ys), -1))
        widest_rad = np.nanmax(np.abs(np.arctan2(rays[..., 1], rays[..., 0])), initial=0)
        elevations_rad = np.arctan2(rays[..., 2], np.hypot(rays[..., 0], rays[..., 1]))
        self.elevations_rad = float(np.nanmin(elevations_rad)), float(np.nanmax(elevations_rad))
        self.step_rad = max(config.resolution_m / config.max_range_m, _MIN_STEP_RAD)
        half = int(widest_rad / self.step_rad)
        self.bearings_rad: Floats = np.arange(-half, half + 1) * self.step_rad

    def fits(self, lens: Lens, mount: Floats, frame_id: str) -> bool:
        """Half a millimetre, or half a milliradian, is not worth new tables."""
        same = lens is self.lens and frame_id == self.frame_id
        return same and (mount is self.mount or bool(np.abs(mount - self.mount).max() < 5e-4))

    def rays(self, pixels: Floats) -> Floats:
        rays: Floats = self.lens.rays(pixels) @ self.rotation.T
        return rays

    def bearing_index(self, bearings_rad: Floats) -> Ints:
        index = np.rint(np.fmax(bearings_rad - self.bearings_rad[0], 0) / self.step_rad)
        whole: Ints = np.minimum(index, len(self.bearings_rad) - 1).astype(np.intp)
        return whole

    def on_body(self, pixels: Floats) -> Flags:
        if self.body is None:
            return np.zeros(pixels.shape[:-1], bool)
        hidden: Flags = self.body.take(self._index(pixels))
        return hidden

    def floor_pixels(
        self, x_m: Floats, y_m: Floats, above_m: Floats | float = 0.0
    ) -> tuple[Ints, Flags]:
        """The flat index of the pixel that shows each place, and whether there is one."""
        rays = np.stack([x_m, y_m, np.full_like(x_m, -self.height_m) + above_m], -1) @ self.rotation
        pixels = np.nan_to_num(self.lens.pixels(rays), nan=-1)
        inside = (pixels >= 0) & (pixels < (self.lens.width, self.lens.height))
        return self._index(pixels), inside[..., 0] & inside[..., 1]

    def fan(self, ranges_m: Floats) -> tuple[Ints, Flags, Flags]:
        """`floor_pixels` for bearings x ranges, and which the robot's body leaves in view."""
        bearings = self.bearings_rad[:, None]
        index, inside = self.floor_pixels(np.cos(bearings) * ranges_m, np.sin(bearings) * ranges_m)
        return index, inside, inside if self.body is None else inside & ~self.body.take(index)

    @cached_property
    def floor_spans_m(self) -> Floats:
        """The nearest and the farthest floor in view on each bearing; 0 where there is none."""
        ranges_m = np.linspace(0, self.config.max_range_m, 121)[1:]
        seen = self.fan(ranges_m)[2]
        return np.stack([ranges_m[seen.argmax(1)] * seen.any(1), (seen * ranges_m).max(1)], -1)

    def floor_span_m(self, bearing_rad: float) -> tuple[float, float]:
        index = round((bearing_rad - self.bearings_rad[0]) / self.step_rad)
        if not 0 <= index < len(self.bearings_rad):
            return 0.0, 0.0
        nearest_m, farthest_m = self.floor_spans_m[index].tolist()
        return nearest_m, farthest_m

    def shows(self, places_m: Floats, heights_m: Floats) -> Flags:
        """Whether each point is in the picture, within range, and not behind the robot's body."""
        index, inside = self.floor_pixels(places_m[:, 0], places_m[:, 1], heights_m)
        inside &= np.hypot(*places_m.T) <= self.config.max_range_m
        return inside if self.body is None else inside & ~self.body.take(index)

    def _index(self, pixels: Floats) -> Ints:
        whole = pixels.clip(0, (self.lens.width - 1, self.lens.height - 1)).astype(np.intp)
        index: Ints = whole[..., 1] * self.lens.width + whole[..., 0]
        return index


def parse_polygons(texts: Sequence[str]) -> list[Floats]:
    """The parts of the image that show the robot's own body, from `ignore_polygons`."""
    polygons: list[Floats] = []
    for text in texts:
        try:
            corners = np.array(re.findall(r"[^\s,;()\[\]]+", text), float).reshape(-1, 2)
        except ValueError:
            corners = np.empty((0, 2))
        if len(corners) < 3 or not ((corners >= 0) & (corners <= 1)).all():
            raise UserError(
                f"`ignore_polygons` has {text[:60]!r}; expected three or more corners, in shares "
                "of the image's width and height, such as '0,1 0.5,0.8 1,1'."
            )
        polygons.append(corners)
    return polygons


def _body_mask(polygons: Sequence[Floats], width: int, height: int) -> Flags:
    mask = np.zeros((height, width), np.uint8)
    for polygon in polygons:  # One call for all would leave their overlaps out.
        cv2.fillPoly(mask, [np.rint(polygon * (width, height)).astype(np.int32)], 1)
    return mask.view(np.bool_)
