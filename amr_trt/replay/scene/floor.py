"""The floor model, where it is not `model` itself and so has a pipeline of its own."""

from dataclasses import replace
from typing import Any

from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.store import describe


def floor_config(config: PipelineConfig, model: str) -> PipelineConfig | None:
    """The other builder settings name the detector's layers and shapes."""
    (detector,) = config.models
    if model in ("", detector.model):
        return None
    floor = ModelConfig(model=model, precision=detector.precision, plugins=detector.plugins)
    return replace(config, models=(floor,))


def describe_floor(pipeline: SerialPipeline) -> dict[str, Any]:
    about = describe(pipeline)
    route = about["hardware"].get("tuned", {}).get(pipeline.model.name)
    return {**about["model"], **({"tuned": route} if route else {})}
