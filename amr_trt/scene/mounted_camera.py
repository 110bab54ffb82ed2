"""What is known of one camera: its lens, its place on the robot, and the robot's in the world."""

import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.options import AUTO
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.lens import (
    CameraInfo,
    Lens,
    check_baseline,
    lens_for,
    read_calibration,
    stereo_pose,
)
from amr_trt.scene.records import Floats
from amr_trt.scene.transforms import STEP_NS, FrameTime, TransformBuffer
from amr_trt.scene.view import View, parse_polygons
from amr_trt.sensors.camera.messages import base_topic

BODY_FROM_OPTICAL = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])
NO_OFFSET: Floats = np.eye(4)

_RECTIFIED = re.compile(r"(^|/)image_rect(_\w+)?$")
_SAME = 2e-3  # In metres, and in radians.
_LEAST_UP = 0.2  # A camera that looks further down than 78° has no top.
_KEEP_DEG = 55  # A camera that rolls to and fro about 45° keeps its turn.


class MountedCamera:
    """Each method raises a FrameError that names what is missing."""

    def __init__(self, config: SceneConfig, transforms: TransformBuffer) -> None:
        self._config, self._transforms = config, transforms
        self._polygons = parse_polygons(config.ignore_polygons)
        self.info: CameraInfo | None = None
        if config.calibration:
            path = Path(config.calibration).expanduser()
            self.info = read_calibration(path, config.rectified is True)
        self._given_mount: Floats | None = None
        if config.camera_xyz_m:
            turn = Rotation.from_euler("xyz", config.camera_rpy_deg or (0, 0, 0), degrees=True)
            self._given_mount = np.eye(4)
            self._given_mount[:3, :3] = turn.as_matrix() @ BODY_FROM_OPTICAL
            self._given_mount[:3, 3] = config.camera_xyz_m
        self._view: View | None = None
        self._offset: tuple[object, Floats] = None, NO_OFFSET  # After all that it was made from.
        self._last: tuple[int, FrameTime] | None = (
            None  # After its frame's arrival, as are the next.
        )
        self._step = 0, FrameTime(0)
        self._turn: tuple[int, int] | None = None

    def follow(self, frame: Frame) -> int:
        """Is told of each frame as it comes. Gives the step that the clock took before it, or 0."""
        if self._last and frame.arrived_ns <= self._last[0]:  # A slower model's.
            return 0
        last = self._last[1] if self._last else FrameTime(frame.stamp_ns)
        gap_ns = frame.stamp_ns - last.stamp_ns
        step_ns = 0 if 0 <= gap_ns <= STEP_NS + 2 * last.period_ns else gap_ns - last.period_ns
        time = FrameTime(frame.stamp_ns, step_ns, last.period_ns if step_ns else gap_ns)
        self._last = frame.arrived_ns, time
        self._step = self._last if step_ns else self._step
        return step_ns

    def lens(self, frame: Frame) -> Lens:
        info = self._info()
        # The second camera of a pair may name the first one's frame.
        if not (info.has_baseline or self.shares_frame(info.frame_id, frame)):
            raise FrameError(
                f"CameraInfo is for `{info.frame_id}`, but the image is in `{frame.frame_id}`. "
                "Remap `camera_info` to this image's own."
            )
        return lens_for(info, frame.image.width, frame.image.height, self._rectified(frame))

    def shares_frame(self, frame_id: str, frame: Frame) -> bool:
        """Whether that is the image's frame: by its name, or because TF shows the two as one."""
        if frame_id.lstrip("/") in ("", frame.frame_id.lstrip("/")):
            return True
        with suppress(FrameError):
            between = self._transforms.lookup(frame.frame_id, frame_id, self._time(frame), True)
            return bool(np.abs(between - NO_OFFSET).max() < _SAME)
        return False

    def offset(self, frame: Frame) -> Floats:
        """From the lens's rays to the image's frame. It is `NO_OFFSET` but for a stereo camera."""
        info, rectified = self._info(), self._rectified(frame)
        frames = self._transforms.frames() if info.has_baseline else None
        if self._offset[0] != (key := (info, rectified, frame.frame_id, frames)):
            offset = np.eye(4)
            offset[:3, :3], baseline_m = stereo_pose(info, rectified)
            if baseline_m.any() and not self._has_own_frame(frame, baseline_m):
                check_baseline(baseline_m)
                offset[:3, 3] = baseline_m
            self._offset = key, NO_OFFSET if (offset == NO_OFFSET).all() else offset
        return self._offset[1]

    def mount(self, frame: Frame) -> Floats:
        """From the lens's rays to the base frame."""
        pose = self._pose(frame)
        offset = self.offset(frame) if self.info else NO_OFFSET
        return pose if offset is NO_OFFSET else pose @ offset

    def odometry(self, frame: Frame) -> Floats:
        """From the base frame to the one that stands still."""
        config = self._config
        return self._transforms.lookup(config.odom_frame, config.base_frame, self._time(frame))

    def view(self, frame: Frame) -> View:
        lens, mount, frame_id = self.lens(frame), self.mount(frame), frame.frame_id.lstrip("/")
        if self._view is None or not self._view.fits(lens, mount, frame_id):
            self._view = View(lens, mount, frame_id, self._config, self._polygons)
        return self._view

    def upright(self, frame: Frame) -> int:
        """The degrees clockwise by which models are to turn this frame, and those after it.

        It is for the camera's own thread, and raises nothing.
        """
        since_ns, turn = self._turn or (0, 0)
        with suppress(FrameError):
            if (wanted := upright_deg(self._pose(frame), turn)) != turn:
                since_ns, turn = frame.arrived_ns, wanted
        self._turn = since_ns, turn
        return turn

    def was_upright(self, frame: Frame) -> bool:
        """False for a frame that the models took before its pose was known, and so sideways."""
        if (turn := self._turn) is None:
            return True
        return frame.arrived_ns >= turn[0] and upright_deg(self._pose(frame), turn[1]) == turn[1]

    def _info(self) -> CameraInfo:
        if self.info is None:
            raise FrameError(
                "No CameraInfo has come. Remap `camera_info` to it, or set `calibration`."
            )
        return self.info

    def _rectified(self, frame: Frame) -> bool:
        if self._config.rectified == AUTO:
            return bool(_RECTIFIED.search(base_topic(frame.source)))
        return self._config.rectified

    def _time(self, frame: Frame) -> FrameTime:
        (arrived_ns, step), last = self._step, self._last
        recent = frame.arrived_ns >= arrived_ns and 0 <= frame.stamp_ns - step.stamp_ns < STEP_NS
        return FrameTime(frame.stamp_ns, step.step_ns * recent, last[1].period_ns if last else 0)

    def _pose(self, frame: Frame) -> Floats:
        """Of the image's frame."""
        if self._given_mount is not None:
            return self._given_mount
        try:
            base_frame = self._config.base_frame
            return self._transforms.lookup(base_frame, frame.frame_id, self._time(frame), True)
        except FrameError as error:
            raise FrameError(
                f"The camera has no pose. {error} Check `base_frame`, or set `camera_xyz_m`."
            ) from None

    def _has_own_frame(self, frame: Frame, baseline_m: Floats) -> bool:
        """ROS gives both cameras of a pair the first one's frame, but many drivers do not. Then
        the pose holds the baseline already, and TF has a frame where the first camera is."""
        name = frame.frame_id.lower()
        if self._given_mount is not None or ("right" in name and "left" not in name):
            return True
        if not self.shares_frame(self._info().frame_id, frame):
            return True
        for other in self._transforms.frames():
            with suppress(FrameError):
                pose = self._transforms.lookup(frame.frame_id, other, self._time(frame), True)
                if np.linalg.norm(pose[:3, 3] + baseline_m) < 0.1 * np.linalg.norm(baseline_m):
                    return True
        return False


def upright_deg(mount: Floats, now_deg: int) -> int:
    right, down = (-mount[2, :2]).tolist()  # Where the floor lies in the picture.
    roll_deg = math.degrees(math.atan2(right, down))
    if math.hypot(right, down) < _LEAST_UP:
        return now_deg
    if abs((roll_deg - now_deg + 180) % 360 - 180) < _KEEP_DEG:
        return now_deg
    return round(roll_deg / 90) % 4 * 90
