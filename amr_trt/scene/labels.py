"""What a model's labels mean to a scene, and the settings with which it could not do its job."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np

from amr_trt.core.errors import FrameError, UserError, suggest
from amr_trt.core.results import Result
from amr_trt.model.description import Choices
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.records import Flags

_USUAL_MOVERS = (
    *("person", "forklift", "bicycle", "motorcycle", "car", "bus", "truck"),
    *("bird", "cat", "dog", "horse", "sheep", "cow"),
)


def among(result: Result, names: Collection[str]) -> Flags:
    """Which detections have one of those labels."""
    return _known(result.labels, tuple(names))[result.detections.classes]


def movers(result: Result, config: SceneConfig) -> Flags:
    return among(result, (config.mover_classes or _USUAL_MOVERS) + config.people_classes)


def relied_on(config: SceneConfig) -> dict[str, str]:
    """Each label that the scene cannot do without, and the key that names it."""
    named = {"obstacle_classes": config.obstacle_classes, "mover_classes": config.mover_classes}
    named = named if config.obstacles else {}
    if config.speed_limit:
        named |= {"class_ranges_m": (*config.slowing,), "people_classes": config.people_classes}
    return {label: key for key, labels in named.items() for label in labels}


class Vocabulary:
    """What a scene's detectors can find between them. Any thread may check a model.

    `findable` has the labels that they give now.
    """

    def __init__(self, config: SceneConfig, detectors: Sequence[str]) -> None:
        self._config, self._detectors = config, detectors
        self._needed = relied_on(config)
        # By model: all of its labels, and those that `classes` keeps.
        self._offers: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}
        self._lack = ""
        self.findable: frozenset[str] = frozenset()

    def check(self, name: str, choices: Choices) -> None:
        """At start-up, and before a change. A detector that `choices` lacks stays as it is."""
        model, selection = choices[name]
        offers = {
            each: _offer(other.labels, kept.classes)
            for each, (other, kept) in choices.items()
            if each in self._detectors
        }
        if lack := self._boxless(model.task.has_boxes) or self._lacks(self._offers | offers):
            raise UserError(lack)
        if name not in self._offers:
            self.note(name, model.labels, selection.classes)

    def note(self, name: str, labels: tuple[str, ...], classes: frozenset[int] | None) -> None:
        """A result has shown what that detector is now."""
        if self._offers.get(name) != (offer := _offer(labels, classes)):
            self._offers = offers = self._offers | {name: offer}
            self._lack = self._lacks(offers)
            self.findable = frozenset(label for _, kept in offers.values() for label in kept)

    def check_result(self, result: Result) -> None:
        if self._offers.get(result.model, [None])[0] != result.labels:
            self.note(result.model, result.labels, None)
        if lack := self._boxless(result.detections.has_boxes) or self._lack:
            raise FrameError(lack)

    def _boxless(self, has_boxes: bool) -> str:
        config, several = self._config, len(self._detectors) > 1
        if has_boxes or not (
            several or config.detections_3d or config.speed_limit or not config.has_depth
        ):
            return ""
        if several:
            return "`object_models` has a model that gives no boxes. List only detectors there."
        return "A segmentation or depth model gives no boxes. Set `object_model` to a detector."

    def _lacks(self, offers: dict[str, tuple[tuple[str, ...], tuple[str, ...]]]) -> str:
        if len(offers) < len(self._detectors):
            return ""
        labels, kept = (sum(side, ()) for side in zip(*offers.values(), strict=True))
        for label, key in self._needed.items():
            if label not in labels:
                who = "the model lacks" if len(offers) == 1 else "none of `object_models` has"
                return f"`{key}` has `{label}`, which {who}. {suggest(label, labels)}"
            if label not in kept and self._config.speed_limit and label in self._config.slowing:
                return (
                    f"`classes` leaves out `{label}`, so the speed limit would never fall for one. "
                    f"Add it, or take it out of `{key}`."
                )
        return ""


def _offer(
    labels: tuple[str, ...], classes: frozenset[int] | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return labels, tuple(labels[number] for number in sorted(classes)) if classes else labels


@lru_cache(maxsize=128)
def _known(labels: tuple[str, ...], names: tuple[str, ...]) -> Flags:
    return np.array([label in names for label in labels], bool)
