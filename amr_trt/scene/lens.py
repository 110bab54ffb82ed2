"""A camera's calibration, and the lens that it means for an image.

A lens goes between pixels and rays in the optical frame: x right, y down, z forward. OpenCV's
functions fold rays from outside the view back into the image, and give no sign where their inverse
fails. Here both are NaN.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import cv2
import numpy as np

from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.options import Option, read_yaml
from amr_trt.scene.records import Floats

_TABLE_COLUMNS = 480
_COEFFICIENTS = {"plumb_bob": 8, "rational_polynomial": 8, "equidistant": 4, "fisheye": 4, "": 0}


class Lens:
    """A pixel spans from its index to the next, as in boxes; CameraInfo counts from its centre."""

    def __init__(
        self,
        width: int,
        height: int,
        focal: tuple[float, float],
        centre: tuple[float, float],
        d: tuple[float, ...] = (),
        fisheye: bool = False,
    ) -> None:
        self.width, self.height, self.focal = width, height, np.array(focal)
        self._centre = np.array(centre) + 0.5
        self._fisheye, self._plain = fisheye, not (fisheye or any(d))
        k1, k2, p1, p2, k3, k4, k5, k6 = (*d, *[0.0] * 8)[:8]
        self._tangential = (0.0, 0.0) if fisheye else (p1, p2)
        # The undistorted radius: the angle from the axis for a fisheye, and else its tangent.
        if fisheye:
            ideal = np.linspace(0, np.radians(120), 8192)
            bent = ideal * np.polyval([p2, p1, k2, k1, 1], ideal**2)
        else:
            ideal = np.tan(np.linspace(0, np.radians(85), 8192))
            bent = ideal * np.polyval([k3, k2, k1, 1], ideal**2)
            bent /= np.polyval([k6, k5, k4, 1], ideal**2)
        # A rational fit can have a pole and a zero close together: step over such a blip.
        reach = np.minimum.accumulate(np.diff(bent[::32], prepend=-1) > 0).sum() * 32 - 31
        self._ideal, self._bent = ideal[:reach], np.maximum.accumulate(bent[:reach])

    def pixels(self, rays: Floats) -> Floats:
        """... x 3 to ... x 2, which may lie outside the image."""
        across, z = np.maximum(np.hypot(rays[..., 0], rays[..., 1]), 1e-12), rays[..., 2]
        ideal = np.arctan2(across, z) if self._fisheye else across / np.maximum(z, 1e-15)
        direction = rays[..., :2] / across[..., None]
        bent = direction * np.interp(ideal, self._ideal, self._bent, right=np.nan)[..., None]
        if any(self._tangential):
            bent += self._shift(direction * ideal[..., None])
        pixels: Floats = bent * self.focal + self._centre
        return pixels

    def rays(self, pixels: Floats) -> Floats:
        """... x 2 to ... x 3, of no particular length."""
        seen = (pixels - self._centre) / self.focal
        rays = np.ones((*seen.shape[:-1], 3))
        rays[..., :2] = seen if self._plain else self._straightened(seen)
        if any(self._tangential):
            for _ in range(3):
                rays[..., :2] = self._straightened(seen - self._shift(rays[..., :2]))
        if self._fisheye:
            angle = np.hypot(rays[..., 0], rays[..., 1])
            rays[..., :2] *= np.sinc(angle / np.pi)[..., None]
            rays[..., 2] = np.cos(angle)
        return rays

    def depth_rays(self, pixels: Floats) -> Floats:
        """A x B x 2 to float32 rays whose z is 1, from a table: for many pixels in each frame."""
        table, stride = self._table
        where = (pixels / stride).astype(np.float32)
        rays: Floats = cv2.remap(table, where, None, cv2.INTER_LINEAR)
        return rays

    @cached_property
    def _table(self) -> tuple[Floats, int]:
        stride = -(-self.width // _TABLE_COLUMNS)
        xs, ys = (np.arange(side // stride + 3.0) * stride for side in (self.width, self.height))
        rays = self.rays(np.stack(np.meshgrid(xs, ys), -1))
        forward = np.where(rays[..., 2:] > 0.05, rays[..., 2:], np.nan)
        return (rays / forward).astype(np.float32), stride

    def _straightened(self, bent: Floats) -> Floats:
        radius = np.maximum(np.hypot(bent[..., 0], bent[..., 1]), 1e-12)
        scale = np.interp(radius, self._bent, self._ideal, right=np.nan) / radius
        straight: Floats = bent * scale[..., None]
        return straight

    def _shift(self, ideal: Floats) -> Floats:
        p1, p2 = self._tangential
        squared = (ideal * ideal) @ np.ones(2)
        shift: Floats = 2 * ideal * (ideal @ (p2, p1))[..., None] + squared[..., None] * (p2, p1)
        return shift


@dataclass(frozen=True)
class CameraInfo:
    """The fields of `sensor_msgs/CameraInfo`. `roi` is x, y, width and height."""

    width: int
    height: int
    k: tuple[float, ...]
    d: tuple[float, ...] = ()
    distortion_model: str = "plumb_bob"
    p: tuple[float, ...] = ()
    frame_id: str = ""
    binning: tuple[int, int] = (0, 0)
    roi: tuple[int, int, int, int] = (0, 0, 0, 0)


@lru_cache(maxsize=16)
def lens_for(info: CameraInfo, width: int, height: int, rectified: bool) -> Lens:
    name, matrix, columns = ("P", info.p, 4) if rectified else ("K", info.k, 3)
    usable = len(matrix) == 3 * columns and all(map(math.isfinite, (*matrix, *info.d)))
    if not usable or min(matrix[0], matrix[columns + 1]) <= 0:
        raise FrameError(f"CameraInfo has no usable {name} or D. Calibrate the camera.")
    left, top, roi_width, roi_height = info.roi
    bin_x, bin_y = (max(binning, 1) for binning in info.binning)
    size = (roi_width or info.width) // bin_x, (roi_height or info.height) // bin_y
    if size != (width, height):
        raise FrameError(
            f"CameraInfo is for {size[0]}x{size[1]}, but the image is {width}x{height}. "
            "Calibrate at this size, or use this image's own camera_info."
        )
    focal = matrix[0] / bin_x, matrix[columns + 1] / bin_y
    centre = (matrix[2] - left) / bin_x, (matrix[columns + 2] - top) / bin_y
    if not (0 < centre[0] < width and 0 < centre[1] < height) and not roi_width:
        raise FrameError(
            f"CameraInfo's {name} puts the centre at {centre[0]:g}, {centre[1]:g}, outside the "
            f"{width}x{height} image. Calibrate at this size."
        )
    model, d = ("", ()) if rectified else (info.distortion_model, info.d)
    count = _COEFFICIENTS.get(model, 0)
    if any(d[count:]):
        raise FrameError(
            f"CameraInfo's distortion model {model[:40]!r} with {len(d)} coefficients is not "
            "supported. Use plumb_bob, rational_polynomial or equidistant, or rectify the image."
        )
    return Lens(width, height, focal, centre, d[:count], fisheye=count == 4)


def read_calibration(path: Path, rectified: bool) -> CameraInfo:
    """The file that ROS's camera_calibration writes."""
    content = read_yaml(path)

    def numbers(key: str) -> tuple[float, ...]:
        section = content.get(key)
        data = section.get("data") if isinstance(section, dict) else section
        return tuple(Option(float, (), many=True).check(data, f"{path}: `{key}.data`"))

    width, height = (
        Option(int, 0, between=(1, 2**16)).check(content.get(key), f"{path}: `{key}`")
        for key in ("image_width", "image_height")
    )
    model = content.get("distortion_model", "plumb_bob")
    info = CameraInfo(
        width,
        height,
        numbers("camera_matrix"),
        numbers("distortion_coefficients"),
        Option(str, "").check(model, f"{path}: `distortion_model`"),
        numbers("projection_matrix") if rectified else (),
    )
    try:
        lens_for(info, width, height, rectified)
    except FrameError as error:
        raise UserError(f"{path}: {error}") from None
    return info
