"""One recording, from its frames to its verdict and report."""

import os
import signal
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amr_trt import __version__
from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.options import options_of, setting
from amr_trt.core.output import OutFolder, writing_to
from amr_trt.core.progress import Progress, silent
from amr_trt.core.results import Named, Result
from amr_trt.model.load import sensor_of
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.comparison import Comparison
from amr_trt.replay.dataset import DatasetWriter
from amr_trt.replay.exports import annotated_video, results_mcap
from amr_trt.replay.golden import Golden, StoredFrame, has_golden, parts_in
from amr_trt.replay.labelled import FrameLabels, Labelled
from amr_trt.replay.report import Samples, index, report
from amr_trt.replay.run import CameraRunner, FrameRunner
from amr_trt.replay.scene.comparison import SceneComparison
from amr_trt.replay.scene.settings import ReplayedScene, floor_config
from amr_trt.replay.store import FILES, RunWriter, Seen, write_json
from amr_trt.replay.tolerances import Tolerances
from amr_trt.replay.verdict import Verdict, combined, judge, junit, latency_figures
from amr_trt.scene.tags.config import TagConfig
from amr_trt.sources.bags.incidents import is_masked
from amr_trt.sources.files import Unreadable
from amr_trt.sources.recording import BagRecording, Recording, open_recording
from amr_trt.sources.video import is_video
from amr_trt.tasks.boxes.changes import Change

if TYPE_CHECKING:
    from amr_trt.replay.tags import ReplayedTags

VERDICT, REPORT, JUNIT = REPORTS = ("verdict.json", "report.html", "junit.xml")
VIDEO, MCAP = "annotated.mp4", "detections.mcap"
FINISHED = "finished.json"  # A suite's note for `--resume`.


@dataclass(frozen=True)
class Job:
    """With several cameras or models, `parts` has a job for each, whose `name` is its folder."""

    name: str
    input: Path
    config: PipelineConfig
    golden: Path | None = None
    tolerances: Tolerances = field(default_factory=Tolerances)
    topic: str = setting("", "The bag's image topic, if it has several.")
    start: float = setting(0.0, "Seconds from the recording's start.", between=(0, 1e9))
    end: float = setting(0.0, "Seconds from its start; 0 for all of it.", between=(0, 1e9))
    stride: int = setting(1, "Take every Nth frame.", between=(1, 10**9))
    video: bool = setting(False, f"Also write {VIDEO}.")
    mcap: bool = setting(False, f"Also write {MCAP}, for Foxglove or RViz.")
    mask_people: bool = False
    update: bool = False
    scene: ReplayedScene = field(default_factory=ReplayedScene)
    tags: TagConfig = field(default_factory=TagConfig)
    labels: str = setting(
        "", "Labels for the input, as for `eval`. They decide whether a change is for the worse."
    )
    parts: tuple["Job", ...] = ()

    @property
    def each(self) -> dict[str, "Job"]:
        """By its folder in the results."""
        return {part.name: part for part in self.parts} or {"": self}

    def open(self) -> Recording:
        selection = self.topic, self.start, self.end or None, self.stride
        sensor = sensor_of(self.config.models[0].model, self.config.trust)
        exif = self.config.cameras[0].exif
        try:
            return open_recording(self.input, *selection, exif, sensor, decoded=False)
        except UserError as error:
            if not (self.scene.models and self.topic):
                raise
            fix = f"Give `--remap {self.topic}:=TOPIC`, with"
            raise UserError(str(error).replace("Give `--topic`", fix)) from None

    def extras(self) -> list[str]:
        return [VIDEO] * self.video + [MCAP] * self.mcap

    def files(self, *names: str) -> list[str]:
        """Those names in the folder of each part, after the ones that speak for all parts."""
        shared = [name for name in names if self.parts and name in (FILES[0], *REPORTS)]
        return shared + [os.path.join(folder, name) for folder in self.each for name in names]

    def results(self) -> list[str]:
        return self.files(*FILES, *REPORTS, *self.extras())


SELECTION_OPTIONS = options_of(Job, "topic", "start", "end", "stride")
OUTPUT_OPTIONS = options_of(Job, "video", "mcap", "labels")


