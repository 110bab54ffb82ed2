"""Where people may be in a frame, and its picture with those places painted over.

A robot must not brake for a faint box, but to mask one too many costs nothing. So people are
looked for apart from `score` and `classes`, in the same inference.
"""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes
from amr_trt.core.options import Option
from amr_trt.core.results import Detections, Selection, Tensor
from amr_trt.core.task import Task
from amr_trt.tasks.boxes.people import is_person

MASK_OPTIONS = {
    "mask_people": Option(bool, False, "Paint over people in every picture that is drawn or saved.")
}
GREY = 128
NEIGHBOURS = 8  # The most frames, before and after, whose people are masked in a frame too.
_NEAR_NS = 500 * 10**6
_SCORE = 0.05
_MARGIN = 0.2  # On every side, as a share of the box's longer one.
_LEAST_IOU = 0.3  # Below this, NMS drops one who is well outside a neighbour's margin.


@dataclass(frozen=True)
class PeopleSearch:
    """`names` are the labels that mean people, besides the usual ones."""

    names: tuple[str, ...] = ()

    def hindrance(self, task: Task, selection: Selection) -> str:
        """Why this model's results cannot show where everyone is; empty if they can."""
        if not task.has_boxes:
            return "it gives no boxes. Use a detector of people."
        if not _people(task.labels, self.names):
            return "none of its labels means a person. Name those that do in `people_classes`."
        if selection.iou < _LEAST_IOU:
            return f"an `iou` below {_LEAST_IOU} hides people who stand together. Raise it."
        return ""

    def widened(self, task: Task, selection: Selection) -> Selection:
        """NMS goes by class and from the best box down, so this only adds to what is found."""
        return _widened(selection, _people(task.labels, self.names))

    def split(
        self, found: Detections, task: Task, selection: Selection
    ) -> tuple[Detections, Tensor | None]:
        """What `selection` alone would have given; and the people, unless some may be missing."""
        classes, sure = found.classes, found.scores > np.float32(selection.lowest_score)
        selected = found[found.scores > _thresholds(selection, len(task.labels))[classes]]
        selected.truncated = found.truncated and bool(sure.all())
        if found.truncated:
            return selected, None
        return selected, found.boxes[np.isin(classes, [*_people(task.labels, self.names)])]


class PeopleTrail:
    """One camera's people, frame by frame. A model that misses one often finds them just before."""

    def __init__(self) -> None:
        self._times_ns, self._ends, self._known = array("q"), array("q", [0]), array("b")
        self._corners = array("f")

    def __len__(self) -> int:
        return len(self._known)

    def add(self, time_ns: int, people: Tensor | None) -> None:
        if people is not None:
            self._corners.extend(people.ravel().tolist())
        self._times_ns.append(time_ns)
        self._ends.append(len(self._corners))
        self._known.append(people is not None)

    def masked(self, index: int, bgr: Bytes) -> Bytes:
        """A copy of that frame's picture. Where its people are not known, all of it is masked."""
        if not self._known[index]:
            return np.full(bgr.shape, GREY, np.uint8)
        picture, times_ns = np.array(bgr, order="C"), self._times_ns
        for other in range(max(index - NEIGHBOURS, 0), min(index + NEIGHBOURS + 1, len(self))):
            # Photographs all have the time 0, and are no neighbours.
            if other == index or 0 < abs(times_ns[other] - times_ns[index]) <= _NEAR_NS:
                _paint(picture, self._corners[self._ends[other] : self._ends[other + 1]])
        return picture


class LiveMasking:
    """Masks pictures as they come, by what any of their camera's models has found so far.

    `explain` is called for each picture that is grey all over. Any thread may call a method.
    """

    def __init__(self, explain: Callable[[], None] = lambda: None) -> None:
        self._explain = explain
        self._found: deque[tuple[int, Tensor]] = deque(maxlen=8 * NEIGHBOURS)

    def add(self, frame: Frame, people: Tensor) -> None:
        self._found.append((frame.arrived_ns, people))

    def knows(self, frame: Frame) -> bool:
        return any(time_ns == frame.arrived_ns for time_ns, _ in [*self._found])

    def masked(self, frame: Frame) -> Bytes:
        found, trail = [*self._found], PeopleTrail()
        times_ns = sorted({frame.arrived_ns, *(time_ns for time_ns, _ in found)})
        for time_ns in times_ns:
            people = [boxes for at_ns, boxes in found if at_ns == time_ns]
            trail.add(time_ns, np.vstack(people) if people else None)
        if not self.knows(frame):
            self._explain()
        return trail.masked(times_ns.index(frame.arrived_ns), frame.payload.to_bgr())


def _paint(picture: Bytes, corners: Sequence[float]) -> None:
    low, high = np.hsplit(np.reshape(corners, (-1, 4)), 2)
    margin = _MARGIN * (high - low).max(axis=1, keepdims=True)
    padded = np.hstack([np.floor(low - margin), np.ceil(high + margin)])
    for x1, y1, x2, y2 in padded.clip(0, max(picture.shape)).astype(int).tolist():
        picture[y1:y2, x1:x2] = GREY


@lru_cache(maxsize=32)
def _people(labels: tuple[str, ...], names: tuple[str, ...]) -> frozenset[int]:
    return frozenset(number for number, label in enumerate(labels) if is_person(label, names))


@lru_cache(maxsize=32)
def _widened(selection: Selection, people: frozenset[int]) -> Selection:
    classes = selection.classes and selection.classes | people
    own = tuple((number, min(score, _SCORE)) for number, score in selection.class_scores)
    return replace(selection, score=min(selection.score, _SCORE), classes=classes, class_scores=own)


_thresholds = lru_cache(maxsize=32)(Selection.by_number)
