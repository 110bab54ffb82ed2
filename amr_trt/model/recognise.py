"""Which family a model is. A wrong guess would give plausible boxes, so doubt is an error."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from amr_trt.core.errors import UserError
from amr_trt.core.sensor import ModelInput
from amr_trt.core.task import Task
from amr_trt.model.clues import Clues
from amr_trt.model.description import EngineFacts
from amr_trt.model.families import FAMILIES, VARIANTS, is_map, is_unlikely
from amr_trt.model.family import DetectorFamily, Family, SegmentationFamily, TaskFamily
from amr_trt.model.graph import listed
from amr_trt.model.manifest import Manifest
from amr_trt.model.task_families import TASK_FAMILIES, ShippedTask, sure_family
from amr_trt.sensors.camera.input import Preprocess
from amr_trt.tasks.boxes.head import Head, flaw

log = logging.getLogger(__name__)


def recognise(
    facts: EngineFacts, clues: Clues, path: Path, manifest: Manifest | None
) -> tuple[str, TaskFamily]:
    """The family's name, and what gives the model's task and input. Errors name `path`."""
    if manifest is None and (name := sure_family(facts)):
        return name, TASK_FAMILIES[name](path)
    if manifest is None or manifest.reader is None:
        name, head = _shipped_head(facts, clues, path, manifest)
        return name, DetectorFamily(head, clues.names, path)
    reader = manifest.reader
    if isinstance(reader, (SegmentationFamily, ShippedTask)):
        return manifest.family, reader
    if isinstance(reader, TaskFamily):
        return manifest.family, _OwnTaskFamily(reader, manifest)
    head = _own_head(reader, facts, len(manifest.labels or clues.names), manifest)
    return manifest.family, DetectorFamily(head, clues.names, path)


def _shipped_head(
    facts: EngineFacts, clues: Clues, path: Path, manifest: Manifest | None
) -> tuple[str, Head]:
    labels = manifest.labels if manifest else ()
    if name := sure_family(facts):
        raise UserError(
            f"{path} is a model for the task `{TASK_FAMILIES[name].exported_as}`, and its `family` "
            f"reads only boxes. Write `family: {name}`."
        )
    if (task := clues.metadata.get("task", "detect")) != "detect":
        raise UserError(
            f"{path} is a model for the task `{task}`, whose outputs would be misread as boxes. "
            "Export one for `detect`, `segment`, `pose` or `depth`, or add a family of your own."
        )
    possible, certain = candidates(facts, clues, len(clues.names or labels) or clues.ranked_classes)
    likely = [name for name, head in possible.items() if not is_unlikely(head, clues)]
    found = listed(facts.outputs) + (f", for {len(clues.names)} named classes" * bool(clues.names))
    if manifest:
        named = [n for n in (manifest.family, VARIANTS.get(manifest.family)) if n in possible]
        if len(named) == 2:
            log.warning(
                "%s could be %s or %s, and is read as the first. The second has %s.",
                *(path, *named, FAMILIES[named[1]].expects),
            )
        usual = manifest.preprocess == FAMILIES[manifest.family].preprocess
        if named and usual and len(certain) == 1 and certain[0] not in named:
            log.warning(
                "%s: `family` is %s, but the graph looks like one of %s, which is fed or read "
                "differently. Unless you trained it so, write that family.",
                *(path, manifest.family, certain[0]),
            )
        if named:
            return named[0], possible[named[0]]
        fix = (
            f"It could be {' or '.join(likely)}."
            if likely
            else _other_task(facts) or "Export it again."
        )
        raise UserError(
            f"{path}: `family` does not fit the model, whose outputs are {found}. "
            f"Expected: {_expected([manifest.family])}. {fix}"
        )
    if len(certain) == 1:
        return certain[0], possible[certain[0]]
    if likely:
        raise UserError(
            f"{path} has outputs that other families share: {found}. Say which it is with "
            f"`family` in a manifest: {_expected(likely)}."
        )
    if hint := _other_task(facts):
        raise UserError(f"No family fits {path}'s outputs as boxes: {found}. {hint}")
    raise UserError(
        f"No family fits {path}'s outputs: {found}. Expected: {_expected(FAMILIES)}. "
        "Export it as one of those, or add a family of your own."
    )


def _other_task(facts: EngineFacts) -> str:
    """What outputs that are no detector's look like, if anything."""
    shapes, own = facts.outputs.values(), "add a family of your own."
    if shapes and all(len(shape) == 2 or shape[2:] == (1, 1) for shape in shapes):
        return f"They look like a classifier's or an embedding, for which we have no task: {own}"
    if not shapes or not all(is_map(shape, facts.input_size) for shape in shapes):
        return ""
    depth = "`family: depth` if they are depth, or " * any(math.prod(s[:-2]) == 1 for s in shapes)
    return (
        f"They are maps of the picture. Write a manifest with {depth}`family: segmentation` if "
        f"they are masks. Otherwise, export the model with its decoding, or {own}"
    )