class Folders(ExitStack):
    """Those that a job writes to. They are its alone from before it starts until it is stored."""

    def __init__(self, job: Job, out: Path, overwrite: bool) -> None:
        super().__init__()
        _check_places(job, out)
        self._job, self._golden = job, None
        with ExitStack() as held:
            self.out = held.enter_context(OutFolder(out, job.results(), overwrite))
            if job.golden and job.update:
                self._golden = held.enter_context(OutFolder(job.golden, FILES, True, "--against"))
            self.push(held.pop_all())

    def commit(self, verdict: Verdict, last: Callable[[], None] = lambda: None) -> None:
        """Stores what `replay_into` staged, and what `last` adds once the golden run is final.

        Once that has been replaced, nothing fails any more: trouble becomes a note of the verdict.
        """
        if not (self._golden and verdict.status == "updated"):
            self._commit_out(last)
            return
        for name in self._job.files(*FILES):
            self._golden.copy(self.out.staging() / name, name)
        with _uninterrupted():
            self._golden.commit(self._outdated(self._golden.path))
            try:
                self._commit_out(last)
            except UserError as error:
                verdict.notes.append(f"Only the golden run was stored, and no report. {error}")

    def _commit_out(self, last: Callable[[], None]) -> None:
        with writing_to(self.out.path):
            last()
        self.out.commit(self._outdated(self.out.path))

    def _outdated(self, folder: Path) -> list[str]:
        """An earlier run's files would pass for this one's. With no verdict, they are not ours."""
        ours = [*REPORTS, VIDEO, MCAP, FINISHED] * os.path.exists(folder / VERDICT)
        ours += FILES * os.path.exists(folder / FILES[0])
        names = [os.path.join(part, name) for part in {"", *parts_in(folder)} for name in ours]
        return [name for name in names if (folder / name).resolve() != self._job.input.resolve()]


class _PartRun:
    """What becomes of one model's results on one camera. `files` closes what it writes."""

    def __init__(
        self,
        job: Job,
        recording: Recording,
        runner: FrameRunner,
        golden: Golden | None,
        labels: FrameLabels | None,
        folder: Path,
        files: ExitStack,
    ) -> None:
        self.job, self._recording, self._runner, self._folder = job, recording, runner, folder
        task, people = runner.pipeline.model.task, runner.people
        scene = SceneComparison(golden, job.scene, job.tolerances, runner.feet)
        least = runner.lane.selection.by_label(runner.pipeline.model.labels)
        labelled = Labelled(labels, runner, job.tolerances, scene.people) if labels else None
        self._comparison = Comparison(golden, task, least, job.tolerances, scene, labelled)
        self._latencies_ms, self._samples = array("d"), Samples()
        folder.mkdir(exist_ok=True)
        self._writer, enter = RunWriter(folder, files), files.enter_context
        self._video = enter(annotated_video(folder / VIDEO, task, people)) if job.video else None
        self._mcap = enter(results_mcap(folder / MCAP, task)) if job.mcap else None
        self._latest: tuple[list[Change], StoredFrame]
        self.run: dict[str, Any] = {}

    def compare(self, outcome: Seen | Unreadable) -> list[Named]:
        """Gives what the golden run found in this frame."""
        self._writer.add(outcome)
        if isinstance(outcome, Unreadable):
            return []
        self._latencies_ms.append(outcome.latency_ms)
        now = StoredFrame.of(outcome.line, self._runner.mask_labels)
        now.scene.dots = outcome.dots
        self._latest = self._comparison.add(now, outcome.result.frame), now
        return [change.old for change in self._latest[0] if change.old]

    def show(self, result: Result) -> None:
        """After `compare`, once the frame's people are known."""
        changes, now = self._latest
        if not self._comparison.golden:
            self._samples.add(result, now)
        if self._video:
            self._video.add(result, changes, now)
        if self._mcap:
            self._mcap.add(result, [-1 if p.id is None else p.id for p in now.scene.places])

    def finish(self, tags: "ReplayedTags | None") -> None:
        job, recording = self.job, self._recording
        chosen = {key: getattr(job, key) for key in SELECTION_OPTIONS}
        self.run = self._writer.finish(
            lambda: {
                "input": str(job.input),
                **({"input_masked": True} if is_masked(job.input) else {}),
                "selection": {**chosen, "topic": recording.topic},
                **({"exif_turned": True} if recording.turned else {}),
                **self._runner.describe(),
                **(tags.describe() if tags else {}),
                "complete": not recording.cut_off,
                "cut_off": recording.cut_off or None,
                "latency_ms": latency_figures(self._latencies_ms),
            }
        )

    def judge(self, update: bool) -> Verdict:
        return judge(self.run, self._comparison, self._runner.pipeline, update)

    def report(self, name: str, verdict: Verdict) -> None:
        shown = self._comparison, self._samples, self._latencies_ms, self._runner.people
        _write_reports(self._folder, verdict, report(self.run, verdict, *shown), {name: verdict})


