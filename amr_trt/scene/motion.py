"""A tracker that is told how the camera's own motion moves the image."""

from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.frames.errors import FrameError
from amr_trt.frames.frame import Frame
from amr_trt.scene.feet import at_edges
from amr_trt.scene.handover import Handover
from amr_trt.scene.lens import Lens
from amr_trt.scene.records import Floats, Ints
from amr_trt.scene.sensor import Sensor
from amr_trt.scene.tracking.config import TrackConfig
from amr_trt.scene.tracking.tracker import Tracker
from amr_trt.scene.transforms import moved

# A turn moves all depths alike, and driving does not. The tracker learns the rest as velocity.
_USUAL_RANGE_M = 4.0
_TOUCHING_SHARE = 0.01  # Only a box that is at the very edge may take over another's ID.


class MovingTracker:
    """With no `sensor`, CameraInfo or odometry, it goes by the boxes alone."""

    def __init__(self, config: TrackConfig | None, sensor: Sensor | None) -> None:
        self._tracker, self._sensor = Tracker(config), sensor
        self._handover = Handover()
        self._pose: Floats | None = None

    def update(self, frame: Frame, rows: NDArray[np.float32]) -> Ints:
        motion, self._pose = self._motion(frame)
        size = np.array([frame.image.width, frame.image.height])
        cut = np.logical_or.reduce(at_edges(rows[:, :4], size, _TOUCHING_SHARE), 1)
        restarts = self._tracker.restarts
        tracks = self._tracker.update(rows, frame.stamp_ns, motion)
        if self._tracker.restarts != restarts:
            self._handover = Handover()
        return self._handover.update(rows, cut, tracks, motion)

    def reset(self) -> None:
        self._tracker.reset()
        self._handover, self._pose = Handover(), None

    def predict(self, frame: Frame) -> tuple[NDArray[np.float32], Ints]:
        size = frame.image.width, frame.image.height
        rows, tracks = self._tracker.predict(frame.stamp_ns, size, self._motion(frame)[0])
        return rows, self._handover.named(tracks)

    def _motion(self, frame: Frame) -> tuple[NDArray[np.float64] | None, Floats | None]:
        if (sensor := self._sensor) is None or sensor.info is None:
            return None, None
        try:
            lens, pose = sensor.lens(frame), sensor.odometry(frame) @ sensor.mount(frame)
        except FrameError:
            return None, None
        return None if self._pose is None else homography(lens, self._pose, pose), pose


def homography(lens: Lens, before: Floats, after: Floats) -> NDArray[np.float64] | None:
    """Old pixels to new, from two poses of the optical frame. It is fitted, for distortion."""
    pixels, points = _landmarks(lens)
    now = lens.pixels(moved(np.linalg.inv(after) @ before, points))
    kept = np.isfinite(now[:, 0])
    if np.count_nonzero(kept) < 8:
        return None
    matrix: NDArray[np.float64] | None = cv2.findHomography(pixels[kept], now[kept])[0]
    return matrix


@lru_cache(maxsize=16)
def _landmarks(lens: Lens) -> tuple[Floats, Floats]:
    xs, ys = np.linspace(0.1, 0.9, 5) * lens.width, np.linspace(0.2, 0.8, 3) * lens.height
    pixels = np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)
    rays = lens.rays(pixels)
    return pixels, rays * (_USUAL_RANGE_M / np.linalg.norm(rays, axis=1, keepdims=True))
