"""Building and measuring routes, through the pipeline that the nodes run. A child does each."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.results import Result
from amr_trt.engines.choice import subject_of
from amr_trt.engines.winners import Subject
from amr_trt.model.description import chosen_score
from amr_trt.model.load import takes_prompts
from amr_trt.optimize.sampling import spread
from amr_trt.optimize.timing import time_in_turns
from amr_trt.optimize.tune.journal import Record
from amr_trt.pipeline.backends import load_for, open_gpu
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.sources.files import CutShort, Unreadable
from amr_trt.sources.recording import open_recording
from amr_trt.tasks.boxes.comparison import SCORE_SLACK

if TYPE_CHECKING:
    from amr_trt.backends.cuda.backend import GpuBackend

Changes = dict[str, Any]


@dataclass(frozen=True)
class Trials:
    config: PipelineConfig
    data: Path
    frames: int
    topic: str = ""

    def describe(self) -> tuple[Subject, Record]:
        """What is being tuned, and all else that a trial's result depends on."""
        pictures = hashlib.sha256()
        for frame in self._frames():
            pictures.update(frame.image.data.data)
        config = self._changed({})
        (settings,) = config.models
        model = load_for(config, settings)
        model.require_boxes()
        preprocess = asdict(model.picture.preprocess)
        if model.engine_path:
            raise UserError(f"{model.engine_path} is built already. Tune the ONNX file instead.")
        with closing(open_gpu(config)) as backend:
            subject = subject_of(model, backend.plan(model, settings.precision))
        facts: Record = {"data": pictures.hexdigest(), "preprocess": preprocess}
        facts["rotation"] = config.cameras[0].turn_deg
        if model.prompts:
            facts["prompts"] = list(model.prompts)
        if bit_depth := config.cameras[0].bit_depth:  # Journals that have none stay valid.
            facts["bit_depth"] = bit_depth
        return subject, {**facts, "score": self._score, "iou": settings.iou}

    def measure(self, changes: Changes) -> Record:
        started = time.time()
        with SerialPipeline(self._changed(changes)) as pipeline:
            found = [
                outcome.detections.rows.astype(float).round(4).tolist()
                if isinstance(outcome, Result)
                else None
                for outcome in pipeline.process(self._frames())
            ]
            (rounds,) = time_in_turns([pipeline.lanes[""].variant.stopwatch.run_engine])
            path, sha256 = self.plan(pipeline)
            labels = list(pipeline.model.labels)
        built = path.stat().st_mtime >= started
        plan = {"plan": str(path), "plan_sha256": sha256, "built": built}
        return {"found": found, "labels": labels, "rounds_ms": rounds, **plan}

    def race(self, routes: Sequence[Changes]) -> list[Record]:
        with ExitStack() as stack:
            pipelines = [stack.enter_context(SerialPipeline(self._changed(c))) for c in routes]
            timings = time_in_turns(
                [each.lanes[""].variant.stopwatch.run_engine for each in pipelines]
            )
            return [
                {"rounds_ms": rounds, "plan_sha256": self.plan(pipeline)[1]}
                for rounds, pipeline in zip(timings, pipelines, strict=True)
            ]

    def plan(self, pipeline: SerialPipeline) -> tuple[Path, str]:
        backend = cast("GpuBackend", pipeline.backend)
        plan = backend.plan(pipeline.model, pipeline.config.models[0].precision)
        if not (sha256 := plan.stored_sha256()):
            raise UserError(f"Cannot save {plan.path}. Free space there, or set AMR_TRT_CACHE.")
        return plan.path, sha256

    @property
    def _score(self) -> float:
        (settings,) = self.config.models
        return chosen_score(settings.score, takes_prompts(settings.model))

    def _changed(self, changes: Changes) -> PipelineConfig:
        (settings,), own = self.config.models, dict(changes)
        level = own.pop("optimization_level", self.config.optimization_level)
        score = max(self._score - SCORE_SLACK, self._score / 2)
        settings = replace(settings, **own, score=score, tuned=False, checked=False)
        return replace(self.config, models=(settings,), optimization_level=level)

    def _frames(self) -> Iterator[Frame]:
        """Spread evenly, since a video's first frames are all of one scene."""
        recording = open_recording(self.data, self.topic, exif=self.config.cameras[0].exif)
        count = max(recording.count or 0, self.frames)
        for _, frame in recording.only(spread(0, count, self.frames)):
            if not isinstance(frame, Unreadable):
                yield frame
            elif not (recording.topic or isinstance(frame, CutShort)):  # These cannot be removed.
                raise UserError(f"{frame.source}: {frame.reason} Remove it from `--data`.")


def ask_knobs() -> list[dict[str, Any]]:
    try:
        from amr_trt.engines.versions import route_knobs
    except ImportError:
        return []
    return route_knobs()
