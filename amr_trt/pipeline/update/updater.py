"""One update or rollback at a time, in a thread of its own, while the old model runs.

All that can fail comes before the swap. Only this thread captures graphs or frees GPU memory while
frames flow, so neither can meet the other.
"""

import logging
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import psutil

from amr_trt.core.child import ChildTimedOut, run_child
from amr_trt.core.errors import GpuFault, UserError
from amr_trt.core.results import Selection
from amr_trt.core.trial import TrialFrame
from amr_trt.engines.plans import BuildRefused
from amr_trt.model.description import Model
from amr_trt.pipeline.backends import load_for
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.pipeline.routes import Lane, Route
from amr_trt.pipeline.scheduler import Scheduler
from amr_trt.pipeline.startup import Startup
from amr_trt.pipeline.update.candidate import Candidate, Shelf, skipping
from amr_trt.pipeline.update.state import Update, file_of
from amr_trt.pipeline.update.trial import RecentFrames, try_on
from amr_trt.pipeline.variants import warm_up

_READ_S = 600.0
_FRAME_WAIT_S, _RECHECK_S = 3.0, 0.05
# While it loads, a model is in memory as a file's bytes, as an engine, and as TensorRT's copy.
_COPIES, _SPARE_BYTES = 3, 256 * 2**20

# Raises UserError if the model with that name may not become this one.
Approve = Callable[[str, Model, Selection], None]

log = logging.getLogger(__name__)


class UpdateOutcome(NamedTuple):
    done: bool
    message: str


class _Unfit(UserError):
    """A sound model, which does not suit the nodes as they are set."""


def refused(why: str) -> "Future[UpdateOutcome]":
    future: Future[UpdateOutcome] = Future()
    future.set_result(UpdateOutcome(False, why))
    return future


