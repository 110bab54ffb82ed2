"""What a model's labels mean to a scene, and the settings with which it could not do its job."""

from functools import lru_cache

import numpy as np

from amr_trt.core.errors import FrameError, UserError, suggest
from amr_trt.core.results import Result, Selection
from amr_trt.model.description import Model
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.records import Flags

_USUAL_MOVERS = (
    *("person", "forklift", "bicycle", "motorcycle", "car", "bus", "truck"),
    *("bird", "cat", "dog", "horse", "sheep", "cow"),
)


def among(result: Result, config: SceneConfig, key: str) -> Flags:
    """Which detections have one of the labels of that setting."""
    return _wanted(result.labels, getattr(config, key), key)[result.detections.classes]


def people(result: Result, config: SceneConfig) -> Flags:
    """Only the speed limit needs a model that knows any."""
    return _known(result.labels, config.people_classes)[result.detections.classes]


def movers(result: Result, config: SceneConfig) -> Flags:
    if config.mover_classes:
        return among(result, config, "mover_classes") | people(result, config)
    return _known(result.labels, _USUAL_MOVERS)[result.detections.classes] | people(result, config)


def check_detector(config: SceneConfig, model: Model, selection: Selection) -> None:
    check_boxes(config, model.task.has_boxes, model.labels)
    if selection.classes and config.speed_limit:
        kept = {model.labels[number] for number in selection.classes}
        for label in (label for label in config.people_classes if label not in kept):
            raise UserError(
                f"`classes` leaves out `{label}`, so the speed limit would never fall for one. "
                "Add it, or take it out of `people_classes`."
            )


def check_boxes(config: SceneConfig, has_boxes: bool, labels: tuple[str, ...]) -> None:
    if not has_boxes and (config.detections_3d or config.speed_limit or not config.depth):
        raise FrameError("A segmentation model gives no boxes. Set `object_model` to a detector.")
    keys = ["obstacle_classes", "mover_classes"] * config.obstacles
    for key in keys + ["people_classes"] * config.speed_limit:
        _wanted(labels, getattr(config, key), key)


@lru_cache(maxsize=32)
def _known(labels: tuple[str, ...], names: tuple[str, ...]) -> Flags:
    return np.array([label in names for label in labels], bool)


def _wanted(labels: tuple[str, ...], names: tuple[str, ...], key: str) -> Flags:
    if unknown := [name for name in names if name not in labels]:
        raise FrameError(
            f"`{key}` has `{unknown[0]}`, which the model lacks. {suggest(unknown[0], labels)}"
        )
    return _known(labels, names)
