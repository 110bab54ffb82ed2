"""What a pipeline is made of. The option tables serve ROS parameters and command flags alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amr_trt.core.checks import Checks
from amr_trt.core.options import AUTO, Auto, Option, options_of, setting
from amr_trt.core.results import Selection
from amr_trt.core.sensor import CameraConfig, RouteSettings
from amr_trt.engines.recipe import BuildSettings, Recipe
from amr_trt.model.load import DEFAULT_MODEL
from amr_trt.model.trust import Trust
from amr_trt.sensors.lidar.config import LidarConfig


@dataclass(frozen=True)
class ModelConfig(BuildSettings, RouteSettings):
    name: str = ""
    model: str = setting(
        DEFAULT_MODEL, "A shipped model's name, or a manifest, ONNX or engine file."
    )
    precision: str = setting(
        Recipe.precision,
        "The precision of the TensorRT engine. A quantized model keeps its INT8 layers.",
        ("fp16", "fp32"),
    )
    score: float | Auto = setting(  # noqa: RUF009
        AUTO,
        "Keep scores above this. `auto` is 0.25, or 0.1 for owlvit, whose scores are lower.",
        between=(0, 1),
        live=True,
    )
    iou: float = setting(
        Selection.iou,
        "NMS drops a box that overlaps a better one of its class by more than this.",
        between=(0, 1),
        live=True,
    )
    classes: tuple[str, ...] = setting((), "The labels to keep. If empty, all are kept.", live=True)
    class_scores: tuple[str, ...] = setting(
        (), "Thresholds that replace `score` for some labels, each as LABEL=SCORE.", live=True
    )
    prompts: tuple[str, ...] = setting(
        (),
        "What a model such as owlvit looks for, in English, each as NAME or LABEL=NAME.",
        live=True,
    )
    int8_model: str = setting(
        "", "The manifest of its INT8 variant, which the watchdog may swap in."
    )
    require_cheaper: bool = setting(True, "Use that variant only if it is measured to be faster.")


@dataclass(frozen=True)
class PipelineConfig:
    cameras: tuple[CameraConfig, ...] = (CameraConfig(),)
    models: tuple[ModelConfig, ...] = (ModelConfig(),)
    lidars: tuple[LidarConfig, ...] = field(default=(), kw_only=True)  # No model reads these.
    backend: str = setting(
        "auto",
        "Where the model runs. `auto` takes the CPU only where there is no NVIDIA GPU.",
        ("auto", "tensorrt", "cpu"),
    )
    memory: str = setting(
        "auto",
        "Whether the GPU reads frames where they lie, or gets a copy.",
        ("auto", "mapped", "copy"),
    )
    optimization_level: int = setting(
        Recipe.optimization_level,
        "At a higher level, TensorRT takes longer to build a faster engine.",
        between=(0, 5),
    )
    jpeg_decoder: str = setting(
        "auto", "`auto` decodes JPEG on the GPU where it can.", ("auto", "cpu")
    )
    cpu_affinity: tuple[int, ...] = setting(
        (), "The cores that this process may use. If empty, it uses all.", between=(0, 4095)
    )
    realtime_priority: int = setting(
        0,
        "The SCHED_FIFO priority of the threads that carry frames, or 0 for none.",
        between=(0, 99),
    )
    hang_timeout_s: float = setting(
        10.0, "A frame that takes this long means that the GPU has hung.", between=(0.2, 3600)
    )
    watchdog_timeout_s: float = setting(
        2.0, "A watchdog that is silent for this long counts as dead.", between=(0.2, 3600)
    )
    never_build: bool = setting(False, "Refuse a model whose engine is not in the cache.")
    trusted_keys: tuple[str, ...] = setting(
        (), "Public keys. If any are given, only the models that they signed load."
    )
    model_folder: str = setting(
        "", "The folder that model updates may come from. If empty, there are no updates."
    )
    model_state: str = setting(
        "", "The file that remembers updates. If empty, it is in the state folder."
    )

    @classmethod
    def stated(cls, given: Mapping[str, Any]) -> "PipelineConfig":
        """One camera and one model, from only those settings that the user gave."""

        def among(table: Mapping[str, Option]) -> dict[str, Any]:
            return {key: value for key, value in given.items() if key in table}

        camera = CameraConfig(**among(CAMERA_OPTIONS | CAMERA_HEALTH_OPTIONS))
        model = ModelConfig(**among(MODEL_OPTIONS | SELECTION_OPTIONS))
        return cls((camera,), (model,), **among(PROCESS_OPTIONS))

    @property
    def trust(self) -> Trust:
        return Trust(tuple(Path(key).expanduser() for key in self.trusted_keys))


_SHARING = ("priority", "max_rate_hz", "deadline_ms")
_READINGS = ("topic", "source", "frame_id", "width", "height", "fps", "rotation", "bit_depth")
CAMERA_OPTIONS = options_of(CameraConfig, *_READINGS, "publish", "models", *_SHARING)
BUILDER_OPTIONS = options_of(BuildSettings)
MODEL_OPTIONS = {
    **options_of(ModelConfig, "model", "precision"),
    **BUILDER_OPTIONS,
    **options_of(ModelConfig, *_SHARING),
}
SELECTION_OPTIONS = options_of(ModelConfig, "score", "iou", "classes", "class_scores", "prompts")
PROCESS_OPTIONS = options_of(
    PipelineConfig,
    *("backend", "memory", "jpeg_decoder", "optimization_level"),
    *("cpu_affinity", "realtime_priority"),
)

# The rest mean something only in the nodes, but for the checks that replay's scene makes too.
_WATCHED = ("required", "timeout_s")
CAMERA_HEALTH_OPTIONS = {
    **options_of(CameraConfig, *_WATCHED),
    **options_of(Checks, "frozen_s", "covered_s", "max_age_s"),
}
MODEL_HEALTH_OPTIONS = options_of(ModelConfig, *_WATCHED, "int8_model", "require_cheaper")
PROCESS_HEALTH_OPTIONS = options_of(PipelineConfig, "hang_timeout_s", "watchdog_timeout_s")
FLEET_OPTIONS = options_of(
    PipelineConfig, "never_build", "trusted_keys", "model_folder", "model_state"
)
