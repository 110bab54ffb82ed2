"""What is known of one camera: its lens, its place on the robot, and the robot's in the world."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.depth import other_frame
from amr_trt.scene.lens import CameraInfo, Lens, lens_for, read_calibration
from amr_trt.scene.records import Floats
from amr_trt.scene.transforms import TransformBuffer
from amr_trt.scene.view import View, parse_polygons

_BODY_FROM_OPTICAL = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])


class MountedCamera:
    """Each method raises a FrameError that names what is missing."""

    def __init__(self, config: SceneConfig, transforms: TransformBuffer) -> None:
        self._config, self._transforms = config, transforms
        self._polygons = parse_polygons(config.ignore_polygons)
        self.info: CameraInfo | None = None
        if config.calibration:
            self.info = read_calibration(Path(config.calibration).expanduser(), config.rectified)
        self._given_mount: Floats | None = None
        if config.camera_xyz_m:
            turn = Rotation.from_euler("xyz", config.camera_rpy_deg or (0, 0, 0), degrees=True)
            self._given_mount = np.eye(4)
            self._given_mount[:3, :3] = turn.as_matrix() @ _BODY_FROM_OPTICAL
            self._given_mount[:3, 3] = config.camera_xyz_m
        self._view: View | None = None

    def lens(self, frame: Frame) -> Lens:
        if (info := self.info) is None:
            raise FrameError(
                "No CameraInfo has come. Remap `camera_info` to it, or set `calibration`."
            )
        if other_frame(info.frame_id, frame):
            raise FrameError(
                f"CameraInfo is for `{info.frame_id}`, but the image is in `{frame.frame_id}`. "
                "Remap `camera_info` to this image's own."
            )
        return lens_for(info, frame.image.width, frame.image.height, self._config.rectified)

    def mount(self, frame: Frame) -> Floats:
        """From the optical frame to the base frame."""
        if self._given_mount is not None:
            return self._given_mount
        try:
            return self._transforms.lookup(self._config.base_frame, frame.frame_id, frame.stamp_ns)
        except FrameError as error:
            raise FrameError(
                f"The camera has no pose. {error} Check `base_frame`, or set `camera_xyz_m`."
            ) from None

    def odometry(self, frame: Frame) -> Floats:
        """From the base frame to the one that stands still."""
        config = self._config
        return self._transforms.lookup(config.odom_frame, config.base_frame, frame.stamp_ns)

    def view(self, frame: Frame) -> View:
        lens, mount = self.lens(frame), self.mount(frame)
        if self._view is None or not self._view.fits(lens, mount, frame.frame_id):
            self._view = View(lens, mount, frame.frame_id, self._config, self._polygons)
        return self._view
