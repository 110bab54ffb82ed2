"""Stored detections, read for the tracker and written back with all else as it was."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.core.progress import Progress
from amr_trt.core.results import Detections
from amr_trt.scene.tracking.config import TrackConfig
from amr_trt.scene.tracking.tracker import NO_ID, Ids, Tracker

MAX_VALUE = 1e9
MAX_BYTES, MAX_LINES = 2**28, 2_000_000  # The whole file is held in memory.
MAX_BOXES = 2000  # In one frame. Matching takes memory for every pair.
_BOM = "\ufeff"
_MOT_LINE = "frame, id, left, top, width, height, score, with a point for decimals"
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclass
class StoredStep:
    """One frame of one camera. `fill` puts its boxes and IDs into the file's lines."""

    camera: str
    stamp_ns: int
    detections: Detections
    fill: Callable[[Detections, Ids], None]


@dataclass
class TrackFile:
    """`other_lines` are the numbers of those that hold text and no detections."""

    lines: list[str]
    bom: str
    steps: list[StoredStep] = field(default_factory=list)
    other_lines: list[int] = field(default_factory=list)

    def track(self, config: TrackConfig, smooth: bool, progress: Progress) -> dict[str, int]:
        """Fills in the IDs, with a tracker for each camera, and returns the counts."""
        trackers: dict[str, Tracker] = defaultdict(lambda: Tracker(config))
        tracks: set[tuple[str, int]] = set()
        without_id = 0
        for step in progress(self.steps, len(self.steps), ""):
            tracker = trackers[step.camera]
            ids = tracker.update(step.detections, step.stamp_ns)
            step.fill(tracker.steadied() if smooth else step.detections, ids)
            tracks.update((step.camera, identity) for identity in ids[ids != NO_ID].tolist())
            without_id += int((ids == NO_ID).sum())
        return {
            "frames": len(self.steps),
            "detections": sum(len(step.detections) for step in self.steps),
            "tracks": len(tracks),
            "without_id": without_id,
            "restarts": sum(tracker.restarts for tracker in trackers.values()),
            "other_lines": len(self.other_lines),
        }

    def encoded(self) -> bytes:
        return (self.bom + "".join(self.lines)).encode(errors="surrogateescape")


def read_track_file(path: Path, fps: float) -> TrackFile:
    """The content tells the format. `fps` gives the times where the file has none."""
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name a file.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Track it in parts.")
    if b"\0" in data.rstrip(b"\0"):  # A power cut can leave zeros at the end.
        raise UserError(f"{path} is not readable text. Save it as UTF-8.")
    if data.count(b"\n") > MAX_LINES or data.count(b"\r") > MAX_LINES:
        raise UserError(f"{path} is over the limit of {MAX_LINES:,} lines. Track it in parts.")
    text = data.decode(errors="surrogateescape")  # Any other byte is written back as it was.
    lines = re.findall(r"(?!\Z)[^\r\n]*(?:\r\n?|\n|\Z)", text.removeprefix(_BOM))
    file = TrackFile(lines, _BOM * text.startswith(_BOM))
    is_json = any(line.lstrip().startswith("{") and '"detections"' in line for line in lines)
    (_read_json if is_json else _read_mot)(file, path, fps)
    if not file.steps:
        raise UserError(
            f"{path} holds no frames. Expected a JSON object on each line, or MOTChallenge "
            f"lines of {_MOT_LINE}."
        )
    return file


def _check_boxes(count: int, path: Path, index: int) -> None:
    if count > MAX_BOXES:
        raise UserError(
            f"{path}, line {index + 1}: its frame is over the limit of {MAX_BOXES:,} boxes. "
            "Detect with a higher score."
        )


def _read_mot(file: TrackFile, path: Path, fps: float) -> None:
    frames: dict[int, dict[int, list[float]]] = defaultdict(dict)
    for index, line in enumerate(file.lines):
        values = [value.strip().strip('"') for value in _split(line)[1][:7]]
        if line.lstrip().startswith("#") or sum(bool(_NUMBER.fullmatch(v)) for v in values) < 2:
            file.other_lines += [index + 1] * any(values)
            continue
        try:
            frame, row = _mot_row(values)
        except ValueError as error:
            raise UserError(f"{path}, line {index + 1}: {error}. Expected {_MOT_LINE}.") from None
        frames[frame][index] = row
        _check_boxes(len(frames[frame]), path, index)
    if frames and not fps:
        raise UserError(f"{path} is MOTChallenge text, which holds no times. Add `--fps`.")
    for frame, by_line in sorted(frames.items()):
        found = _detections(list(by_line.values()))
        fill = partial(_fill_mot, file.lines, list(by_line), found)
        file.steps.append(StoredStep("", round(frame * 1e9 / fps), found, fill))


