"""Incidents: which faults deserve one, and the folder of MCAP files that they are saved in."""

import json
import math
import os
import re
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from itertools import islice
from pathlib import Path
from typing import Any

from mcap.exceptions import McapError
from mcap.records import Metadata
from mcap.stream_reader import StreamReader

from amr_trt.core.errors import FrameError, UserError, printable
from amr_trt.core.files import remove_abandoned, sync_folder
from amr_trt.core.health import Fault, Health
from amr_trt.core.options import Option, check_section
from amr_trt.core.redaction import redact_text
from amr_trt.sources.bags.damage import DAMAGE
from amr_trt.sources.bags.ring import Entry
from amr_trt.sources.bags.writer import definition, write_bag
from amr_trt.tasks.boxes.messages import DETECTIONS

_FORMAT_VERSION = 1
_NOTE = "amr_trt.incident"
_OURS = re.compile(r"incident_\d{8}T\d{6}\.\d{6}Z\.mcap")
_REPEAT_S = 600.0  # A fault that begins again so soon is not saved again.
_DAY_S = 86400
_CLOCK_SET_S = 1.6e9  # In 2020. A board with no battery starts in 1970, until it learns the date.

_Key = tuple[str, Fault]  # A part's label, and its fault.


@dataclass(frozen=True)
class Setup:
    """How the robot ran one model on one camera."""

    camera: str
    settings: dict[str, Any]  # By the names of `replay`'s flags.
    sha256: dict[str, str]  # Of the weights of `model`, and of any `floor_model`.
    detections: str  # Its topic, which a segmentation model lacks.
    masks: dict[str, str]  # Each head's topic.
    earlier_ns: tuple[int, ...] = ()  # The stamps of frames that came before the last change.
    predicted_ns: tuple[int, ...] = ()  # And of those whose boxes came from tracks alone.
    thinned_s: float = 0.0  # The most that thinning added to the time between two frames.
    model: str = ""  # Its name in `models`.
    # If it fed 3D boxes, obstacles or the speed limit: its camera's scene, with models by name.
    scene: dict[str, Any] = field(default_factory=dict)
    rank: int = 0  # Its place in the robot's own order.


JOINT_SCENE = "joint_scene"  # Among the `settings`, if several detectors or a depth model fed it.
_KEYS = {
    **dict.fromkeys(("camera", "detections"), Option(str, None)),
    **dict.fromkeys(("settings", "sha256", "masks"), Option(dict, None)),
    **dict.fromkeys(("earlier_ns", "predicted_ns"), Option(int, (), many=True)),
    "thinned_s": Option(float, 0.0, between=(0, 1e9)),
    "model": Option(str, ""),
    "scene": Option(dict, {}),
    "rank": Option(int, 0),
}


class NoFrames(UserError):
    """There is nothing to replay."""


class IncidentFolder:
    """The oldest incidents make way for the newest. With `days`, none is kept for longer."""

    def __init__(self, folder: Path, limit_bytes: int, days: float = 0.0) -> None:
        self._folder, self._limit_bytes, self._days = folder.absolute(), limit_bytes, days
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UserError(
                f"`incident_folder`: cannot write to {folder}: {error.strerror}. Choose another."
            ) from None
        self._remove_abandoned()
        definition(DETECTIONS)  # The first takes long, and holds the GIL.

    def save(
        self, entries: deque[Entry], reason: str, setups: Sequence[Setup] = (), masked: bool = False
    ) -> Path:
        """It empties `entries` as it goes, to free their memory.

        `masked` says that they come from `mask_people`, which may have left no frame.
        """
        if not masked:
            check_frames(entries)
        # From the steady clock, so that a jump of the date cannot reorder the messages.
        epoch_ns = time.time_ns() - time.monotonic_ns()
        self._remove_abandoned()
        numbers = {file: _number(file) for file in self._files()}
        path = self._folder / f"incident_{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%f}Z.mcap"
        note = {
            "format_version": str(_FORMAT_VERSION),
            "reason": printable(redact_text(reason)),
            "number": str(max(numbers.values(), default=0) + 1),
            "setups": json.dumps([asdict(setup) for setup in setups]),
            **({"masked": "people"} if masked else {}),
        }
        with write_bag(path) as bag:
            bag.note(_NOTE, note)
            while entries:
                entry = entries.popleft()
                with suppress(FrameError):  # A frame that cannot be masked is left out.
                    bag.add(entry.topic, epoch_ns + entry.arrived_ns, entry.packed(), entry.latched)
        sync_folder(self._folder)  # Before any that it replaces is deleted.
        self._prune(sorted(numbers, key=lambda file: (numbers[file], file.name)), path)
        return path

    def expire(self) -> str:
        """Deletes those that are past their `days`. Says what stands in the way, if anything."""
        trouble, now_s = "", time.time()
        for file in self._files() if self._days and now_s > _CLOCK_SET_S else ():
            try:
                if (saved_s := _saved_s(file)) is None:
                    os.utime(file)  # Its days begin now that the date is known.
                elif now_s - saved_s > self._days * _DAY_S:
                    file.unlink()
            except FileNotFoundError:  # Someone is moving them away.
                continue
            except OSError as error:
                trouble = f"`incident_days`: cannot delete {file}: {error.strerror}. Delete it."
        return trouble

    def _files(self) -> list[Path]:
        return [file for file in self._folder.glob("*.mcap") if _OURS.fullmatch(file.name)]

    def _remove_abandoned(self) -> None:
        """What a power cut or a kill left half written."""
        for partial in self._folder.glob(".incident_*.partial"):
            if ours := _OURS.search(partial.name):
                remove_abandoned(self._folder / ours[0])

    def _prune(self, oldest_first: list[Path], newest: Path) -> None:
        with suppress(OSError):  # Someone is moving them away.
            sizes = {file: file.stat().st_size for file in (*oldest_first, newest)}
            total_bytes = sum(sizes.values())
            for file in oldest_first:
                if total_bytes > self._limit_bytes:
                    total_bytes -= sizes[file]
                    file.unlink()


