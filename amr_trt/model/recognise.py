"""Which family a model is. A wrong guess would give plausible boxes, so doubt is an error."""

import logging
from collections.abc import Iterable
from pathlib import Path

from amr_trt.core.errors import UserError
from amr_trt.model.clues import Clues
from amr_trt.model.description import EngineFacts
from amr_trt.model.families import FAMILIES, VARIANTS
from amr_trt.model.family import Family
from amr_trt.model.graph import listed
from amr_trt.model.manifest import Manifest
from amr_trt.tasks.boxes.head import Head, flaw

log = logging.getLogger(__name__)


def recognise(
    facts: EngineFacts, clues: Clues, path: Path, manifest: Manifest | None
) -> tuple[str, Head]:
    labels = manifest.labels if manifest else ()
    if manifest and manifest.own_family:
        classes = len(labels or clues.names)
        return manifest.family, _own_head(manifest.own_family, facts, classes, manifest)
    if (task := clues.metadata.get("task", "detect")) != "detect":
        raise UserError(
            f"{path} is a model for the task `{task}`, whose outputs would be misread as boxes. "
            "Export one trained for `detect`, or read it with a family of your own."
        )
    possible, certain = _candidates(facts, clues, len(clues.names or labels))
    found = listed(facts.outputs) + (f", for {len(clues.names)} named classes" * bool(clues.names))
    if manifest:
        named = [n for n in (manifest.family, VARIANTS.get(manifest.family)) if n in possible]
        if len(named) == 2:
            log.warning(
                "%s could be %s or %s, and is read as the first. The second has %s.",
                *(path, *named, FAMILIES[named[1]].expects),
            )
        if named:
            return named[0], possible[named[0]]
        fix = f"It could be {' or '.join(possible)}." if possible else "Export it again."
        raise UserError(
            f"{path}: `family` does not fit the model, whose outputs are {found}. "
            f"Expected: {_expected([manifest.family])}. {fix}"
        )
    if len(certain) == 1:
        return certain[0], possible[certain[0]]
    if possible:
        raise UserError(
            f"{path} has outputs that other families share: {found}. Say which it is with "
            f"`family` in a manifest: {_expected(possible)}."
        )
    if facts.outputs and all(len(shape) == 4 for shape in facts.outputs.values()):
        raise UserError(
            f"No family fits {path}'s outputs as boxes: {found}. If they are masks, write a "
            "manifest with `family: segmentation`. If not, export it with its decoding, or add a "
            "family of your own."
        )
    raise UserError(
        f"No family fits {path}'s outputs: {found}. Expected: {_expected(FAMILIES)}. "
        "Export it as one of those, or add a family of your own."
    )


def _candidates(
    facts: EngineFacts, clues: Clues, classes: int
) -> tuple[dict[str, Head], list[str]]:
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


def _own_head(family: Family, facts: EngineFacts, classes: int, manifest: Manifest) -> Head:
    where = f"{manifest.path}: `family` {manifest.family}"
    try:
        head = family.head(dict(facts.outputs), facts.input_size, classes)
        problem = head and flaw(head, facts.outputs)
    except Exception as error:  # It is the user's code, and may raise anything.
        head, problem = None, f"{type(error).__name__}: {error}"
    if problem:
        raise UserError(
            f"{where} fails on the outputs {listed(facts.outputs)}: {problem}. Correct its `head`."
        )
    if head is None:
        raise UserError(
            f"{where} does not fit the model, whose outputs are {listed(facts.outputs)}. "
            f"Expected: {family.expects}."
        )
    return head


def _expected(names: Iterable[str]) -> str:
    return "; ".join(f"{name} has {FAMILIES[name].expects}" for name in names)
