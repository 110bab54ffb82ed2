"""A few recent frames, and a new model's run on them before a robot drives on it.

What its results must show is up to its task's `TrialRules`.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import median

from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.frame import Frame
from amr_trt.core.results import Detections, Result, Selection, check_scores
from amr_trt.core.trial import TrialFrame
from amr_trt.pipeline.buffers import BufferPool
from amr_trt.pipeline.routes import Lane, Route, Variant
from amr_trt.pipeline.scheduler import Scheduler
from amr_trt.pipeline.variants import run_once
from amr_trt.scene.config import SceneConfig

_KEPT, _APART_NS = 4, 2 * 10**9


class _Kept:
    """The last few samples of one kind, spaced out in time."""

    def __init__(self) -> None:
        self.samples: deque[TrialFrame] = deque(maxlen=_KEPT)
        self.due_ns = 0


class RecentFrames:
    """The last frames, and the last that the task finds vital, such as those with a person.

    They outlast a standby, since robots are updated at the dock, where nobody may be in view.
    """

    def __init__(self, scheduler: Scheduler, people: Mapping[str, Collection[str]]) -> None:
        self._lanes = {lane.config.name: lane for lane in scheduler.lanes}
        routes = [(r.camera.name, name) for name, lane in self._lanes.items() for r in lane.routes]
        self._kept = {route: (_Kept(), _Kept()) for route in routes}
        self._people = {name: people.get(name, SceneConfig.people_classes) for name, _ in routes}
        self._subscriptions = [
            scheduler.results.subscribe(self._result),
            scheduler.failures.subscribe(self._failure),
        ]

    def close(self) -> None:
        while self._subscriptions:  # Each refers to this object, so none is kept.
            self._subscriptions.pop()()

    def of(self, lane: Lane) -> list[tuple[Route, TrialFrame]]:
        routes = {
            sample: route
            for route in lane.routes
            for kept in self._kept[route.camera.name, lane.config.name]
            for sample in kept.samples.copy()
        }
        return [(route, sample) for sample, route in routes.items()]

    def _result(self, result: Result) -> None:
        frame, people, lane = result.frame, self._people[result.camera], self._lanes[result.model]
        latest, vital = self._kept[result.camera, result.model]
        rules = lane.model.task.trial
        due = [latest] if frame.arrived_ns >= latest.due_ns else []
        if frame.arrived_ns >= vital.due_ns and rules.is_vital(result, lane.selection, people):
            due.append(vital)
        if due:
            _keep(due, TrialFrame(frame, people, result.labels, rules.kept(result.detections)))

    def _failure(self, frame: Frame, camera: str, model: str, error: FrameError) -> None:
        """A model that fails on every frame needs an update most."""
        latest, _ = self._kept[camera, model]
        if frame.arrived_ns >= latest.due_ns:
            _keep([latest], TrialFrame(frame, self._people[camera]))


def _keep(places: Sequence[_Kept], sample: TrialFrame) -> None:
    sample = replace(sample, frame=sample.frame.kept())
    for kept in places:
        kept.samples.append(sample)
        kept.due_ns = sample.frame.arrived_ns + _APART_NS


def try_on(
    samples: Sequence[tuple[Route, TrialFrame]],
    variant: Variant,
    selection: Selection,
    pool: BufferPool,
    timeout_s: float,
) -> str:
    """Says how it did, or raises."""
    model, slot = variant.model, variant.runner.slots[0]
    rules = model.task.trial
    found: list[Detections] = []
    times_s = []
    for route, sample in samples:
        try:
            one, took_s = run_once(variant, slot, sample.frame, route.sensor, selection, pool)
            check_scores(one)
        except FrameError as error:
            raise UserError(f"{model.name} fails on a recent frame: {error}") from None
        found.append(rules.kept(one))
        times_s.append(took_s)
    took_s = median(times_s)
    deadlines_s = [route.deadline_ns / 1e9 for route, _ in samples if route.deadline_ns]
    if min(times_s) > (limit_s := min([timeout_s, *deadlines_s])):
        raise UserError(
            f"{model.name} takes {took_s * 1e3:.1f} ms, and `deadline_ms` or `timeout_s` allows "
            f"{limit_s * 1e3:g}. Raise that, or use a faster model."
        )
    figure, remark = rules.judge(model, selection, [sample for _, sample in samples], found)
    figures = "; ".join(filter(None, [str(len(samples)), figure, f"{took_s * 1e3:.1f} ms each"]))
    return f"Tried on recent frames: {figures}. {remark}".rstrip()