def candidates(facts: EngineFacts, clues: Clues, classes: int) -> tuple[dict[str, Head], list[str]]:
    """The families that nothing rules out, and those of them that the clues confirm."""
    possible, certain = {}, []
    for name, family in FAMILIES.items():
        head = family.head(facts.outputs, facts.input_size, classes)
        if head is None or len(clues.names) not in (0, head.classes):
            continue
        verdict = family.verdict(head, facts.input_size, clues)
        if verdict is not False:
            possible[name] = head
        if verdict:
            certain.append(name)
    return possible, certain


def _expected(names: Iterable[str]) -> str:
    return "; ".join(f"{name} has {FAMILIES[name].expects}" for name in names)


def _own_head(family: Family, facts: EngineFacts, classes: int, manifest: Manifest) -> Head:
    with _own_code("head", facts, manifest):
        head = family.head(dict(facts.outputs), facts.input_size, classes)
        problem = head and flaw(head, facts.outputs)
    if problem:
        raise _failure("head", problem, facts, manifest)
    if head is None:
        raise _misfit(f"Expected: {family.expects}.", facts, manifest)
    return head


class _OwnTaskFamily(TaskFamily):
    """A user's, whose every mistake becomes an error that names the manifest."""

    def __init__(self, family: TaskFamily, manifest: Manifest) -> None:
        self._family, self._manifest = family, manifest

    def task(self, facts: EngineFacts, labels: tuple[str, ...]) -> Task:
        with _own_code("task", facts, self._manifest):
            task: object = self._family.task(facts, labels)
        if not isinstance(task, Task):
            problem = f"it gave {type(task).__name__}, which is no `Task`"
            raise _failure("task", problem, facts, self._manifest)
        return task

    def input(self, facts: EngineFacts, preprocess: Preprocess) -> ModelInput:
        sensor = self._family.sensor
        with _own_code("input", facts, self._manifest):
            given: object = self._family.input(facts, preprocess)
            if isinstance(given, ModelInput) and issubclass(sensor, given.sensor):
                return given
        problem = f"it gave {type(given).__name__}, which is no `ModelInput` for {sensor.__name__}"
        raise _failure("input", problem, facts, self._manifest)


@contextmanager
def _own_code(method: str, facts: EngineFacts, manifest: Manifest) -> Iterator[None]:
    """It is the user's, and may raise anything. A `UserError` is its refusal of the model."""
    try:
        yield
    except UserError as error:
        raise _misfit(str(error), facts, manifest) from None
    except Exception as error:
        raise _failure(method, f"{type(error).__name__}: {error}", facts, manifest) from None


def _failure(method: str, problem: str, facts: EngineFacts, manifest: Manifest) -> UserError:
    return UserError(
        f"{manifest.path}: `family` {manifest.family} fails on the outputs "
        f"{listed(facts.outputs)}: {problem}. Correct its `{method}`."
    )


def _misfit(reason: str, facts: EngineFacts, manifest: Manifest) -> UserError:
    return UserError(
        f"{manifest.path}: `family` {manifest.family} does not fit the model, whose outputs are "
        f"{listed(facts.outputs)}. {reason}"
    )