def replay_into(
    staging: Path,
    job: Job,
    out: Path,
    progress: Progress = silent,
    dataset: DatasetWriter | None = None,
) -> tuple[dict[str, Any], Verdict]:
    """Writes all that is meant for `out`. Every cheap check comes before an engine's build.

    With several parts, the run that it gives has each one's own under `parts`.
    """
    cameras: dict[str, dict[str, Job]] = {}
    for folder, part in job.each.items():
        cameras.setdefault(part.config.cameras[0].name, {})[folder] = part
    firsts = {camera: next(iter(own.values())) for camera, own in cameras.items()}
    recordings = _open_recordings(firsts)
    stills = not (next(iter(recordings.values())).topic or is_video(job.input))
    with ExitStack() as stack:
        goldens, unmatched = _open_goldens(job, stack)
        exif = job.config.cameras[0].exif
        labels = FrameLabels(Path(job.labels), job.input, stills, exif) if job.labels else None
        runners, frames = _open_runners(cameras, recordings, stack)
        if dataset:
            people = tuple(n for part in firsts.values() for n in part.scene.config.people_classes)
            everyone = (runner for camera in runners.values() for runner in camera.runners)
            dataset.start(everyone, people if job.mask_people else None)
        stack.enter_context(writing_to(out))
        with ExitStack() as files:
            parts = {
                folder: _PartRun(
                    part,
                    recordings[camera],
                    runner,
                    goldens.get(folder),
                    labels,
                    staging / folder,
                    files,
                )
                for camera, own in cameras.items()
                for (folder, part), runner in zip(own.items(), runners[camera].runners, strict=True)
            }
            counts = [recording.count for recording in recordings.values()]
            total = None if None in counts else sum(filter(None, counts))
            for camera, read in progress(frames, total, ""):
                own = [parts[folder] for folder in cameras[camera]]
                seen = _take(read, runners[camera], own)
                if dataset and len(seen) == len(own):
                    dataset.add(runners[camera].runners[0], seen, stills)
            for camera, folders in cameras.items():
                for number, folder in enumerate(folders):
                    parts[folder].finish(None if number else runners[camera].tags)
        if labels:
            labels.check_used()
        if dataset:
            dataset.finish()
        return _conclude(job, parts, unmatched, bool(goldens), staging)


def _take(read: Frame | Unreadable, camera: CameraRunner, parts: list[_PartRun]) -> list[Seen]:
    outcomes = camera.perceive(read)
    pairs = list(zip(parts, outcomes, strict=True))
    camera.note_people(outcomes, [old for part, outcome in pairs for old in part.compare(outcome)])
    for part, outcome in pairs:
        if isinstance(outcome, Seen):
            part.show(outcome.result)
    return [outcome for outcome in outcomes if isinstance(outcome, Seen)]


def _conclude(
    job: Job,
    parts: Mapping[str, _PartRun],
    unmatched: Mapping[str, str],
    has_golden: bool,
    staging: Path,
) -> tuple[dict[str, Any], Verdict]:
    verdicts = {folder: part.judge(job.update) for folder, part in parts.items()}
    for folder, reason in unmatched.items():
        own = verdicts.setdefault(folder, Verdict("updated"))
        own.reasons.append(reason)
        own.status = own.status if job.update else "failed"
    verdict = combined(verdicts, job.update) if job.parts else verdicts[""]
    if has_golden and verdict.status == "updated" and not verdict.frames_compared:
        raise _nothing_shared(job, "frame")
    for folder, part in parts.items():
        part.report(folder or job.name, verdicts[folder])
    if not job.parts:
        return parts[""].run, verdict
    links = {folder: f"{folder}/{REPORT}" for folder in parts}
    _write_reports(staging, verdict, index(str(job.input), verdicts, links), verdicts)
    about = {"amr_trt": __version__, "input": str(job.input)}
    write_json(staging / FILES[0], {**about, "parts": [*parts]})
    return {**about, "parts": {folder: part.run for folder, part in parts.items()}}, verdict


def _write_reports(
    folder: Path, verdict: Verdict, page: bytes, tests: Mapping[str, Verdict]
) -> None:
    (folder / REPORT).write_bytes(page)
    (folder / JUNIT).write_bytes(junit(tests))
    write_json(folder / VERDICT, asdict(verdict))