def _split(line: str) -> tuple[str, list[str]]:
    """The separator, and the columns with their padding. Only the first separator counts."""
    first = re.match(r'\s*"?[^,;\s]*(?: *([,;\t]))?', line)
    if first and first[1]:
        return first[1], line.split(first[1])
    return "", re.findall(r"\s*\S+\s*", line)


def _mot_row(values: list[str]) -> tuple[int, list[float]]:
    if len(values) < 6:
        raise ValueError(f"there are only {len(values)} columns")
    values = [values[0], *values[2:6], "".join(values[6:]) or "-1"]
    frame, left, top, width, height, score = (
        _number(float(value) if _NUMBER.fullmatch(value) else value) for value in values
    )
    if frame < 0 or not frame.is_integer():
        raise ValueError(f"the frame number is {values[0]}")
    if min(width, height) < 0:
        raise ValueError(f"the box is {width:g} wide and {height:g} high")
    # -1 is the format's "not given". Some detectors' scores are not from 0 to 1.
    score = 1 if score == -1 else min(max(score, 0.1), 1)
    return int(frame), [left, top, left + width, top + height, score, 0]


def _fill_mot(
    lines: list[str], indices: list[int], before: Detections, after: Detections, ids: Ids
) -> None:
    for index, old, new, identity in zip(indices, before.boxes, after.boxes, ids, strict=True):
        separator, columns = _split(lines[index])
        values = [str(identity)]
        if identity != NO_ID and (old != new).any():
            values += [f"{value:.2f}" for value in (*new[:2], *(new[2:] - new[:2]))]
        for place, value in enumerate(values, 1):
            columns[place] = re.sub(r'[^\s"]+|^$', value, columns[place], count=1)
        lines[index] = separator.join(columns)


def _read_json(file: TrackFile, path: Path, fps: float) -> None:
    labels: dict[str, int] = {}
    cameras: dict[str, list[StoredStep]] = defaultdict(list)
    for index, line in enumerate(file.lines):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict) or not isinstance(record.get("detections"), list):
            file.other_lines += [index + 1] * bool(line.strip())
            continue
        boxed = [d for d in record["detections"] if isinstance(d, dict) and "box" in d]
        _check_boxes(len(boxed), path, index)
        try:
            found = _detections([_json_row(detection, labels) for detection in boxed])
            if type(stamp_ns := record.get("stamp_ns", 0)) is not int or abs(stamp_ns) >= 2**63:
                raise ValueError(f"`stamp_ns` is {stamp_ns!r:.40}, not whole nanoseconds")
        except ValueError as error:
            raise UserError(f"{path}, line {index + 1}: {error}. Correct or remove it.") from None
        fill = partial(_fill_json, file.lines, index, record, boxed)
        step = StoredStep(str(record.get("frame_id")), stamp_ns, found, fill)
        file.steps.append(step)
        cameras[step.camera].append(step)
    for steps in cameras.values():
        if len(steps) > 1 and len({step.stamp_ns for step in steps}) == 1:
            if not fps:
                raise UserError(f"The frames of {path} all have one stamp. Add `--fps`.")
            for number, step in enumerate(steps):
                step.stamp_ns = round(number * 1e9 / fps)


def _json_row(detection: dict[str, Any], labels: dict[str, int]) -> list[float]:
    box = detection["box"]
    sides = [_number(side) for side in box] if isinstance(box, list) else []
    if len(sides) != 4 or sides[2] < sides[0] or sides[3] < sides[1]:
        raise ValueError(f"a `box` is {box!r:.60}, not [x1, y1, x2, y2]")
    label = labels.setdefault(str(detection.get("label")), len(labels))
    return [*sides, _number(detection.get("score", 1)), label]


def _fill_json(
    lines: list[str],
    index: int,
    record: object,
    boxed: list[dict[str, Any]],
    _: Detections,
    ids: Ids,
) -> None:
    for detection, identity in zip(boxed, ids.tolist(), strict=True):
        detection["id"] = None if identity == NO_ID else identity
    line = lines[index]
    # Half of a surrogate pair can only be written as an escape.
    escaped = line.isascii() or "\\ud" in line.lower()
    lines[index] = json.dumps(record, ensure_ascii=escaped) + line[len(line.rstrip()) :]


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) <= MAX_VALUE:
        raise ValueError(f"{value!r:.40} is not a number between -1e9 and 1e9")
    return float(value)


def _detections(rows: list[list[float]]) -> Detections:
    return Detections(np.array(rows, np.float32).reshape(-1, 6))
