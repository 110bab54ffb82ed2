"""One camera's parameters for its scene, tracks and reuse. With all off, this loads no SciPy."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from rclpy.exceptions import InvalidTopicNameException
from rclpy.validate_topic_name import validate_topic_name

from amr_trt.core.errors import UserError
from amr_trt.core.options import Option
from amr_trt.core.sensor import CameraConfig
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.ros.parameters import values_for
from amr_trt.scene.config import SCENE_OPTIONS, SceneConfig
from amr_trt.scene.tracking.config import REUSE_OPTIONS, TRACK_OPTIONS, ReuseConfig, TrackConfig

_TOPIC_OPTIONS = {
    "camera_info_topic": Option(str, "", "The CameraInfo topic; empty for the image's own."),
    "depth_topic": Option(str, "", "The aligned depth topic; empty for `depth`."),
}
SCENE_PARAMETERS = SCENE_OPTIONS | TRACK_OPTIONS | REUSE_OPTIONS | _TOPIC_OPTIONS


@dataclass(frozen=True)
class SceneSettings:
    scene: SceneConfig
    tracking: TrackConfig
    reuse: ReuseConfig
    camera_info_topic: str
    depth_topic: str

    @classmethod
    def read(
        cls, camera: CameraConfig, config: PipelineConfig, values: dict[str, Any]
    ) -> "SceneSettings":
        """It checks all that needs no model, since a build takes minutes."""
        try:
            scene = SceneConfig(**values_for(camera.name, SCENE_OPTIONS, values))
            reuse = ReuseConfig(**values_for(camera.name, REUSE_OPTIONS, values))
            if reuse.enabled and not scene.track:
                key = "infer_every" if reuse.infer_every else "infer_on_change"
                raise UserError(f"`{key}` moves boxes along their tracks. Set `track` to true.")
            topics = values_for(camera.name, _TOPIC_OPTIONS, values)
            if topics["depth_topic"] and not scene.depth:
                raise UserError("`depth_topic` is set, but `depth` is off. Turn it on.")
            check_topics(topics)
            models = [m.name for m in config.models if m.name in camera.models or not camera.models]
            if scene.enabled and models:
                _try(scene, models)
        except UserError as error:
            raise UserError(f"{error} (Camera {camera.name}.)" if camera.name else error) from None
        tracking = TrackConfig(**values_for(camera.name, TRACK_OPTIONS, values))
        return cls(scene, tracking, scene.bounded(reuse), **topics)


def check_topics(topics: dict[str, str]) -> None:
    for key in filter(topics.get, topics):
        try:
            validate_topic_name(topics[key])
        except InvalidTopicNameException as error:
            raise UserError(f"`{key}`: {str(error).splitlines()[0]} Correct it.") from None


def _try(scene: SceneConfig, models: list[str]) -> None:
    try:
        import_module("amr_trt.ros.scene.camera")
        if scene.speed_limit:
            import_module("nav2_msgs.msg")
        from amr_trt.scene.scene import Scene
    except ModuleNotFoundError as error:
        users = "`speed_limit`" if error.name == "nav2_msgs" else "tracks and the scene"
        raise UserError(f"{error.name} is missing. Install it, or turn off {users}.") from None
    Scene(scene, models)
