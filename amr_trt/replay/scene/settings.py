"""The nodes' scene parameters, as a replay's settings."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from amr_trt.core.errors import UserError
from amr_trt.core.options import options_of, setting
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.scene.config import SCENE_OPTIONS, SceneConfig
from amr_trt.scene.tracking.config import REUSE_OPTIONS, TRACK_OPTIONS, ReuseConfig, TrackConfig
from amr_trt.sensors.lidar.config import LIDAR_OPTIONS, LidarConfig, lidar_among, lidar_keys

# A run stores this, so that a difference can be laid to a change in how a frame is measured.
# Runs that lack it are from before obstacles were remembered.
RULES = 2

# Without a robot's config, models have no names: there are only `model` and `floor_model`.
BY_NAME = "object_model", "object_models", "depth_model"
_SCENE = {key: option for key, option in SCENE_OPTIONS.items() if key not in BY_NAME}
_SCENE["floor_model"] = replace(
    _SCENE["floor_model"], help="A segmentation model, given as `model` is. It turns free space on."
)


@dataclass(frozen=True)
class ReplayedScene:
    """`models` are the names of all that see the camera, where a robot's config gave them."""

    config: SceneConfig = field(default_factory=SceneConfig)
    tracking: TrackConfig = field(default_factory=TrackConfig)
    reuse: ReuseConfig = field(default_factory=ReuseConfig)
    camera_info_topic: str = setting("", "The bag's CameraInfo; empty for the image's own.")
    depth_topic: str = setting("", "The bag's aligned depth; empty for the image's own.")
    models: tuple[str, ...] = ()
    lidars: tuple[LidarConfig, ...] = ()
    draw_lidar: bool = setting(False, "Draw the lidar's points on the report's and video's frames.")

    def __post_init__(self) -> None:
        if self.reuse.enabled and not self.config.track:
            raise UserError("Temporal reuse moves boxes along their tracks. Turn `track` on.")
        if self.depth_topic and not self.config.depth:
            raise UserError("`depth_topic` is set, but `depth` is off. Turn it on.")
        if self.draw_lidar and not self.lidars:
            raise UserError("`draw_lidar` is on, but `lidar` is off. Turn it on.")
        if self.lidars and not (self.config.places_objects or self.draw_lidar or self.models):
            raise UserError(
                "`lidar` is on, but nothing uses it. Turn on `detections_3d`, `obstacles`, "
                "`speed_limit` or `draw_lidar`."
            )
        if self.config.depth and not (self.config.places_objects or self.models):
            raise UserError(
                "`depth` is on, but nothing uses it. Turn on `detections_3d`, `obstacles` or "
                "`speed_limit`."
            )

    @classmethod
    def among(cls, settings: Mapping[str, Any], models: tuple[str, ...] = ()) -> "ReplayedScene":
        scene, tracking, reuse, topics = (
            {key: value for key, value in settings.items() if key in table}
            for table in (SCENE_OPTIONS, TRACK_OPTIONS, REUSE_OPTIONS, _TOPICS)
        )
        configs = SceneConfig(**scene), TrackConfig(**tracking), ReuseConfig(**reuse)
        return cls(*configs, **topics, models=models, lidars=_lidars(settings))

    @property
    def enabled(self) -> bool:
        return self.config.enabled or bool(self.config.floor_model) or self.draw_lidar

    def unusual(self) -> dict[str, Any]:
        """Those that are not default. Files are left out, as a run records their content."""
        values = {**asdict(self.config), **asdict(self.tracking), **asdict(self.reuse)}
        del values["floor_model"], values["calibration"]
        each = [{"lidar": True, **lidar_keys(replace(lidar, topic=""))} for lidar in self.lidars]
        for key in each[0] if each else ():
            own = [keys[key] for keys in each]
            values[key] = json.loads(json.dumps(own)) if len({*own}) > 1 else own[0]  # As stored.
        options = SCENE_OPTIONS | REPLAY_OPTIONS | LIDAR_OPTIONS
        return {key: value for key, value in values.items() if value != options[key].default}


def _lidars(settings: Mapping[str, Any]) -> tuple[LidarConfig, ...]:
    """A robot's config or incident gives `lidars`, each with its own keys. The user's keys win."""
    given = {key: value for key, value in settings.items() if key in _LIDAR}
    each = settings.get("lidars") or [{}]
    if topics := given.pop("lidar_topic", "").replace(",", " ").split():
        each = [{**_keys_of(topic, each), "lidar": True, "lidar_topic": topic} for topic in topics]
    found = (lidar_among({**own, **given}) for own in each)
    return tuple(replace(lidar, name=str(n)) for n, lidar in enumerate(filter(None, found)))


def _keys_of(topic: str, lidars: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """The robot's own for that topic. Another lidar's pose would misplace all its points."""
    named = [own for own in lidars if own.get("lidar_topic", "").strip("/") == topic.strip("/")]
    first, *others = ({**own, "lidar": True, "lidar_topic": ""} for own in named or lidars)
    if any(other != first for other in others):
        raise UserError(
            f"The robot's lidars differ in their settings, and none is on {topic}. Leave "
            f"`lidar_topic` out, and say which one that is, as in `--remap ITS_TOPIC:={topic}`."
        )
    return first


_TOPICS = options_of(ReplayedScene)
_LIDAR = {key: option for key, option in LIDAR_OPTIONS.items() if key != "lidar_max_age_s"}
_LIDAR["lidar_topic"] = replace(
    _LIDAR["lidar_topic"], help="The bag's lidar, or several with commas. If empty, its only one."
)
REPLAY_OPTIONS = {**_SCENE, **TRACK_OPTIONS, **REUSE_OPTIONS, **_TOPICS, **_LIDAR}


def floor_config(config: PipelineConfig, scene: ReplayedScene) -> PipelineConfig | None:
    """For the floor model's own pipeline; or None if there is no such model, or it runs anyway.

    It takes no other builder setting, since those name the detector's layers and shapes.
    """
    (detector,), model = config.models, scene.config.floor_model
    if scene.models or model in ("", detector.model):
        return None
    floor = ModelConfig(model=model, precision=detector.precision, plugins=detector.plugins)
    return replace(config, models=(floor,))
