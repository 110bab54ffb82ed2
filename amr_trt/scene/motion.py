"""Tracking from a camera that moves, which shifts the whole image and cuts boxes at its edges."""

from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.results import Detections
from amr_trt.scene.feet import at_edges
from amr_trt.scene.lens import Lens
from amr_trt.scene.mounted_camera import MountedCamera
from amr_trt.scene.records import Flags, Floats, Ints
from amr_trt.scene.tracking.config import TrackConfig
from amr_trt.scene.tracking.matching import assign
from amr_trt.scene.tracking.motion import STILL
from amr_trt.scene.tracking.tracker import NO_ID, Tracker
from amr_trt.scene.transforms import moved

# A turn moves all depths alike, and driving does not. The tracker learns the rest as velocity.
_USUAL_RANGE_M = 4.0
# For the handover of IDs.
_TOUCHING_SHARE = 0.01  # Only a box that is at the very edge may take over another's ID.
_MIN_SHARE = 0.3  # Of the smaller box, that the two have in common.
_SLACK = 0.15  # Of a box's longer side, for the error in where it was expected.
_KEPT_NAMES = 1024


class MovingTracker:
    """A tracker that is told how the camera's own motion moves the image.

    With no `camera`, CameraInfo or odometry, it goes by the boxes alone.
    """

    def __init__(self, config: TrackConfig | None, camera: MountedCamera | None) -> None:
        self._tracker, self._camera = Tracker(config), camera
        self._handover = _Handover()
        self._pose: Floats | None = None

    def update(self, frame: Frame, detections: Detections) -> Ints:
        motion, self._pose = self._motion(frame)
        size = np.array([frame.image.width, frame.image.height])
        cut = np.logical_or.reduce(at_edges(detections.boxes, size, _TOUCHING_SHARE), 1)
        restarts = self._tracker.restarts
        tracks = self._tracker.update(detections, frame.stamp_ns, motion)
        if self._tracker.restarts != restarts:
            self._handover = _Handover()
        return self._handover.update(detections, cut, tracks, motion)

    def rename(self, id: int, name: int) -> None:
        """From now on, the object that has `id` is given `name`, which it had before."""
        self._handover.rename(id, name)

    def reset(self) -> None:
        self._tracker.reset()
        self._handover, self._pose = _Handover(), None

    def predict(self, frame: Frame) -> tuple[Detections, Ints]:
        size = frame.image.width, frame.image.height
        predicted, tracks = self._tracker.predict(frame.stamp_ns, size, self._motion(frame)[0])
        return predicted, self._handover.named(tracks)

    def _motion(self, frame: Frame) -> tuple[NDArray[np.float64] | None, Floats | None]:
        if (camera := self._camera) is None or camera.info is None:
            return None, None
        try:
            lens, pose = camera.lens(frame), camera.odometry(frame) @ camera.mount(frame)
        except FrameError:
            return None, None
        return None if self._pose is None else _homography(lens, self._pose, pose), pose


def _homography(lens: Lens, before: Floats, after: Floats) -> NDArray[np.float64] | None:
    """Old pixels to new, from two poses of the optical frame. It is fitted, for distortion."""
    if before.tolist() == after.tolist():
        return STILL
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


class _Handover:
    """Keeps an object's ID while the image's edge cuts it down to a sliver, or gives it back.

    In a turn that takes a frame or two, and the tracker rightly finds the two boxes unlike.
    """

    def __init__(self) -> None:
        self._last = Detections.of([], [], [])
        self._ids: list[int] = []
        self._loose = np.zeros(0, bool)
        self._names: dict[int, int] = {}

    def named(self, tracks: Ints) -> Ints:
        """Our IDs for the tracker's."""
        return np.array([self._names.get(track, track) for track in tracks.tolist()], np.int64)

    def rename(self, id: int, name: int) -> None:
        """It is a swap, so that the old track cannot come back as a twin."""
        tracks = {known: track for track, known in self._names.items()}
        self._names |= {tracks.get(id, id): name, tracks.get(name, name): id}
        self._ids = [{id: name, name: id}.get(each, each) for each in self._ids]

    def update(
        self, detections: Detections, cut: Flags, tracks: Ints, motion: Floats | None
    ) -> Ints:
        """`motion` is the homography from the last frame's pixels to these."""
        names, own, ids = self._names, tracks.tolist(), self.named(tracks)
        for track in names.keys() & own:
            names[track] = names.pop(track)  # The last to be forgotten.
        before, now = self._ids, ids.tolist()
        heirs, lost = _absent(now, {*before} - {NO_ID}), _absent(before, {NO_ID, *now})
        if heirs and lost:
            expected = self._last[lost]
            if motion is not None:
                corners = cv2.perspectiveTransform(expected.boxes.reshape(-1, 2, 2), motion)
                expected = expected.with_boxes(np.sort(corners, 1).reshape(-1, 4))
            shares = _shares(detections[heirs], expected)
            shares *= cut[heirs, None] | self._loose[lost]
            for heir, old in zip(*assign(shares - _MIN_SHARE), strict=True):
                row, name = heirs[heir], before[lost[old]]
                ids[row] = name
                if own[row] != NO_ID:  # A swap, so that the old track cannot come back as a twin.
                    names[next((key for key in names if names[key] == name), name)] = now[row]
                    names[own[row]] = name
        while len(names) > _KEPT_NAMES:
            del names[next(iter(names))]
        self._last, self._ids = Detections(detections.rows.copy()), ids.tolist()
        self._loose = cut | ((tracks == NO_ID) & (ids != NO_ID))
        return ids


def _absent(ids: list[int], others: set[int]) -> list[int]:
    return [row for row, id in enumerate(ids) if id not in others]


def _shares(these: Detections, others: Detections) -> NDArray[np.float64]:
    a, b = _padded(these.boxes)[:, None], _padded(others.boxes)
    common = (np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])).clip(0).prod(2)
    smaller = np.minimum((a[..., 2:] - a[..., :2]).prod(2), (b[:, 2:] - b[:, :2]).prod(1))
    shares: NDArray[np.float64] = common / smaller * (these.classes[:, None] == others.classes)
    return shares


def _padded(boxes: NDArray[np.float32]) -> NDArray[np.float64]:
    slack = 1 + _SLACK * (boxes[:, 2:] - boxes[:, :2]).max(1, keepdims=True)
    padded: NDArray[np.float64] = boxes + slack * np.array([-1.0, -1, 1, 1])
    return padded
