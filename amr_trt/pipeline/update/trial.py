"""A few recent frames, and what a new model must do with them before a robot drives on it."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.frame import Frame
from amr_trt.core.results import Detections, Mask, Named, Result, Selection, check_scores
from amr_trt.model.description import Model
from amr_trt.pipeline.buffers import BufferPool
from amr_trt.pipeline.routes import Lane, Route, Variant
from amr_trt.pipeline.scheduler import Scheduler
from amr_trt.pipeline.variants import run_once
from amr_trt.scene.config import SceneConfig
from amr_trt.tasks.boxes.comparison import SCORE_SLACK
from amr_trt.tasks.boxes.people import LostPeople, is_person
from amr_trt.tasks.segmentation.comparison import check_masks, thinned

_KEPT, _APART_NS = 4, 2 * 10**9
_SURE, _LEAST_SURE = 0.5, 3  # A score, and how many such detections cannot all be mistakes.
_MOST_LOST = 1 / 3  # Two good models disagree on some of the people who are far off.
_NEAR = 0.25  # A box's longer side, as a share of the picture's shorter one.
_CHECK = (
    "Check the manifest's `preprocess`, `family` and the order of its `labels`. If it is the old "
    "model that errs, set `model` and restart."
)


@dataclass(frozen=True, eq=False)
class TrialFrame:
    frame: Frame
    people: Collection[str]  # The labels that its camera's scene takes for people.
    found: Sequence[Named] = ()  # By the model of that time.
    masks: tuple[Mask, ...] = ()  # Its masks, thinned.

    def shows_a_person(self, above: float) -> bool:
        return any(
            score > above and is_person(label, self.people) for label, score, _ in self.found
        )


class _Kept:
    """The last few samples of one kind, spaced out in time."""

    def __init__(self) -> None:
        self.samples: deque[TrialFrame] = deque(maxlen=_KEPT)
        self.due_ns = 0


class RecentFrames:
    """The last frames, and the last with a person in them.

    They outlast a standby, since robots are updated at the dock, where nobody may be in view.
    """

    def __init__(self, scheduler: Scheduler, people: Mapping[str, Collection[str]]) -> None:
        self._lanes = {lane.config.name: lane for lane in scheduler.lanes}
        routes = [(r.camera.name, name) for name, lane in self._lanes.items() for r in lane.routes]
        self._kept = {route: (_Kept(), _Kept()) for route in routes}
        self._people = {name: people.get(name, SceneConfig.people_classes) for name, _ in routes}
        self._subscriptions = (
            scheduler.results.subscribe(self._result),
            scheduler.failures.subscribe(self._failure),
        )

    def close(self) -> None:
        for unsubscribe in self._subscriptions:
            unsubscribe()

    def of(self, lane: Lane) -> list[tuple[Route, TrialFrame]]:
        routes = {
            sample: route
            for route in lane.routes
            for kept in self._kept[route.camera.name, lane.config.name]
            for sample in kept.samples.copy()
        }
        return [(route, sample) for sample, route in routes.items()]

    def _result(self, result: Result) -> None:
        frame, found, people = result.frame, result.detections, self._people[result.camera]
        latest, with_people = self._kept[result.camera, result.model]
        due = [latest] if frame.arrived_ns >= latest.due_ns else []
        if frame.arrived_ns >= with_people.due_ns:
            clear = self._lanes[result.model].selection.score + SCORE_SLACK
            labels = (result.labels[n] for n in found.classes[found.scores > clear].tolist())
            due += [with_people] * any(is_person(label, people) for label in labels)
        if due:
            masks = tuple(map(thinned, found.masks))
            _keep(due, TrialFrame(frame, people, found.named(result.labels), masks))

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


def check_labels(lane: Lane, new: Model, samples: Sequence[tuple[Route, TrialFrame]]) -> None:
    """What the labels alone show of a model that would lose people, with nobody in view."""
    old, people = lane.model, {label for _, sample in samples for label in sample.people}
    tested = any(s.shows_a_person(lane.selection.score + SCORE_SLACK) for _, s in samples)
    for number in sorted(lane.selection.classes or range(len(old.labels))):
        if not is_person(label := old.labels[number], people):
            continue
        places = [i for i, name in enumerate(new.labels) if name == label or name in people]
        if not places:
            raise UserError(
                f"{new.name} has no label `{label}`, so the robot would no longer see people. Keep "
                "that name in its `labels`, or set `model` and `people_classes` and restart."
            )
        reordered = new.sha256 == old.sha256 or sorted(new.labels) == sorted(old.labels)
        if reordered and number not in places and not tested:
            raise UserError(
                f"{new.name} has `{label}` as class {places[0]}, where the model that runs has it "
                f"as class {number}, and nobody has been in view to tell which is right. Check the "
                "order of its `labels`. If that is right, walk past a camera and update again."
            )


def try_on(
    samples: Sequence[tuple[Route, TrialFrame]],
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
            one, took_s = run_once(variant, slot, sample.frame, route.sensor, selection, pool)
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
    now = [one.named(model.labels) for one in found]
    earlier = (one for _, sample in samples for one in sample.found)
    # `classes` and `score` may have been set since.
    least = max(_SURE, selection.score)
    sure = [label for label, score, _ in earlier if label in wanted and score >= least]
    seen = {label for one in now for label, _, _ in one}
    if len(sure) >= _LEAST_SURE and seen.isdisjoint(sure):
        raise UserError(
            f"{model.name} finds {'only ' + ', '.join(sorted(seen)) if seen else 'nothing'} in "
            f"{len(samples)} recent frames, which held {len(sure)} sure detections of "
            f"{', '.join(sorted(set(sure)))}. {_CHECK}"
        )
    check_masks(model.name, masks)
    people = _check_people(model, selection, [sample for _, sample in samples], now)
    detections = f"detections: {count}; " if model.task.has_boxes else ""
    return (
        f"Tried on recent frames: {len(samples)}; {detections}{took_s * 1e3:.1f} ms each.{people}"
    )


def _check_people(
    model: Model, selection: Selection, samples: Sequence[TrialFrame], found: Sequence[list[Named]]
) -> str:
    """Says how it did, or raises."""
    wanted = {model.labels[i] for i in selection.classes or range(len(model.labels))}
    if not any(is_person(label, sample.people) for sample in samples for label in wanted):
        return ""
    losses, near = LostPeople((selection.score, selection.score), selection.iou), False
    for sample, now in zip(samples, found, strict=True):
        before = [one for one in sample.found if one[0] in wanted or one[0] not in model.labels]
        least_px = _NEAR * min(sample.frame.image.width, sample.frame.image.height)
        for _, score, (x1, y1, x2, y2) in losses.add(before, now, sample.people):
            near |= score >= _SURE and max(x2 - x1, y2 - y1) >= least_px
    seen = losses.flicker.seen
    if near or losses.lost > _MOST_LOST * losses.clear or (seen > 1 and not losses.kept):
        raise UserError(
            f"{model.name} loses {seen - losses.kept} of the {seen} people who were seen in "
            f"{len(samples)} recent frames{', one of them close by' * near}. {_CHECK}"
        )
    if not seen:
        return " Nobody has been in view, so it was not tried on a person."
    return f" It finds {losses.kept} of the {seen} people in them."
