"""A stored run to compare with, read a frame at a time."""

import json
import math
import os
import re
from array import array
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.core.output import current
from amr_trt.core.results import Named
from amr_trt.core.task import Tensors
from amr_trt.replay.scene.stored import MaskLabels, StoredScene
from amr_trt.replay.store import FILES, FORMAT_VERSION, Line

_TRIES = 5
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
_RESTORE = "Restore it, or delete the golden run and record it again with `--update`."


class StoredFrame(NamedTuple):
    source: str
    stamp_ns: int
    found: list[Named]
    scene: StoredScene
    data: Tensors

    @classmethod
    def of(cls, line: Line, mask_labels: MaskLabels | None = None) -> "StoredFrame":
        found = [
            Named(str(d["label"]), float(d["score"]), [float(side) for side in d["box"]])
            for d in line["detections"]
        ]
        if not all(len(box) == 4 and math.isfinite(score + sum(box)) for _, score, box in found):
            raise ValueError("a detection is not five numbers")
        data = {name: np.array(x, np.float32) for name, x in line.get("data", {}).items()}
        scene = StoredScene.of(line, mask_labels)
        return cls(str(line["source"]), int(line["stamp_ns"]), found, scene, data)

    @property
    def key(self) -> int:
        return hash(f"{self.stamp_ns} {self.source}")


def has_golden(folder: Path) -> bool:
    try:
        return any(current(folder, name).exists() for name in FILES)
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}. Check `--against`.") from None


def parts_in(folder: Path) -> list[str]:
    """The folders of a run of several cameras or models. A run of one has a part with no name."""
    with suppress(OSError, *_DAMAGE):  # `Golden` says what is wrong.
        names = list(json.loads(current(folder, FILES[0]).read_bytes())["parts"])
        if names and all(re.fullmatch(r"[\w-]+", name, re.A) for name in names):
            return names
    return [""]


class Golden(ExitStack):
    """Only an index is in memory, so that a long run costs no more than a short one."""

    def __init__(self, folder: Path, part: str = "") -> None:
        super().__init__()
        if not has_golden(folder):
            raise UserError(
                f"{folder} holds no golden run. Give the `--out` folder of an earlier replay, or "
                "add `--update` to record one."
            )
        try:
            about, self._lines = self._open(folder, [os.path.join(part, name) for name in FILES])
            self.about = _read_about(about)
            keys, offsets = self._index()
        except OSError as error:
            self.close()
            raise UserError(f"Cannot read {error.filename}: {error.strerror}. {_RESTORE}") from None
        except BaseException:
            self.close()
            raise
        order = np.argsort(keys, kind="stable")
        self._keys, self._offsets = np.array(keys)[order], np.array(offsets)[order]
        self._taken = np.zeros(len(keys), np.int64)  # By the first place of each key.
        self._left = np.ones(len(keys), bool)

    def take(self, frame: StoredFrame) -> StoredFrame | None:
        """Its golden frame. Where stamps repeat, the nth frame of a stamp gets the nth."""
        first = int(np.searchsorted(self._keys, frame.key))
        place = first + int(self._taken[first : first + 1].sum())
        if place >= len(self._keys) or self._keys[place] != frame.key:
            return None
        self._taken[first] += 1
        self._left[place] = False
        return self._read(self._offsets[place])

    def untaken(self) -> tuple[int, StoredFrame | None]:
        """How many frames nobody asked for, and the first of them."""
        offsets = self._offsets[self._left]
        return len(offsets), self._read(offsets.min()) if len(offsets) else None

    def _open(self, folder: Path, names: list[str]) -> list[BinaryIO]:
        """Both files of one run, even if an update comes between them. It takes no lock, so that
        a comparison neither waits for an update nor holds one up."""
        for tries_left in reversed(range(_TRIES)):
            try:
                files = [self.enter_context(current(folder, name).open("rb")) for name in names]
                if os.path.samestat(os.fstat(files[0].fileno()), current(folder, names[0]).stat()):
                    return list(files)
            except FileNotFoundError:  # It may have been on its way into place.
                if not tries_left:
                    raise
        raise UserError(f"{folder} keeps changing. Wait for the runs that update it.")

    def _read(self, offset: int) -> StoredFrame:
        self._lines.seek(offset)
        return StoredFrame.of(json.loads(self._lines.readline()), self.about.get("masks"))

    def _index(self) -> tuple["array[int]", "array[int]"]:
        keys, offsets, offset = array("q"), array("q"), 0
        for number, text in enumerate(self._lines, 1):
            try:
                if text.strip():
                    keys.append(StoredFrame.of(json.loads(text)).key)
                    offsets.append(offset)
            except _DAMAGE:
                raise UserError(
                    f"{self._lines.name}, line {number}, is not a frame's detections. {_RESTORE}"
                ) from None
            offset += len(text)
        return keys, offsets


def _read_about(file: BinaryIO) -> dict[str, Any]:
    path = file.name
    with suppress(*_DAMAGE):
        about: dict[str, Any] = json.loads(file.read())
        if about["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has `format_version` {about['format_version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade amr_trt."
            )
        limits: tuple[float, ...] = about["settings"]["score"], about["settings"]["iou"]
        limits += tuple(about["settings"].get("class_scores", {}).values())
        sound = all(0 <= limit <= 1 for limit in limits) and isinstance(about["dropped"], list)
        sound &= all(isinstance(labels, list) for labels in about.get("masks", {}).values())
        if sound and isinstance(about.get("scene", {}), dict):
            return about
    raise UserError(f"{path} is not the record of a replay. {_RESTORE}")
