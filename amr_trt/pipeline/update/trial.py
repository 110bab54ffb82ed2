"""A few recent frames, and what a new model must do with them before a robot drives on it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from amr_trt.frames.errors import FrameError, UserError
from amr_trt.frames.frame import Frame
from amr_trt.frames.results import Detections, Mask, Result, Selection, check_scores
from amr_trt.pipeline.parcels import BufferPool
from amr_trt.pipeline.routes import Lane, Route, Variant
from amr_trt.pipeline.scheduler import Listener, Scheduler
from amr_trt.pipeline.update.masks import check_masks, thinned
from amr_trt.pipeline.variants import run_once

_KEPT, _APART_NS = 4, 2 * 10**9
_SURE, _LEAST_SURE = 0.5, 3  # A score, and how many such detections cannot all be mistakes.

Scored = tuple[tuple[str, float], ...]  # Labels, with their scores.


@dataclass(frozen=True)
class Sample:
    frame: Frame
    sure: Scored = ()  # What the model of that time was sure of.
    masks: tuple[Mask, ...] = ()  # Its masks, thinned.


class RecentFrames:
    """They outlast a standby, since the dock is where robots are updated."""

    def __init__(self, scheduler: Scheduler) -> None:
        routes = [
            (r.camera.name, lane.config.name) for lane in scheduler.lanes for r in lane.routes
        ]
        self._kept: dict[tuple[str, str], deque[Sample]] = {r: deque(maxlen=_KEPT) for r in routes}
        self._due_ns = dict.fromkeys(routes, 0)
        self._next = scheduler.listener
        scheduler.listener = Listener(self._result, self._failure, self._next.fault)

    def of(self, lane: Lane) -> list[tuple[Route, Sample]]:
        name = lane.config.name
        return [(r, s) for r in lane.routes for s in self._kept[r.camera.name, name].copy()]

    def _result(self, result: Result) -> None:
        self._next.result(result)
        if result.frame.arrived_ns >= self._due_ns[result.camera, result.model]:
            rows = result.detections.rows.tolist()
            sure = tuple((result.labels[int(row[5])], row[4]) for row in rows if row[4] >= _SURE)
            masks = tuple(map(thinned, result.detections.masks))
            self._keep((result.camera, result.model), Sample(result.frame, sure, masks))

    def _failure(self, frame: Frame, camera: str, model: str, error: FrameError) -> None:
        """A model that fails on every frame needs an update most."""
        self._next.failure(frame, camera, model, error)
        if frame.arrived_ns >= self._due_ns[camera, model]:
            self._keep((camera, model), Sample(frame))

    def _keep(self, route: tuple[str, str], sample: Sample) -> None:
        frame = sample.frame
        self._due_ns[route] = frame.arrived_ns + _APART_NS
        if frame.image.data.flags.writeable:  # It may be a buffer that the next frame reuses.
            frame = replace(frame, image=frame.image.stored_in(frame.image.data.copy()))
        self._kept[route].append(replace(sample, frame=frame))


def try_on(
    samples: Sequence[tuple[Route, Sample]],
    variant: Variant,
    selection: Selection,
    pool: BufferPool,
    timeout_s: float,
) -> str:
    """Says how it did, or raises."""
    model, slot = variant.model, variant.runner.slots[0]
    found: list[Detections] = []
    masks: list[tuple[Mask, Mask]] = []
    times_s = []
    for route, sample in samples:
        try:
            one, took_s = run_once(
                variant, slot, sample.frame, route.camera.rotation, selection, pool
            )
            check_scores(one)
        except FrameError as error:
            raise UserError(f"{model.name} fails on a recent frame: {error}") from None
        found.append(one)
        # A frame that the old model failed on has none.
        masks += zip(sample.masks, map(thinned, one.masks), strict=False)
        times_s.append(took_s)
    took_s, count = median(times_s), sum(len(one.rows) for one in found)
    deadlines_s = [route.deadline_ns / 1e9 for route, _ in samples if route.deadline_ns]
    if min(times_s) > (limit_s := min([timeout_s, *deadlines_s])):
        raise UserError(
            f"{model.name} takes {took_s * 1e3:.1f} ms, and `deadline_ms` or `timeout_s` allows "
            f"{limit_s * 1e3:g}. Raise that, or use a faster model."
        )
    wanted = {model.labels[i] for i in selection.classes or range(len(model.labels))}
    earlier = (one for _, sample in samples for one in sample.sure)
    # `classes` and `score` may have been set since.
    sure = [label for label, score in earlier if label in wanted and score > selection.score]
    seen = {model.labels[int(number)] for one in found for number in one.rows[:, 5]}
    if len(sure) >= _LEAST_SURE and seen.isdisjoint(sure):
        raise UserError(
            f"{model.name} finds {'only ' + ', '.join(sorted(seen)) if seen else 'nothing'} in "
            f"{len(samples)} recent frames, which held {len(sure)} sure detections of "
            f"{', '.join(sorted(set(sure)))}. Check the manifest's `preprocess`, `family` and the "
            "order of its `labels`. If the old model errs, point the camera elsewhere."
        )
    check_masks(model.name, masks)
    detections = "" if model.masks else f"detections: {count}; "
    return f"Tried on recent frames: {len(samples)}; {detections}{took_s * 1e3:.1f} ms each."
