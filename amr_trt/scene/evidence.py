"""The one place where a camera's geometry is held against the evidence.

Every range rests on a calibration, a pose and odometry. Where one is shown to be wrong, the frame
has a named fault, and gives nothing.
"""

from contextlib import suppress

from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.health import Fault, Problem
from amr_trt.scene.alignment import AlignmentCheck
from amr_trt.scene.floor_check import FloorCheck
from amr_trt.scene.odometer import flattened
from amr_trt.scene.records import Blindness
from amr_trt.scene.scene import Scene
from amr_trt.scene.view import View
from amr_trt.sensors.camera.checks import Glance

_LOOK_S = 0.24  # Depth is looked at four times a second.
_LONGEST_STEP_S = 1.0
_SIDEWAYS = Problem(
    Fault.NO_SCENE, "The model saw this frame before the camera's pose could turn it upright."
)


class Evidence:
    """For one camera. What is merely missing is left for the scene to name."""

    def __init__(self, scene: Scene) -> None:
        self._scene, config = scene, scene.config
        self._floor = FloorCheck(heights=not (config.obstacles or config.speed_limit))
        self._alignment = AlignmentCheck()
        self._looked_ns: int | None = None

    def judge(self, frame: Frame, model: str, glance: Glance | None) -> Problem | None:
        """`glance` is None for a picture that shows nothing, or is not to be judged."""
        scene = self._scene
        if problem := self._dispute(frame):
            return problem
        try:
            view = scene.view(frame)
            if scene.config.depth and scene.places(model) and model == scene.object_model:
                with suppress(FrameError):
                    self._look(view, frame, glance)
            upright = scene.camera.was_upright(frame)
        except Blindness as error:
            return Problem(error.fault, str(error))
        except FrameError:
            return None
        return self._floor.problem or self._alignment.problem or (None if upright else _SIDEWAYS)

    def _dispute(self, frame: Frame) -> Problem | None:
        config, transforms = self._scene.config, self._scene.transforms
        fault, child = Fault.BAD_POSE, ""
        if not config.camera_xyz_m and config.base_frame in transforms.ancestors(frame.frame_id):
            child = transforms.disputed(config.base_frame, frame.frame_id)
        if not child and config.odom_frame and (config.detections_3d or config.remembers):
            fault, child = (
                Fault.BAD_ODOMETRY,
                transforms.disputed(config.odom_frame, config.base_frame),
            )
        if not child:
            return None
        what = "odometry" if fault is Fault.BAD_ODOMETRY else "the camera's pose"
        return Problem(
            fault,
            f"On TF, `{child}` jumps to and fro, so two publishers of {what} disagree. Keep one, "
            "and turn off the other's transform, as with `publish_tf: false`.",
        )

    def _look(self, view: View, frame: Frame, glance: Glance | None) -> None:
        scene, last_ns = self._scene, self._looked_ns
        step_s = _LOOK_S if last_ns is None else abs(frame.stamp_ns - last_ns) / 1e9
        if step_s < min(_LOOK_S, self._floor.due_s - 1e-3):
            return
        depth, pose = scene.depth(frame), None
        self._looked_ns, step_s = frame.stamp_ns, min(step_s, _LONGEST_STEP_S)
        with suppress(FrameError):
            pose = flattened(scene.camera.odometry(frame) @ view.base_from_level)
        self._floor.look(view, depth, pose, step_s)
        if glance and not glance.tiny:
            self._alignment.look(glance.grid, depth, step_s)
