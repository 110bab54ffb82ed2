"""What a pipeline is made of. The option tables serve ROS parameters and command flags alike."""

from dataclasses import dataclass
from pathlib import Path

from amr_trt.core.geometry import ROTATIONS
from amr_trt.core.options import Option
from amr_trt.core.results import Selection
from amr_trt.core.sensor import CameraConfig
from amr_trt.engines.recipe import BuildSettings
from amr_trt.model.load import DEFAULT_MODEL
from amr_trt.model.trust import Trust


@dataclass(frozen=True)
class ModelConfig(BuildSettings):
    name: str = ""
    model: str = DEFAULT_MODEL
    precision: str = "fp16"
    priority: int = 0
    max_rate_hz: float = 0.0
    deadline_ms: float = 0.0
    score: float = Selection.score
    iou: float = Selection.iou
    classes: tuple[str, ...] = ()
    required: bool = True
    timeout_s: float = CameraConfig.timeout_s
    int8_model: str = ""
    require_cheaper: bool = True


@dataclass(frozen=True)
class PipelineConfig:
    cameras: tuple[CameraConfig, ...] = (CameraConfig(),)
    models: tuple[ModelConfig, ...] = (ModelConfig(),)
    backend: str = "auto"
    memory: str = "auto"
    optimization_level: int = 3
    cpu_affinity: tuple[int, ...] = ()
    realtime_priority: int = 0
    hang_timeout_s: float = 10.0
    watchdog_timeout_s: float = 2.0
    never_build: bool = False
    trusted_keys: tuple[str, ...] = ()
    model_folder: str = ""
    model_state: str = ""

    @property
    def trust(self) -> Trust:
        return Trust(tuple(Path(key).expanduser() for key in self.trusted_keys))


_SHARING = {
    "priority": Option(int, 0, "Higher goes first, and is shed last.", between=(-100, 100)),
    "max_rate_hz": Option(float, 0.0, "Frames a second at most; 0 for all.", between=(0, 1e5)),
    "deadline_ms": Option(float, 0.0, "Drop a frame older than this; 0 never.", between=(0, 1e6)),
}
CAMERA_OPTIONS = {
    "topic": Option(str, "", "Image or CompressedImage topic; empty for [CAMERA/]image."),
    "source": Option(str, "", "A camera to open in this process, instead of a topic."),
    "frame_id": Option(str, "", "The header's frame for a `source`; empty for its name."),
    "width": Option(int, 0, "Asked of a `source`; 0 for its own.", between=(0, 16384)),
    "height": Option(int, 0, "Asked of a `source`; 0 for its own.", between=(0, 16384)),
    "fps": Option(float, 0.0, "Asked of a `source`; 0 for its own.", between=(0, 1000)),
    "rotation": Option(int, 0, "Degrees clockwise that turn the image upright.", ROTATIONS),
    "bit_depth": Option(
        int, 0, "The bits that a 16-bit encoding uses; 0 if unknown.", (0, *range(8, 17))
    ),
    "models": Option(str, (), "The models that see this camera; empty for all.", many=True),
    **_SHARING,
}
BUILDER_OPTIONS = {
    "fp32_layers": Option(str, (), "ONNX nodes to keep in FP32; * is a wildcard.", many=True),
    "strongly_typed": Option(bool, False, "Take types from the graph, as TensorRT 11 always does."),
    "shapes": Option(str, (), "Dynamic axes: the least, usual and largest NxCxHxW.", many=True),
    "workspace_mib": Option(int, 0, "A layer's scratch memory; 0 for any.", between=(0, 2**20)),
    "aux_streams": Option(int, -1, "Extra streams at most; -1 for any.", between=(-1, 32)),
    "sparsity": Option(str, "auto", "Kernels for 2:4 weights.", ("auto", "require", "never")),
    "plugins": Option(str, (), "Plugin libraries to load.", many=True),
    "dla_core": Option(int, -1, "The DLA to run on; -1 for the GPU.", between=(-1, 7)),
    "build_route": Option(str, "", "TensorRT 11.1's compiler knobs, as -knob=value."),
    "timing_cache": Option(bool, True, "Reuse the layer timings of earlier builds."),
    "tuned": Option(bool, True, "Use the winner of `amr-trt tune`, if there is one."),
}
MODEL_OPTIONS = {
    "model": Option(str, DEFAULT_MODEL, "A shipped model's name, a manifest, ONNX or an engine."),
    "precision": Option(str, ModelConfig.precision, "Of the TensorRT engine.", ("fp16", "fp32")),
    **BUILDER_OPTIONS,
    **_SHARING,
}
SELECTION_OPTIONS = {
    "score": Option(float, Selection.score, "Keep scores above this.", between=(0, 1), live=True),
    "iou": Option(float, Selection.iou, "NMS's overlap limit.", between=(0, 1), live=True),
    "classes": Option(str, (), "The labels to keep; empty for all.", many=True, live=True),
}
PROCESS_OPTIONS = {
    "backend": Option(str, "auto", "auto is cpu only with no GPU.", ("auto", "tensorrt", "cpu")),
    "memory": Option(str, "auto", "How pixels reach the GPU.", ("auto", "mapped", "copy")),
    "optimization_level": Option(
        int, PipelineConfig.optimization_level, "Higher builds longer, runs faster.", between=(0, 5)
    ),
    "cpu_affinity": Option(int, (), "Cores for this process.", between=(0, 4095), many=True),
    "realtime_priority": Option(int, 0, "SCHED_FIFO priority; 0 for none.", between=(0, 99)),
}


# The rest mean something only in the nodes, but for the checks that replay's scene makes too.


def _seconds(default: float, text: str, least: float = 0.0) -> Option:
    return Option(float, default, text, between=(least, 3600))


_WATCHED = {
    "required": Option(bool, True, "Whether the robot is blind without it."),
    "timeout_s": _seconds(CameraConfig.timeout_s, "Stale after this long with nothing.", 0.2),
}
CAMERA_HEALTH_OPTIONS = {
    **_WATCHED,
    "frozen_s": _seconds(CameraConfig.frozen_s, "Repeated frames for this long fail; 0 never."),
    "covered_s": _seconds(CameraConfig.covered_s, "No picture for this long fails; 0 never."),
    "max_age_s": _seconds(CameraConfig.max_age_s, "Stamps further off are stale; 0 for any."),
}
MODEL_HEALTH_OPTIONS = {
    **_WATCHED,
    "int8_model": Option(str, "", "The manifest of its quantized variant, for the watchdog."),
    "require_cheaper": Option(bool, True, "Use that variant only if it is measured to be faster."),
}
PROCESS_HEALTH_OPTIONS = {
    "hang_timeout_s": _seconds(PipelineConfig.hang_timeout_s, "A frame this long has hung.", 0.2),
    "watchdog_timeout_s": _seconds(
        PipelineConfig.watchdog_timeout_s, "A watchdog that is silent this long is dead.", 0.2
    ),
}
FLEET_OPTIONS = {
    "never_build": Option(bool, False, "Refuse a model whose engine is not in the cache."),
    "trusted_keys": Option(str, (), "Public keys; with any, only signed models load.", many=True),
    "model_folder": Option(str, "", "Where updates may come from; empty for no updates."),
    "model_state": Option(str, "", "The file that remembers updates; empty for the state folder."),
}
