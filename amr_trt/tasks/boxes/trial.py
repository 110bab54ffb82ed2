"""A new detector must find what the old one was sure of, and above all its people."""

from collections.abc import Collection, Sequence

from amr_trt.core.errors import UserError
from amr_trt.core.results import Detections, Named, Result, Selection, threshold
from amr_trt.core.trial import TrialFrame, TrialNotes, TrialRules, TriedModel
from amr_trt.tasks.boxes.comparison import SCORE_SLACK
from amr_trt.tasks.boxes.people import LostPeople, is_person

_SURE, _LEAST_SURE = 0.5, 3  # A score, and how many such detections cannot all be mistakes.
_MOST_LOST = 1 / 3  # Two good models disagree on some of the people who are far off.
_NEAR = 0.25  # A box's longer side, as a share of the picture's shorter one.
_CHECK = (
    "Check the manifest's `preprocess`, `family` and the order of its `labels`. If it is the old "
    "model that errs, set `model` and restart."
)


class BoxTrial(TrialRules):
    def is_vital(self, result: Result, selection: Selection, people: Collection[str]) -> bool:
        return _shows_a_person(result.detections, result.labels, selection, people)

    def check_labels(
        self, old: TriedModel, new: TriedModel, selection: Selection, samples: Sequence[TrialFrame]
    ) -> None:
        """What the labels alone show of a model that would lose people, with nobody in view."""
        people = {label for sample in samples for label in sample.people}
        tested = any(_shows_a_person(s.found, s.labels, selection, s.people) for s in samples)
        for number in sorted(selection.classes or range(len(old.labels))):
            if not is_person(label := old.labels[number], people):
                continue
            places = [i for i, name in enumerate(new.labels) if name == label or name in people]
            if not places:
                raise UserError(
                    f"{new.name} has no label `{label}`, so the robot would no longer see people. "
                    "Keep that name in its `labels`, or set `model` and `people_classes` and "
                    "restart."
                )
            reordered = new.sha256 == old.sha256 or sorted(new.labels) == sorted(old.labels)
            if reordered and number not in places and not tested:
                raise UserError(
                    f"{new.name} has `{label}` as class {places[0]}, where the model that runs has "
                    f"it as class {number}, and nobody has been in view to tell which is right. "
                    "Check the order of its `labels`. If that is right, walk past a camera and "
                    "update again."
                )

    def judge(
        self,
        new: TriedModel,
        selection: Selection,
        samples: Sequence[TrialFrame],
        found: Sequence[Detections],
    ) -> TrialNotes:
        now = [one.named(new.labels) for one in found]
        _check_sure(new, selection, samples, now)
        people = _check_people(new, selection, samples, now)
        return TrialNotes(f"detections: {sum(map(len, found))}", people)


def _shows_a_person(
    found: Detections, labels: Sequence[str], selection: Selection, people: Collection[str]
) -> bool:
    own = dict(selection.class_scores)
    return any(
        score > own.get(number, selection.score) + SCORE_SLACK and is_person(labels[number], people)
        for number, score in zip(found.classes.tolist(), found.scores.tolist(), strict=True)
    )


def _wanted(model: TriedModel, selection: Selection) -> set[str]:
    return {model.labels[i] for i in selection.classes or range(len(model.labels))}


def _check_sure(
    new: TriedModel, selection: Selection, samples: Sequence[TrialFrame], now: Sequence[list[Named]]
) -> None:
    # `classes` and `score` may have been set since the samples were taken.
    wanted, least = _wanted(new, selection), selection.by_label(new.labels)
    earlier = (one for sample in samples for one in sample.found.named(sample.labels))
    sure = [
        n for n, score, _ in earlier if n in wanted and score >= max(_SURE, threshold(least, n))
    ]
    seen = {label for frame in now for label, _, _ in frame}
    if len(sure) >= _LEAST_SURE and seen.isdisjoint(sure):
        raise UserError(
            f"{new.name} finds {'only ' + ', '.join(sorted(seen)) if seen else 'nothing'} in "
            f"{len(samples)} recent frames, which held {len(sure)} sure detections of "
            f"{', '.join(sorted(set(sure)))}. {_CHECK}"
        )


def _check_people(
    new: TriedModel, selection: Selection, samples: Sequence[TrialFrame], now: Sequence[list[Named]]
) -> str:
    """Says how it did, or raises."""
    wanted = _wanted(new, selection)
    if not any(is_person(label, sample.people) for sample in samples for label in wanted):
        return ""
    scores = selection.by_label(new.labels)
    losses, near = LostPeople((scores, scores), selection.iou), False
    for sample, after in zip(samples, now, strict=True):
        before = [
            one
            for one in sample.found.named(sample.labels)
            if one.label in wanted or one.label not in new.labels
        ]
        least_px = _NEAR * min(sample.frame.image.width, sample.frame.image.height)
        for _, score, (x1, y1, x2, y2) in losses.add(before, after, sample.people):
            near |= score >= _SURE and max(x2 - x1, y2 - y1) >= least_px
    seen = losses.flicker.seen
    if near or losses.lost > _MOST_LOST * losses.clear or (seen > 1 and not losses.kept):
        raise UserError(
            f"{new.name} loses {seen - losses.kept} of the {seen} people who were seen in "
            f"{len(samples)} recent frames{', one of them close by' * near}. {_CHECK}"
        )
    if not seen:
        return "Nobody has been in view, so it was not tried on a person."
    return f"It finds {losses.kept} of the {seen} people in them."