class Onsets:
    """Which faults deserve an incident. One that flaps must not push all others off the disk."""

    def __init__(self) -> None:
        self._present: set[_Key] = set()
        self._begun_s: dict[_Key, float] = {}
        self._waiting: dict[_Key, str] = {}
        self._taken: dict[_Key, str] = {}

    def observe(self, health: Health, now_s: float) -> None:
        faults = {(p.label, p.fault): p for p in health.parts if p.fault is not Fault.NONE}
        for key, part in faults.items():
            if key not in self._present and now_s - self._begun_s.get(key, -math.inf) >= _REPEAT_S:
                self._begun_s[key] = now_s
                self._waiting[key] = f"{part.label}: {part.fault.value}. {part.reason}"
        self._present = set(faults)

    def take(self) -> str:
        """The faults that have begun since the last call, if any."""
        self._taken, self._waiting = self._waiting, {}
        return " ".join(self._taken.values())

    def forget_taken(self) -> None:
        """They count as new when they next begin."""
        for key in self._taken:
            self._begun_s.pop(key, None)


def check_frames(entries: Sequence[Entry]) -> None:
    if not any(entry.thins for entry in entries):
        raise NoFrames(
            "No frame came in the last `incident_s` and fitted in `incident_mib`, so there is "
            "nothing to replay. Check the camera, or raise them."
        )


def is_masked(path: Path) -> bool:
    return "masked" in _read_note(path)


def read_setups(path: Path) -> list[Setup]:
    """The one to replay comes first. Any other input has none, and nor has an early incident."""
    note = _read_note(path)
    if "setups" not in note:
        return []
    if note.get("format_version") != str(_FORMAT_VERSION):
        raise UserError(f"{path} is an incident from a later release. Upgrade amr_trt.")
    try:
        known = [{k: v for k, v in s.items() if k in _KEYS} for s in json.loads(note["setups"])]
        return [Setup(**check_section(setup, _KEYS, str(path))) for setup in known]
    except (ValueError, TypeError, AttributeError, RecursionError, UserError):
        raise UserError(f"The settings in {path} are damaged. Copy the file again.") from None


def _saved_s(file: Path) -> float | None:
    """By its name or its last change, whichever is earlier: a copy must not make it young."""
    dates_s = [file.stat().st_mtime]
    with suppress(ValueError):
        dates_s.append(datetime.strptime(file.stem, "incident_%Y%m%dT%H%M%S.%f%z").timestamp())
    return min((date_s for date_s in dates_s if date_s > _CLOCK_SET_S), default=None)


def _number(file: Path) -> int:
    """It counts the saves, as a robot's date can go back. Early incidents have none."""
    number = _read_note(file).get("number", "")
    return int(number) if re.fullmatch("[0-9]{1,18}", number) else 0


def _read_note(path: Path) -> dict[str, str]:
    """It follows the header, so a copy that was cut off has it too."""
    with suppress(*DAMAGE, McapError, MemoryError, OSError):
        if path.is_file():
            with path.open("rb") as file:
                records = StreamReader(file, emit_chunks=True, record_size_limit=2**24).records
                for record in islice(records, 2):
                    if isinstance(record, Metadata) and record.name == _NOTE:
                        return dict(record.metadata)
    return {}
