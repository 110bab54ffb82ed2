"""One recording, from its frames to its verdict and report."""

from array import array
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from amr_trt.frames.errors import UserError
from amr_trt.frames.files import atomic_write, check_unused
from amr_trt.frames.options import Option
from amr_trt.frames.results import Result
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.comparison import Comparison
from amr_trt.replay.golden import Golden, Stored, accept, has_golden
from amr_trt.replay.junit import junit
from amr_trt.replay.progress import Progress, silent
from amr_trt.replay.report import report
from amr_trt.replay.run import FrameRunner, replay
from amr_trt.replay.scene.comparison import SceneComparison
from amr_trt.replay.scene.settings import SceneSettings
from amr_trt.replay.store import FILES, Line, store, write_json, writing_to
from amr_trt.replay.tolerances import Tolerances
from amr_trt.replay.verdict import Verdict, judge, latency_figures
from amr_trt.replay.video import annotated_video
from amr_trt.sources.detections_mcap import detections_mcap
from amr_trt.sources.recording import Recording, open_recording

VERDICT, REPORT, JUNIT = REPORTS = ("verdict.json", "report.html", "junit.xml")
VIDEO, MCAP = "annotated.mp4", "detections.mcap"

SELECTION_OPTIONS = {
    "topic": Option(str, "", "The bag's image topic, if it has several."),
    "start": Option(float, 0.0, "Seconds from the recording's start.", between=(0, 1e9)),
    "end": Option(float, 0.0, "Seconds from its start; 0 for all of it.", between=(0, 1e9)),
    "stride": Option(int, 1, "Take every Nth frame.", between=(1, 10**9)),
}
OUTPUT_OPTIONS = {
    "video": Option(bool, False, f"Also write {VIDEO}."),
    "mcap": Option(bool, False, f"Also write {MCAP}, for Foxglove or RViz."),
}


@dataclass(frozen=True)
class Job:
    name: str
    input: Path
    config: PipelineConfig
    golden: Path | None = None
    tolerances: Tolerances = field(default_factory=Tolerances)
    topic: str = ""
    start: float = 0.0
    end: float = 0.0
    stride: int = 1
    video: bool = False
    mcap: bool = False
    update: bool = False
    scene: SceneSettings = field(default_factory=SceneSettings)

    def open(self) -> Recording:
        return open_recording(self.input, self.topic, self.start, self.end or None, self.stride)

    def extras(self) -> list[str]:
        return [VIDEO] * self.video + [MCAP] * self.mcap


def run_job(
    job: Job, out: Path, overwrite: bool, progress: Progress = silent
) -> tuple[dict[str, Any], Verdict]:
    """What `run.json` holds, and the verdict. Every cheap check comes before the engine's build."""
    _check_places(job, out)
    check_unused(out, (*FILES, *REPORTS, *job.extras()), overwrite)
    recording = job.open()
    with ExitStack() as stack:
        golden = None
        if job.golden and (not job.update or has_golden(job.golden)):
            golden = stack.enter_context(Golden(job.golden))
        runner = stack.enter_context(_runner(job, recording))
        scene = SceneComparison(golden, job.scene, runner.mask_labels, job.tolerances, runner.feet)
        comparison = Comparison(golden, job.config.models[0].score, job.tolerances, scene)
        latencies_ms = array("d")

        def about() -> dict[str, Any]:
            remove_old_reports(job, out)
            chosen = {key: getattr(job, key) for key in SELECTION_OPTIONS}
            return {
                "input": str(job.input),
                "selection": {**chosen, "topic": recording.topic},
                **runner.describe(),
                "complete": not recording.cut_off,
                "cut_off": recording.cut_off or None,
                "latency_ms": latency_figures(latencies_ms),
            }

        stack.enter_context(writing_to(out))
        with ExitStack() as files:
            watch = _watcher(job, out, comparison, files)
            outcomes = progress(replay(runner, latencies_ms), recording.count, "")
            run = store(out, outcomes, watch, about)
        verdict = judge(run, comparison, runner.pipeline, job.update)
        pages = {
            REPORT: report(run, verdict, comparison, latencies_ms),
            JUNIT: junit({job.name: verdict}),
        }
        if job.golden and verdict.status == "updated":
            accept(out, job.golden)
            remove_old_reports(job, job.golden)
        for name, content in pages.items():
            with atomic_write(out / name) as file:
                file.write(content)
        write_json(out / VERDICT, asdict(verdict))
    return run, verdict


def _runner(job: Job, recording: Recording) -> FrameRunner:
    if not job.scene.enabled:
        return FrameRunner(recording, SerialPipeline(job.config))
    from amr_trt.replay.scene.runner import SceneRunner  # It loads SciPy.

    return SceneRunner(recording, job.config, job.scene)


def _watcher(
    job: Job, out: Path, comparison: Comparison, files: ExitStack
) -> Callable[[Result, Line], None]:
    video = files.enter_context(annotated_video(out / VIDEO)) if job.video else None
    mcap = files.enter_context(detections_mcap(out / MCAP)) if job.mcap else None

    def watch(result: Result, line: Line) -> None:
        changes = comparison.add(now := Stored.of(line), result.frame)
        if video:
            video.add(result, changes, now, comparison.scene.labels[1])
        if mcap:
            mcap.add(result, [-1 if place.id is None else place.id for place in now.scene.places])

    return watch


def _check_places(job: Job, out: Path) -> None:
    if job.update and not job.golden:
        raise UserError("`--update` needs the golden run's folder. Give it with `--against`.")
    if job.golden and job.golden.resolve() == out.resolve():
        raise UserError(f"{out} is the golden run. Give `--out` another folder.")
    if job.input.resolve() in [(out / name).resolve() for name in job.extras()]:
        raise UserError(f"This would overwrite its input, {job.input}. Choose another `--out`.")


def remove_old_reports(job: Job, out: Path) -> None:
    """They would pass for this run's."""
    if (out / VERDICT).exists():
        for path in (out / name for name in (*REPORTS, VIDEO, MCAP)):
            if path.resolve() != job.input.resolve():
                path.unlink(missing_ok=True)