class Updater:
    def __init__(
        self,
        pipeline: Pipeline,
        is_hot: Callable[[], bool] = bool,
        approve: Approve = lambda name, model, selection: None,
        people: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """`people` has the `people_classes` of each camera that has a scene."""
        self._pipeline, self._approve = pipeline, approve
        load = partial(load_for, pipeline.config, backend=pipeline.backend, perform=_in_child)
        self._shelf = Shelf(pipeline.config, load, perform=_in_child)
        self._recent = RecentFrames(pipeline.scheduler, people or {})
        self._cancelled, self._busy = threading.Event(), threading.Lock()
        # A new model's plan keeps this call. With a method, or a strong hold on the scheduler, that
        # would be a reference cycle, which would keep the pipeline after its end.
        self._go_on = partial(_check_wanted, self._cancelled, weakref.proxy(pipeline.scheduler))
        # Not the one that health reads: the robot sees all along.
        self._progress = Startup(partial(_hot_unless_cancelled, self._go_on, is_hot))
        self._thread: threading.Thread | None = None
        self._last, self._updating = "", False

    @property
    def status(self) -> str:
        """What it is doing, or else how the last change ended."""
        return step.reason if (step := self._progress.step) else self._last

    def update(self, name: str, model: str, int8_model: str = "") -> "Future[UpdateOutcome]":
        lane = self._pipeline.lanes[name]
        return self._start(lane, partial(self._update, lane, Update(model, int8_model)))

    def roll_back(self, name: str) -> "Future[UpdateOutcome]":
        lane = self._pipeline.lanes[name]
        if self._updating:
            self._cancelled.set()
            return refused(
                "An update was under way, and is being cancelled. Nothing was rolled back: call "
                "again only if the model that runs should go too."
            )
        return self._start(lane, partial(self._roll_back, lane), updating=False)

    def close(self) -> None:
        """Before the pipeline closes."""
        self._cancelled.set()
        if self._thread:
            self._thread.join()
        self._recent.close()

    def _start(
        self, lane: Lane, work: Callable[[], str], updating: bool = True
    ) -> "Future[UpdateOutcome]":
        if not self._busy.acquire(blocking=False):
            return refused("Another update or rollback is under way. Wait for its answer.")
        future: Future[UpdateOutcome] = Future()
        self._updating = updating
        self._cancelled.clear()
        self._last = "Checking the files."
        # A daemon, as a GPU that hangs never gives it back.
        thread = threading.Thread(None, self._run, "update", (lane, work, future), daemon=True)
        try:
            thread.start()
            self._thread = thread
        except RuntimeError as error:
            self._end(future, UpdateOutcome(False, _refusal(lane, MemoryError(error))))
        return future

    def _run(self, lane: Lane, work: Callable[[], str], future: "Future[UpdateOutcome]") -> None:
        try:
            outcome = UpdateOutcome(True, work())
        except BaseException as error:  # A family's code may even exit.
            outcome = UpdateOutcome(False, _refusal(lane, error))
        self._end(future, outcome)

    def _end(self, future: "Future[UpdateOutcome]", outcome: UpdateOutcome) -> None:
        self._last, self._updating = outcome.message, False
        self._busy.release()
        future.set_result(outcome)
        log.log(logging.INFO if outcome.done else logging.WARNING, "%s", outcome.message)

    def _update(self, lane: Lane, update: Update) -> str:
        candidate = self._shelf.take(lane.config, (*lane.updates, update))
        *earlier, new = candidate.updates
        updates = (*(old for old in earlier if not _supersedes(new, old)), new)
        self._selection(lane, candidate.model)  # Every cheap check comes before a build.
        samples = [sample for _, sample in self._samples(lane)]
        lane.model.task.trial.check_labels(lane.model, candidate.model, lane.selection, samples)
        return self._change(lane, Candidate(candidate.model, candidate.int8, updates), tried=False)

    def _roll_back(self, lane: Lane) -> str:
        if not (updates := self._pipeline.state.updates(lane.config)):
            raise UserError("There is no update to roll back.")
        skipped: list[str] = []
        candidates = self._shelf.newest_first(lane.config, updates[:-1], skipped)
        while True:  # One that can no longer run must not bar the way to those before it.
            candidate = next(candidates)
            try:
                return " ".join([self._change(lane, candidate, tried=True), *skipped])
            except (BuildRefused, _Unfit) as error:
                if not candidate.updates:
                    raise
                skipped.append(skipping(candidate.updates[-1], error))

    def _change(self, lane: Lane, candidate: Candidate, tried: bool) -> str:
        pipeline, settings, model = self._pipeline, lane.config, candidate.model
        scheduler, progress = pipeline.scheduler, self._progress
        selection, report = self._selection(lane, model), []
        notes: list[str] = []
        self._go_on()
        _check_memory(candidate)
        with ExitStack() as stack:
            first = pipeline.open_variant(model, settings, progress)
            stack.callback(first.runner.close)
            variants = {first.name: first}
            with progress.on_gpu(settings.name, f"Warming up {model.name}."):
                warm_up(first, selection, scheduler.pool)
            if candidate.int8:
                if int8 := pipeline.open_int8(
                    candidate.int8, first, lane, selection, notes, progress
                ):
                    stack.callback(int8.runner.close)
                    variants[int8.name] = int8
            elif settings.int8_model:
                notes.append(pipeline.without_int8(model))
            for variant in () if tried else variants.values():
                with progress.on_gpu(settings.name, f"Trying {variant.model.name}."):
                    samples = self._samples(lane)
                    report += [
                        try_on(samples, variant, selection, scheduler.pool, settings.timeout_s)
                    ]
            with pipeline.selecting:
                selection = self._selection(lane, model)  # It may have been set meanwhile.
                self._go_on()
                pipeline.state.save(settings, candidate.updates)
                stack.pop_all()
                old = scheduler.replace(lane, variants, selection)
                lane.updates, lane.notes = candidate.updates, notes
        scheduler.wait_for_idle(old)
        for variant in old:
            try:
                variant.runner.close()
            except (UserError, GpuFault) as error:  # The change stands, and must be reported so.
                report.append(f"{variant.model.name} could not be freed: {error}")
        runs = f"{file_of(settings, candidate.updates)} runs now ({model.sha256[:12]})."
        return " ".join([runs, *report, *notes])

    def _selection(self, lane: Lane, model: Model) -> Selection:
        """The lane's, in a model that may number its classes otherwise."""
        if _topics(model) != _topics(lane.model):
            raise _Unfit(
                f"{model.name} has other outputs than the model that runs: its task, the labels of "
                "its masks or keypoints, or the unit of its depth. That changes the topics, so set "
                "`model` and restart."
            )
        now = lane.selection
        classes = [lane.model.labels[i] for i in now.classes or ()]
        scores = [f"{lane.model.labels[i]}={score}" for i, score in now.class_scores]
        if (
            model.takes_prompts
            and model.prompted(lane.config.prompts, _in_child).task is not model.task
        ):
            raise UserError("`prompts` changed meanwhile. Try again.")
        try:
            same_kind = model.takes_prompts == lane.model.takes_prompts
            score = now.score if same_kind else lane.config.score  # That may be `auto`.
            selection = model.select(score, now.iou, classes, scores)
            self._approve(lane.config.name, model, selection)
        except UserError as error:
            raise _Unfit(str(error)) from None
        return selection

    def _samples(self, lane: Lane) -> list[tuple[Route, TrialFrame]]:
        for _ in range(int(_FRAME_WAIT_S / _RECHECK_S)):
            if samples := self._recent.of(lane):
                return samples
            self._cancelled.wait(_RECHECK_S)
        self._go_on()
        raise UserError("No frame has come yet to try a model on. Start the cameras first.")


def _check_wanted(cancelled: threading.Event, scheduler: Scheduler) -> None:
    if cancelled.is_set() or scheduler.fault:
        raise UserError("It was cancelled, by a rollback or because the pipeline stops.")


def _hot_unless_cancelled(go_on: Callable[[], None], is_hot: Callable[[], bool]) -> bool:
    """A build asks this several times a second, and ends if it raises."""
    go_on()
    return is_hot()


def _supersedes(new: Update, old: Update) -> bool:
    """A call that is repeated, or a file that was overwritten, leaves nothing to go back to."""
    return old.model == new.model and (old.sha256 != new.sha256 or old.int8_model == new.int8_model)


def _in_child(call: Callable[[], object]) -> object:
    """Parsing holds the GIL, and a bad file can crash it or exhaust the memory."""
    try:
        return run_child("reading the model", call, _READ_S)
    except ChildTimedOut:
        raise UserError(f"Reading it took over {_READ_S:.0f} s. Check the disk.") from None


def _topics(model: Model) -> object:
    task = model.task
    meanings = task.mask_labels, task.keypoint_names, task.has_metric_depth
    return model.input.sensor.message_types, list(task.topics), meanings


def _check_memory(candidate: Candidate) -> None:
    """On a Jetson the GPU's memory is the host's, and the kernel answers a lack with a kill."""
    size = sum(model.size_bytes for model in (candidate.model, candidate.int8) if model)
    needed, free = _COPIES * size + _SPARE_BYTES, psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(f"it needs about {needed >> 20} MiB, and {free >> 20} are free")


def _refusal(lane: Lane, error: BaseException) -> str:
    if isinstance(error, GpuFault) and "CUDA_ERROR_OUT_OF_MEMORY" in str(error):
        error = MemoryError("on the GPU")  # This one spoils nothing, so it needs no restart.
    if isinstance(error, MemoryError):
        cause = f"Out of memory ({str(error) or 'an allocation failed'}). Free some, and try again."
    elif isinstance(error, (UserError, GpuFault)):
        cause = str(error)
    else:
        log.warning("%s", traceback.format_exc())
        cause = f"{type(error).__name__}: {error}"
    return f"{file_of(lane.config, lane.updates)} still runs. {cause}"
