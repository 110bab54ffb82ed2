"""Which node has which parameters, and the pipeline that they describe together."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rclpy.exceptions import InvalidTopicNameException
from rclpy.node import Node
from rclpy.validate_topic_name import validate_topic_name

from amr_trt.core.errors import UserError
from amr_trt.core.options import Option, read_yaml
from amr_trt.core.redaction import redact
from amr_trt.core.sensor import CameraConfig
from amr_trt.model.load import ENGINE_SUFFIXES, locate
from amr_trt.model.manifest import is_manifest
from amr_trt.pipeline.config import (
    CAMERA_HEALTH_OPTIONS,
    CAMERA_OPTIONS,
    FLEET_OPTIONS,
    MODEL_HEALTH_OPTIONS,
    MODEL_OPTIONS,
    PROCESS_HEALTH_OPTIONS,
    PROCESS_OPTIONS,
    SELECTION_OPTIONS,
    ModelConfig,
    PipelineConfig,
)
from amr_trt.pipeline.update.state import default_path
from amr_trt.ros.incident_options import INCIDENT_OPTIONS
from amr_trt.ros.names import check_names, is_remapped, topic_name
from amr_trt.ros.parameters import Parameters, values_for
from amr_trt.ros.scene.settings import SCENE_PARAMETERS, SceneSettings
from amr_trt.ros.telemetry.settings import METRICS_OPTIONS
from amr_trt.sources.address import check_source

_AUTOSTART = {"autostart": Option(bool, True, "Configure and activate without being told to.")}
_WATCHDOG = {"expect_watchdog": Option(bool, False, "A watchdog that never speaks is dead.")}
_NAMES = Option(str, (), "Names, where there are several.", many=True)
_CAMERA = CAMERA_OPTIONS | CAMERA_HEALTH_OPTIONS
_MODEL = MODEL_OPTIONS | MODEL_HEALTH_OPTIONS
_PROCESS = PROCESS_OPTIONS | PROCESS_HEALTH_OPTIONS | FLEET_OPTIONS
# Any node can set a parameter. These say what may load, and which file we write.
_TRUST = ("trusted_keys", "model_folder", "model_state", "plugins")

log = logging.getLogger(__name__)


class Settings:
    def __init__(self, nodes: Sequence[Node], origin: Callable[[str], str]) -> None:
        self._origin = origin
        self.all = [Parameters(node, origin) for node in nodes]
        self.preprocess, self.inference, self.postprocess = self.all
        self._cameras = self._names(self.preprocess, "cameras")
        self._models = self._names(self.inference, "models")
        self.preprocess.declare(_CAMERA, self._cameras)
        self.inference.declare(_MODEL, self._models, fixed=_TRUST)
        self.inference.declare(_PROCESS, fixed=_TRUST)
        self.inference.declare(_WATCHDOG, fixed=_WATCHDOG)
        self.inference.declare(METRICS_OPTIONS, fixed=METRICS_OPTIONS)
        self.inference.declare(INCIDENT_OPTIONS, fixed=INCIDENT_OPTIONS)
        self.postprocess.declare(SELECTION_OPTIONS, self._models)
        self.postprocess.declare(SCENE_PARAMETERS, self._cameras)
        for parameters in self.all:
            parameters.declare(_AUTOSTART, fixed=_AUTOSTART)
        for parameters in self.all:
            parameters.check_known(self.all)
        self._at_start = [*self.preprocess.values.values(), *self.inference.values.values()]

    def refuse_new_code(self, values: dict[str, Any]) -> None:
        """Whoever starts the process may name code for it to run. Other nodes may not."""
        signed = self.inference.values["trusted_keys"]
        for key, value in values.items():
            short = key.rpartition(".")[2]
            if value in self._at_start:
                continue
            if short in ("model", "int8_model") and not signed and _is_code(value):
                raise UserError(
                    f"`{key}` is a built engine or has its own `family`. That is code, which "
                    "without `trusted_keys` only start-up may give. Start again with it."
                )
            # Other settings than those that may be shown can write files and load libraries.
            if short == "source" and value.lower().startswith("gst:") and redact(value) != value:
                raise UserError(
                    f"`{key}` is a GStreamer pipeline with settings that only start-up may give. "
                    "Set it in a parameter file, and start again."
                )

    def config(self) -> PipelineConfig:
        self.refuse_new_code(self.inference.values)  # The file may be newer than the parameter.
        config = self.unchecked()
        for camera in config.cameras:
            self._check_camera(camera)
        self._warn_of_unused(config.cameras)
        return config

    def unchecked(self) -> PipelineConfig:
        preprocess, inference = self.preprocess.values, self.inference.values
        models = [
            ModelConfig(name, **values_for(name, _MODEL, inference), **selection)
            for name, selection in self.selections(self.postprocess.values).items()
        ]
        cameras = [CameraConfig(n, **values_for(n, _CAMERA, preprocess)) for n in self._cameras]
        process = values_for("", _PROCESS, inference)
        if process["model_folder"] and not process["model_state"]:
            node = self.inference.node.get_fully_qualified_name()
            process["model_state"] = str(default_path(node))
        return PipelineConfig(tuple(cameras), tuple(models), **process)

    def scenes(self, config: PipelineConfig) -> dict[str, SceneSettings]:
        """Of the cameras that have any part of one turned on."""
        scenes = {
            c.name: SceneSettings.read(c, config, self.postprocess.values) for c in config.cameras
        }
        return {name: settings for name, settings in scenes.items() if settings.scene.enabled}

    def selections(self, values: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return {name: values_for(name, SELECTION_OPTIONS, values) for name in self._models}

    def located(self, error: UserError) -> UserError:
        """An error that starts with a key, with the file that holds that key."""
        if str(error).startswith("`"):
            return UserError(f"{self._origin(str(error).split('`')[1])}: {error}")
        return error

    def _warn_of_unused(self, cameras: Sequence[CameraConfig]) -> None:
        node, inference = self.preprocess.node, self.inference
        if "model" in inference.given and all(
            f"{m}.model" in inference.values for m in self._models
        ):
            log.warning("`model` is not used, since each of `models` has its own.")
        topics = {c.topic or topic_name(c.name, "image") for c in cameras if not c.source}
        if is_remapped(node, "image") and "image" not in topics:
            log.warning("`image` is remapped, but no camera reads it. Set a camera's `topic`.")

    def _names(self, parameters: Parameters, key: str) -> tuple[str, ...]:
        parameters.declare({key: _NAMES}, fixed=[key])
        names: tuple[str, ...] = parameters.values[key]
        check_names(names, f"{self._origin(key)}: `{key}`")
        return names or ("",)

    def _check_camera(self, camera: CameraConfig) -> None:
        name, values = camera.name, self.preprocess.values

        def key(short: str) -> str:
            return f"`{name}.{short}`" if f"{name}.{short}" in values else f"`{short}`"

        if camera.source and camera.topic:
            raise UserError(f"{key('source')} and {key('topic')} are both set. Remove one.")
        try:
            if camera.source:
                check_source(camera.source)
            elif camera.topic:
                validate_topic_name(camera.topic)
                self.preprocess.node.resolve_topic_name(camera.topic)
        except UserError as error:
            raise UserError(f"{key('source')}: {error}") from None
        except (InvalidTopicNameException, RuntimeError) as error:
            raise UserError(f"{key('topic')}: {str(error).splitlines()[0]} Correct it.") from None
        for short in ("frame_id", "width", "height", "fps"):
            if getattr(camera, short) and not camera.source:
                raise UserError(f"{key(short)} applies only to a `source`. Set one, or remove it.")


def _is_code(model: str) -> bool:
    with suppress(UserError, OSError):  # Loading it says what is wrong.
        path = locate(model)
        keys = read_yaml(path) if is_manifest(path) else {"source": path}
        # An address may have a query after the file's name.
        names = re.split("[?#]", str(keys.get("source")))
        is_engine = any(Path(name).suffix.lower() in ENGINE_SUFFIXES for name in names)
        return is_engine or ":" in str(keys.get("family"))
    return False
