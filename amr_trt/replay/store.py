"""A replay's folder: `run.json`, and a line of `detections.jsonl` for each frame."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from amr_trt import __version__
from amr_trt.core.errors import UserError
from amr_trt.core.results import Result
from amr_trt.core.sensor import CameraConfig
from amr_trt.pipeline.config import BUILDER_OPTIONS
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.scene.details import with_details
from amr_trt.replay.scene.stored import mask_keys
from amr_trt.scene.records import Floats
from amr_trt.sources.files import Unreadable

FORMAT_VERSION = 1
FILES = ("run.json", "detections.jsonl")

Line = dict[str, Any]


class Seen(NamedTuple):
    result: Result
    line: Line
    latency_ms: float
    dots: Floats | None = None  # A lidar's points in the picture, which are drawn but not stored.


@dataclass
class RunSummary:
    frames: int = 0
    detections: int = 0
    truncated: int = 0
    dropped: list[dict[str, str]] = field(default_factory=list)


def describe(pipeline: SerialPipeline) -> dict[str, Any]:
    """All that decides the results, besides the frames."""
    (settings,), (camera,), model = pipeline.config.models, pipeline.config.cameras, pipeline.model
    hardware = pipeline.describe()
    own = pipeline.lanes[settings.name].selection.by_label(model.labels).own
    return {
        "amr_trt": __version__,
        "model": {
            "name": model.name,
            "sha256": model.sha256,
            "family": model.family,
            **model.input.describe(),
        },
        "settings": {
            "precision": pipeline.precision(pipeline.lanes[settings.name]),
            "score": pipeline.lanes[settings.name].selection.score,
            "iou": settings.iou,
            "classes": list(settings.classes),
            **({"prompts": list(model.prompts)} if model.prompts else {}),
            **({"class_scores": dict(own)} if own else {}),
            "rotation": pipeline.sensor.config.turn_deg,
            **{
                key: getattr(camera, key)
                for key in ("bit_depth", "covered_s", "frozen_s")
                if getattr(camera, key) != getattr(CameraConfig, key)
            },
            "builder": {
                key: getattr(settings, key)
                for key, option in BUILDER_OPTIONS.items()
                if getattr(settings, key) != option.default and hardware["backend"] != "cpu"
            },
        },
        "hardware": hardware,
    }


def describe_floor(pipeline: SerialPipeline) -> dict[str, Any]:
    about = describe(pipeline)
    route = about["hardware"].get("tuned", {}).get(pipeline.model.name)
    return {**about["model"], **({"tuned": route} if route else {})}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


class RunWriter:
    """Writes a run's two files into a folder. `files` closes the lines."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._folder, self._summary = folder, RunSummary()
        self._lines = files.enter_context((folder / "detections.jsonl").open("wb"))

    def add(self, outcome: Seen | Unreadable) -> None:
        summary = self._summary
        if isinstance(outcome, Unreadable):
            summary.dropped.append(asdict(outcome))
            return
        self._lines.write(json.dumps(outcome.line).encode() + b"\n")
        summary.frames += 1
        summary.detections += len(outcome.result.detections)
        summary.truncated += outcome.result.detections.truncated

    def finish(self, about: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What `run.json` holds."""
        if not self._summary.frames:
            first = "; ".join("{source}: {reason}".format(**d) for d in self._summary.dropped[:1])
            raise UserError(f"No frame gave a result. {first}")
        content = {**about(), **asdict(self._summary)}
        write_json(self._folder / "run.json", content)
        return content


def line_of(result: Result) -> Line:
    found = result.detections
    detections = [
        {"label": label, "score": round(score, 5), "box": [round(x, 2) for x in box], "id": None}
        for label, score, box in found.named(result.labels)
    ]
    data = {name: values.astype(float).round(5).tolist() for name, values in found.data.items()}
    frame = result.frame
    line = {
        "stamp_ns": frame.stamp_ns,
        "frame_id": frame.frame_id,
        "source": frame.source,
        "detections": detections,
        **mask_keys(found.masks),
        **({"data": data} if data else {}),
    }
    return with_details(line, found)
