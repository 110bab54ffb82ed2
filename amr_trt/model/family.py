"""A family tells a model's task from its outputs. This also imports a user's own."""

import importlib
import runpy
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from amr_trt.core.errors import UserError
from amr_trt.core.sensor import ModelInput, Sensor
from amr_trt.core.task import Shapes, Task
from amr_trt.model.description import EngineFacts
from amr_trt.model.labels import choose_labels
from amr_trt.model.trust import ANYTHING, Trust
from amr_trt.sensors.camera.input import PictureInput, Preprocess
from amr_trt.sensors.camera.sensor import CameraSensor
from amr_trt.tasks.boxes.head import Head
from amr_trt.tasks.boxes.prompted import OUTPUTS, Encode, PromptedBoxes, stored_vectors
from amr_trt.tasks.boxes.task import Boxes
from amr_trt.tasks.segmentation.heads import HeadLabels, mask_heads
from amr_trt.tasks.segmentation.task import Segmentation

SEGMENTATION, OWLVIT, FLOOR_FAMILY = "segmentation", "owlvit", "floor"


class Family(ABC):
    """Detectors whose outputs are read alike. `expects` describes those outputs, for errors."""

    expects: str = "other outputs"
    preprocess: Preprocess

    @abstractmethod
    def head(self, outputs: Shapes, input_size: tuple[int, int], classes: int) -> Head | None:
        """None if the outputs are not this family's. `classes` is how many are named, or 0."""


class TaskFamily(ABC):
    """Gives a model's task and its input. A subclass may read another sensor than a camera."""

    sensor: type[Sensor] = CameraSensor
    preprocess = Preprocess("stretch", "rgb", 1 / 255)

    @abstractmethod
    def task(self, facts: EngineFacts, labels: tuple[str, ...]) -> Task:
        """`labels` are the manifest's. Outputs that do not fit raise `UserError`."""

    def input(self, facts: EngineFacts, preprocess: Preprocess) -> ModelInput:
        return PictureInput(facts.input_name, facts.input_size, preprocess)


class DetectorFamily(TaskFamily):
    """What a `Family` comes to, once it has given its `head`. `names` are the model's own."""

    def __init__(self, head: Head, names: tuple[str, ...], at_fault: Path) -> None:
        self._head, self._names, self._at_fault = head, names, at_fault

    def task(self, facts: EngineFacts, labels: tuple[str, ...]) -> Task:
        chosen = choose_labels(labels, self._names, self._head.classes, self._at_fault)
        return Boxes(replace(self._head, input_size=facts.input_size), facts.outputs, chosen)


class SegmentationFamily(TaskFamily):
    def __init__(self, heads: HeadLabels, manifest: Path) -> None:
        self._heads, self._manifest = heads, manifest

    def task(self, facts: EngineFacts, labels: tuple[str, ...]) -> Task:
        heads = mask_heads(self._heads, facts.outputs, self._manifest)
        return Segmentation(heads, facts.input_size)


class OwlVitFamily(TaskFamily):
    """With no `encode`, it knows only the prompts that `quantize` left in its graph."""

    preprocess = Preprocess(
        "stretch_cubic",  # As its own processor does. Bilinear costs it up to 3 mAP.
        "rgb",
        1 / 255,
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
    )

    def __init__(self, prompts: tuple[str, ...] = (), encode: Encode | None = None) -> None:
        self._prompts, self._encode = prompts, encode

    def task(self, facts: EngineFacts, labels: tuple[str, ...]) -> Task:
        first, *rest = (facts.outputs.get(name, ()) for name in OUTPUTS)
        if len(first) != 3 or rest != [(1, first[1], columns) for columns in (1, 1, 4)]:
            raise UserError(f"Expected: {', '.join(OUTPUTS)}. Give the safetensors as `source`.")
        encode = self._encode or partial(stored_vectors, dict(facts.metadata))
        return PromptedBoxes(facts.outputs, facts.input_size, encode, self._prompts)


def family_file(name: str, manifest: Path) -> Path | None:
    place = name.rpartition(":")[0]
    return manifest.parent / place if place.endswith(".py") else None


def import_family(
    name: str, manifest: Path, trust: Trust = ANYTHING
) -> tuple[str, Family | TaskFamily]:
    """From FILE.py:CLASS or MODULE:CLASS. The name comes back in a form that works anywhere."""
    place, _, class_name = name.rpartition(":")
    file = family_file(name, manifest)
    if trust.folder and not file:
        raise UserError(
            f"{manifest}: `family` {name} is a module, and so outside `model_folder`. "
            "Put its code beside the manifest, and name it as FILE.py:CLASS."
        )
    code = trust.read(manifest, "family", file) if file and trust else None
    trust.allow_code(f"{manifest}: `family` {name}")
    try:
        if file:
            place = str(file.resolve())
            found = (runpy.run_path(place) if code is None else _run(code)).get(class_name)
        else:
            found = getattr(importlib.import_module(place), class_name, None)
        is_family = isinstance(found, type) and issubclass(found, (Family, TaskFamily))
        family = found() if found and is_family else None
    except Exception as error:  # It is the user's code, and may raise anything.
        raise UserError(
            f"{manifest}: cannot load `family` {name} ({type(error).__name__}: {error}). "
            "Correct the name, or that code."
        ) from None
    if family is None or not isinstance(getattr(family, "preprocess", None), Preprocess):
        raise UserError(
            f"{manifest}: `family`: {place} has no `{class_name}` that is a subclass of "
            "amr_trt.Family with a `preprocess`. See docs/api.md."
        )
    sensor = family.sensor if isinstance(family, TaskFamily) else CameraSensor
    if not (isinstance(sensor, type) and issubclass(sensor, Sensor)):
        raise UserError(
            f"{manifest}: `family` {name} has a `sensor` that is no subclass of `Sensor`. "
            "Give the class itself."
        )
    return f"{place}:{class_name}", family


def _run(code: bytes) -> dict[str, Any]:
    """The very bytes that were checked, and away from any files that were not."""
    with TemporaryDirectory() as folder:
        (copy := Path(folder, "family.py")).write_bytes(code)
        return runpy.run_path(str(copy))
