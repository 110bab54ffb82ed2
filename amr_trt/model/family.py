"""What a family is, and how a user's own is imported and checked."""

import importlib
import runpy
from abc import ABC, abstractmethod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from amr_trt.frames.errors import UserError
from amr_trt.model.description import Head, Preprocess, Shapes
from amr_trt.model.trust import ANYTHING, Trust


class Family(ABC):
    """Detectors whose outputs are read alike. `expects` describes those outputs, for errors."""

    expects: str = "other outputs"
    preprocess: Preprocess

    @abstractmethod
    def head(self, outputs: Shapes, input_size: tuple[int, int], classes: int) -> Head | None:
        """None if the outputs are not this family's. `classes` is how many are named, or 0."""


def family_file(name: str, manifest: Path) -> Path | None:
    place = name.rpartition(":")[0]
    return manifest.parent / place if place.endswith(".py") else None


def import_family(name: str, manifest: Path, trust: Trust = ANYTHING) -> tuple[str, Family]:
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
        family = found() if isinstance(found, type) and issubclass(found, Family) else None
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
    return f"{place}:{class_name}", family


def _run(code: bytes) -> dict[str, Any]:
    """The very bytes that were checked, and away from any files that were not."""
    with TemporaryDirectory() as folder:
        (copy := Path(folder, "family.py")).write_bytes(code)
        return runpy.run_path(str(copy))


def flaw(head: Head, outputs: Shapes) -> str | None:
    """The kernels trust a head, and would read past a tensor's end for a wrong one."""
    if not all(isinstance(n, (int, np.integer)) for n in (head.rows, head.classes)):
        return "`rows` and `classes` must be whole numbers"
    if head.rows < 1 or head.classes < 0:
        return "`rows` and `classes` must be positive"
    parts = {
        "boxes": (head.boxes, 4),
        "scores": (head.scores, head.score_columns),
        "objectness": (head.objectness, 1),
        "class_ids": (head.class_ids, 1),
    }
    for part, (columns, count) in parts.items():
        if columns is None:
            continue
        shape = outputs.get(columns.tensor, ())
        if len(shape) == 2 and not columns.transposed:
            shape = (*shape, 1)
        if len(shape) != 3 or shape[0] != 1:
            return f"`{part}` names `{columns.tensor}`, which is no output with a row per candidate"
        rows, width = shape[:0:-1] if columns.transposed else shape[1:]
        if rows != head.rows or not 0 <= columns.first <= width - count:
            return (
                f"`{part}` needs {head.rows} rows and {count} columns from {columns.first} on, "
                f"but `{columns.tensor}` has {rows} rows of {width}"
            )
    if head.softmax and (head.sigmoid or head.class_ids):
        return "`softmax` goes with neither `sigmoid` nor `class_ids`"
    if len(head.box_scale) != 2 or not all(0 < scale < np.inf for scale in head.box_scale):
        return "`box_scale` must be two positive numbers"
    if head.grid is not None:
        if head.corners:
            return "`grid` does not go with `corners`"
        if head.grid.shape != (head.rows, 3) or head.grid.dtype != np.float32:
            return f"`grid` must be {head.rows} x 3 float32"
    return None
