"""A tracker that is told how the camera's own motion moves the image."""

from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.scene.feet import at_edges
from amr_trt.scene.lens import Lens
from amr_trt.scene.mounted_camera import MountedCamera
from amr_trt.scene.records import Flags, Floats, Ints
from amr_trt.scene.tracking.config import TrackConfig
from amr_trt.scene.tracking.matching import assign
from amr_trt.scene.tracking.tracker import NO_ID, Tracker
from amr_trt.scene.transforms import moved

_MIN_SHARE = 0.3  # Of the smaller box, that the two have in common.
_SLACK = 0.15  # Of a box's longer side, for the error in where it was expected.
_KEPT_NAMES = 1024
# A turn moves all depths alike, and driving does not. The tracker learns the rest as velocity.
_USUAL_RANGE_M = 4.0
_TOUCHING_SHARE = 0.01  # Only a box that is at the very edge may take over another's ID.


class Handover:
    def __init__(self) -> None:
        self._rows: NDArray[np.float32] = np.zeros((0, 6), np.float32)
        self._ids: list[int] = []
        self._loose = np.zeros(0, bool)
        self._names: dict[int, int] = {}

    def named(self, tracks: Ints) -> Ints:
        """Our IDs for the tracker's."""
        return np.array([self._names.get(track, track) for track in tracks.tolist()], np.int64)

    def update(
        self, rows: NDArray[np.float32], cut: Flags, tracks: Ints, motion: Floats | None
    ) -> Ints:
        """`motion` is the homography from the last frame's pixels to these."""
        names, own, ids = self._names, tracks.tolist(), self.named(tracks)
        for track in names.keys() & own:
            names[track] = names.pop(track)  # The last to be forgotten.
        before, now = self._ids, ids.tolist()
        heirs, lost = _absent(now, {*before} - {NO_ID}), _absent(before, {NO_ID, *now})
        if heirs and lost:
            expected = self._rows[lost]
            if motion is not None:
                corners = cv2.perspectiveTransform(expected[:, :4].reshape(-1, 2, 2), motion)
                expected[:, :4] = np.sort(corners, 1).reshape(-1, 4)
            shares = _shares(rows[heirs], expected)
            shares *= cut[heirs, None] | self._loose[lost]
            for heir, old in zip(*assign(shares - _MIN_SHARE), strict=True):
                row, name = heirs[heir], before[lost[old]]
                ids[row] = name
                if own[row] != NO_ID:  # A swap, so that the old track cannot come back as a twin.
                    names[next((key for key in names if names[key] == name), name)] = now[row]
                    names[own[row]] = name
        while len(names) > _KEPT_NAMES:
            del names[next(iter(names))]
        self._rows, self._ids = rows.copy(), ids.tolist()
        self._loose = cut | ((tracks == NO_ID) & (ids != NO_ID))
        return ids


def _absent(ids: list[int], others: set[int]) -> list[int]:
    return [row for row, id in enumerate(ids) if id not in others]


def _shares(rows: NDArray[np.float32], others: NDArray[np.float32]) -> NDArray[np.float64]:
    a, b = _padded(rows)[:, None], _padded(others)
    common = (np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])).clip(0).prod(2)
    smaller = np.minimum((a[..., 2:] - a[..., :2]).prod(2), (b[:, 2:] - b[:, :2]).prod(1))
    shares: NDArray[np.float64] = common / smaller * (rows[:, 5, None] == others[:, 5])
    return shares


def _padded(rows: NDArray[np.float32]) -> NDArray[np.float64]:
    slack = 1 + _SLACK * (rows[:, 2:4] - rows[:, :2]).max(1, keepdims=True)
    padded: NDArray[np.float64] = rows[:, :4] + slack * np.array([-1.0, -1, 1, 1])
    return padded


class MovingTracker:
    """With no `sensor`, CameraInfo or odometry, it goes by the boxes alone."""

    def __init__(self, config: TrackConfig | None, sensor: MountedCamera | None) -> None:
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
