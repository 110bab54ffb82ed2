"""Gives each detection the ID of its object. No detection is dropped, moved or reordered."""

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.results import Detections, Tensor
from amr_trt.scene.tracking.config import TrackConfig
from amr_trt.scene.tracking.matching import Indices, assign, common_shift, worth
from amr_trt.scene.tracking.motion import STILL, Floats, Motion, centred, corners

Ids = NDArray[np.int64]

NO_ID = -1
UNSTAMPED_STEP_S = 1 / 15  # For a camera whose stamps stand still.
TENTATIVE_S = 0.3  # How long a track with no ID yet may go unseen.
# In the units of `worth`.
TENTATIVE_COST = 3.0  # So that a stray box does not take over from a known object.
GOOD_FIT = 7.0  # Pairs that are this good on average need no search for a camera's turn.
_BOOK = np.dtype([("id", "i8"), ("label", "i8"), ("evidence", "f8"), ("unseen_s", "f8")])


class Tracker:
    """For one camera and one model, and one thread at a time.

    `restarts` counts the stamps that went back, or on by more than `track_keep_s`.
    """

    def __init__(self, config: TrackConfig | None = None) -> None:
        self._config = config or TrackConfig()
        self._next_id = 1
        self.restarts = 0
        self.reset()

    def reset(self) -> None:
        """Forgets every track. No ID is given twice, so none can pass to another object."""
        self.stamp_ns: int | None = None
        self._motion = Motion(np.zeros((5, 0, 4)))
        self._book = np.zeros(0, _BOOK)
        self._last = Detections.of([], [], [])
        self._track_of_row: Indices = np.zeros(0, np.intp)
        self._had_camera = True

    def update(self, detections: Detections, stamp_ns: int, camera: Floats | None = None) -> Ids:
        """An ID for each detection, or NO_ID.

        `camera` is the 3 x 3 homography from the pixels of the last update, whose stamp is
        `self.stamp_ns`, to these.
        """
        step_s = self._step_s(stamp_ns)
        camera = _usable(camera)
        self._motion = self._motion.after(step_s, camera)
        self._book["unseen_s"] += step_s
        seen, labels = centred(detections.boxes.astype(np.float64)), detections.classes
        # With the camera's motion known there is no need to guess it, unless it was missing before:
        # speeds learnt without `camera` hold its motion too, and would count it twice.
        told, self._had_camera = camera is not None and self._had_camera, camera is not None
        tracks, found = self._match(seen, labels, step_s, told)
        self._motion.correct(tracks, seen[found])
        self._book["unseen_s"][tracks] = 0
        self._track_of_row = self._renew(tracks, found, seen, labels)
        self._last, self.stamp_ns = detections.with_boxes(detections.boxes), stamp_ns
        return self._confirm(detections.scores)

    def steadied(self) -> Detections:
        """The last detections, with boxes that shake less and may lag a little."""
        return self._last.with_boxes(corners(self._motion.boxes[self._track_of_row]))

    def predict(
        self, stamp_ns: int, size: tuple[int, int], camera: Floats | None = None
    ) -> tuple[Detections, Ids]:
        """The last detections, moved on to `stamp_ns`, and their IDs. Changes nothing.

        Boxes are cut to the image's `size`, width and height, and those that left it are left out.
        """
        step_s = 0.0 if self.stamp_ns is None else (stamp_ns - self.stamp_ns) / 1e9
        step_s = min(max(step_s, 0), self._config.track_keep_s)
        last, motion = self._last, Motion(self._motion.state[:, self._track_of_row])
        motion.boxes[:] = centred(last.boxes.astype(np.float64))  # The filter's own can lag.
        moved = last.with_boxes(corners(motion.after(step_s, _usable(camera)).boxes))
        moved.boxes[:] = moved.boxes.clip(0, size * 2)  # Only now, so that no mask is squeezed.
        if moved.keypoints is not None:  # One that has left the image is not seen.
            points, within = moved.keypoints, moved.keypoints[..., :2].clip(0, size)
            points[..., 2] *= (np.abs(within - points[..., :2]) < 1).all(axis=2)
            points[..., :2] = within
        inside = (moved.boxes[:, 2:] > moved.boxes[:, :2]).all(axis=1)
        return moved[inside], self._book["id"][self._track_of_row[inside]]

    def _step_s(self, stamp_ns: int) -> float:
        step_s = 0.0 if self.stamp_ns is None else (stamp_ns - self.stamp_ns) / 1e9
        if not 0 <= step_s <= self._config.track_keep_s:
            self.restarts += 1
            self.reset()
            return UNSTAMPED_STEP_S
        return step_s or UNSTAMPED_STEP_S

    def _match(
        self, seen: Floats, labels: Indices, step_s: float, told: bool
    ) -> tuple[Indices, Indices]:
        motion, book, last = self._motion, self._book, self._track_of_row
        alive = book["unseen_s"] <= self._config.track_keep_s
        allowed = (book["label"][:, None] == labels) & alive[:, None]
        handicap = TENTATIVE_COST * (book["id"] == NO_ID)[:, None]
        values = (worth(motion.boxes, motion.doubt, seen) - handicap) * allowed
        tracks, found = assign(values)
        if told or values[tracks, found].sum() >= GOOD_FIT * min(len(last), len(seen)):
            return tracks, found
        shift = common_shift(motion.boxes[last], motion.doubt[last], seen, allowed[last], step_s)
        if shift is None:
            return tracks, found
        motion.shift(shift, step_s)
        return assign((worth(motion.boxes, motion.doubt, seen) - handicap) * allowed)

    def _renew(self, tracks: Indices, found: Indices, seen: Floats, labels: Indices) -> Indices:
        """Ends old tracks, starts one for each detection without, and gives each row's track."""
        keep_s = np.where(self._book["id"] == NO_ID, TENTATIVE_S, self._config.track_keep_s)
        kept = self._book["unseen_s"] <= keep_s
        track_of_row = np.full(len(seen), -1, np.intp)
        if len(found) == len(seen) and kept.all():
            track_of_row[found] = tracks
            return track_of_row
        track_of_row[found] = (kept.cumsum() - 1)[tracks]
        new = track_of_row < 0
        track_of_row[new] = kept.sum() + np.arange(new.sum())
        born = Motion.starting(seen[new], _shared_velocity(self._motion.velocities[tracks]))
        entries = np.zeros(new.sum(), _BOOK)
        entries["id"], entries["label"] = NO_ID, labels[new]
        self._motion = Motion(np.concatenate([self._motion.state[:, kept], born.state], axis=1))
        self._book = np.concatenate([self._book[kept], entries])
        return track_of_row

    def _confirm(self, scores: Tensor) -> Ids:
        ids, evidence, tracks = self._book["id"], self._book["evidence"], self._track_of_row
        evidence[tracks] += scores
        due = tracks[(ids[tracks] == NO_ID) & (evidence[tracks] >= self._config.track_confirm)]
        for track in due.tolist():
            ids[track], self._next_id = self._next_id, self._next_id + 1
        return ids[tracks]


def _shared_velocity(velocities: Floats) -> Floats:
    """What all boxes do is the camera's doing, and a new box will do it too."""
    if not len(velocities):
        return np.zeros(2)
    mean = velocities.mean(axis=0)
    shared: Floats = mean * mean**2 / ((velocities**2).mean(axis=0) + 1e-9)
    return shared


def _usable(camera: Floats | None) -> Floats | None:
    """One NaN from TF must not spoil every track."""
    if camera is None or camera is STILL:
        return camera
    if not np.isfinite(camera).all() or (volume := np.linalg.det(camera)) == 0:
        return None
    # A homography holds at any scale, a negative one too. At this one, depth is about 1.
    return np.asarray(camera / np.cbrt(volume))