def _open_recordings(cameras: Mapping[str, Job]) -> dict[str, Recording]:
    first, *others = recordings = [job.open() for job in cameras.values()]
    for other in others:  # Damage shows only to the reader that meets it.
        if isinstance(first, BagRecording) and isinstance(other, BagRecording):
            other.bag = first.bag
    return dict(zip(cameras, recordings, strict=True))


def _open_goldens(job: Job, stack: ExitStack) -> tuple[dict[str, Golden], dict[str, str]]:
    """By folder; and for each part that only one of the runs has, a sentence that says so."""
    if not job.golden or (job.update and not has_golden(job.golden)):
        return {}, {}
    stored = parts_in(job.golden) if has_golden(job.golden) else [*job.each]
    shared = [folder for folder in job.each if folder in stored]
    if not shared:
        raise _nothing_shared(job, "camera and model")
    lacking = "The golden run lacks this camera and model, so nothing checks them."
    unmatched = dict.fromkeys(job.each, lacking)
    unmatched |= dict.fromkeys(stored, "This run lacks this camera and model.")
    return (
        {folder: stack.enter_context(Golden(job.golden, folder)) for folder in shared},
        {folder: reason for folder, reason in unmatched.items() if folder not in shared},
    )


def _nothing_shared(job: Job, what: str) -> UserError:
    kept = ", so that was not updated" * job.update
    return UserError(
        f"{job.input} shares no {what} with the golden run in {job.golden}{kept}. Check the input "
        f"and `config`. To start afresh, delete its {' and '.join(FILES)}."
    )


def _open_runners(
    cameras: Mapping[str, Mapping[str, Job]], recordings: Mapping[str, Recording], stack: ExitStack
) -> tuple[dict[str, CameraRunner], Iterator[tuple[str, Frame | Unreadable]]]:
    """By camera; and the frames, each after its camera's name."""
    firsts = {camera: next(iter(parts.values())) for camera, parts in cameras.items()}
    tags = {camera: _tags(job, recordings[camera]) for camera, job in firsts.items()}
    scenic = {camera: job for camera, job in firsts.items() if job.scene.enabled}
    sources = [zip(repeat(name), recordings[name]) for name in cameras if name not in scenic]
    if scenic:
        from amr_trt.replay.scene.runner import SceneCamera, SceneRunner, SharedScene  # SciPy.

        shared = SharedScene(
            {name: SceneCamera(recordings[name], j.config, j.scene) for name, j in scenic.items()}
        )
    pipelines = {
        camera: [stack.enter_context(SerialPipeline(job.config)) for job in parts.values()]
        for camera, parts in cameras.items()
    }
    if scenic:
        shared.start([pipeline for camera in scenic for pipeline in pipelines[camera]])
    runners = {}
    for camera, job in firsts.items():
        own = [FrameRunner(pipeline) for pipeline in pipelines[camera]]
        if camera in scenic:
            apart = floor_config(job.config, job.scene)
            floor = stack.enter_context(SerialPipeline(apart)) if apart else None
            own = [SceneRunner(each, floor, shared, job.scene) for each in pipelines[camera]]
        runners[camera] = CameraRunner(own, tags[camera])
        if job.mask_people:
            runners[camera].mask_people(job.scene.config.people_classes)
    return runners, chain(shared.frames() if scenic else (), *sources)


def _tags(job: Job, recording: Recording) -> "ReplayedTags | None":
    if not job.tags.tags:
        return None
    from amr_trt.replay.tags import ReplayedTags  # It loads SciPy.

    return ReplayedTags(recording, job.tags, job.scene)


def _check_places(job: Job, out: Path) -> None:
    if job.update and not job.golden:
        raise UserError("`--update` needs the golden run's folder. Give it with `--against`.")
    if any(part.mask_people and part.scene.draw_lidar for part in job.each.values()):
        raise UserError("`draw_lidar` would show the shapes that `mask_people` hides. Keep one.")
    if job.golden and job.golden.resolve() == out.resolve():
        raise UserError(f"{out} is the golden run. Give `--out` another folder.")
    if job.input.resolve() in [(out / name).resolve() for name in job.files(*job.extras())]:
        raise UserError(f"This would overwrite its input, {job.input}. Choose another `--out`.")


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C comes too late here, and its exit code would deny what has been done."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other gets signals.
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield
