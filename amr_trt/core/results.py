"""What a model found in a frame, and the rules that selected it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.frame import Frame
from amr_trt.core.instances import InstanceMasks

MAX_CANDIDATES = 2048  # These enter NMS, in one block's shared memory.
MAX_DETECTIONS = 300

Tensor = NDArray[np.float32]


class Named(NamedTuple):
    """One detection. `box` is x1, y1, x2, y2 in image pixels."""

    label: str
    score: float
    box: Sequence[float]


@dataclass(frozen=True, eq=False)
class Queries:
    """What a model that detects by name looks for: a class number and a vector for each prompt."""

    classes: tuple[int, ...]
    vectors: Tensor


@dataclass(frozen=True)
class Thresholds:
    """The score that a detection must be above: its label's `own`, or else `score`."""

    score: float
    own: Mapping[str, float] = field(default_factory=dict)


def threshold(scores: float | Thresholds, label: str) -> float:
    return scores.own.get(label, scores.score) if isinstance(scores, Thresholds) else scores


def parse_class_scores(entries: Iterable[str]) -> dict[str, float]:
    """The setting `class_scores`, by label."""
    scores: dict[str, float] = {}
    for entry in entries:
        label, _, number = (part.strip() for part in entry.rpartition("="))
        try:
            score = float(number)
        except ValueError:
            score = -1.0
        if not (label and 0 <= score <= 1):
            raise UserError(
                f"`class_scores` has {entry[:60]!r}; expected a label and a score from 0 to 1, "
                "such as person=0.1."
            )
        if scores.setdefault(label, score) != score:
            raise UserError(f"`class_scores` gives `{label}` two scores. Remove one.")
    return scores


@dataclass(frozen=True)
class Selection:
    """Keep scores above `score`, of `classes` (None for all); suppress overlaps above `iou`.

    `class_scores` has the number and the threshold of each class that has its own.
    """

    score: float = 0.25
    iou: float = 0.65
    classes: frozenset[int] | None = None
    class_scores: tuple[tuple[int, float], ...] = ()
    queries: Queries | None = None

    @property
    def lowest_score(self) -> float:
        return min([self.score, *(score for _, score in self.class_scores)])

    def by_number(self, count: int) -> Tensor:
        """The threshold of each of `count` classes. It is infinite for one that is not wanted."""
        scores = np.full(count, self.score, np.float32)
        for number, score in self.class_scores:
            scores[number] = score
        if self.classes is not None:
            scores[~np.isin(np.arange(count), [*self.classes])] = np.inf
        return scores

    def by_label(self, labels: Sequence[str]) -> Thresholds:
        return Thresholds(self.score, {labels[n]: score for n, score in self.class_scores})


@dataclass(slots=True)
class Mask:
    """One head of a segmentation model. `classes` has the image's height and width, as it was
    sent, and holds indices into `labels`.

    While its frame's payload lasts, `on_gpu` has the addresses of three arrays, in which the
    class at x, y is the byte `cells[columns[x] + rows[y]]`. The first two are of int32.
    """

    name: str
    labels: tuple[str, ...]
    classes: NDArray[np.uint8]
    on_gpu: tuple[int, ...] = field(default=(), repr=False, compare=False)  # Columns, rows, cells.


@dataclass(slots=True)
class DepthMap:
    """`values` has the image's height and width, as it was sent, and may be read-only.

    If `metric`, they are metres along the optical axis, and NaN where there is no depth.
    Otherwise they are the model's own numbers, which compare only within one frame.
    """

    values: Tensor
    metric: bool


@dataclass(slots=True)
class Detections:
    """`rows` is N x 6, best first: x1, y1, x2, y2 in image pixels, score, class.

    `truncated` says that a limit above cut off the weakest. A model that gives no boxes has no
    rows either, which does not mean an empty scene. `data` holds whatever else a task finds.

    `instances` and `keypoints` have an entry for each box, which follows it when boxes are picked
    or moved. `keypoints` is N x K x 3: x and y in image pixels, and a confidence from 0 to 1.
    """

    rows: NDArray[np.float32]
    truncated: bool = False
    masks: tuple[Mask, ...] = ()
    data: Mapping[str, Tensor] = field(default_factory=dict)
    has_boxes: bool = True
    instances: InstanceMasks | None = None
    keypoints: Tensor | None = None
    depth: DepthMap | None = None

    @classmethod
    def of(cls, boxes: ArrayLike, scores: ArrayLike, classes: ArrayLike) -> "Detections":
        corners = np.reshape(boxes, (-1, 4))
        return cls(np.column_stack([corners, scores, classes]).astype(np.float32))

    @classmethod
    def without_boxes(cls, masks: Iterable[Mask] = (), **data: Tensor) -> "Detections":
        return cls(np.empty((0, 6), np.float32), False, tuple(masks), data, has_boxes=False)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> "Detections":
        """Some of the boxes, by a slice, their indices or a flag for each."""
        instances = None if self.instances is None else self.instances[rows]
        keypoints = None if self.keypoints is None else self.keypoints[rows]
        whole = self.truncated, self.masks, self.data, self.has_boxes
        return Detections(self.rows[rows], *whole, instances, keypoints, self.depth)

    def with_boxes(self, boxes: ArrayLike) -> "Detections":
        """A copy that has other corners. A box's mask and keypoints move and stretch with it."""
        moved = replace(self, rows=self.rows.copy())
        moved.boxes[:] = boxes
        if self.instances is not None:
            extents = _carried(self.instances.extents.reshape(-1, 2, 2), self.boxes, moved.boxes)
            moved.instances = replace(self.instances, extents=extents.reshape(-1, 4), painted=None)
        if self.keypoints is not None:
            moved.keypoints = self.keypoints.copy()
            moved.keypoints[..., :2] = _carried(self.keypoints[..., :2], self.boxes, moved.boxes)
        return moved

    def named(self, labels: Sequence[str]) -> list[Named]:
        return [Named(labels[int(label)], score, box) for *box, score, label in self.rows.tolist()]

    @property
    def boxes(self) -> NDArray[np.float32]:
        """N x 4: x1, y1, x2, y2 in image pixels. A view on `rows`."""
        return self.rows[:, :4]

    @property
    def scores(self) -> NDArray[np.float32]:
        """A view on `rows`."""
        return self.rows[:, 4]

    @property
    def classes(self) -> NDArray[np.intp]:
        """Indices into the model's labels."""
        return self.rows[:, 5].astype(np.intp)


def _carried(points: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """N x K x 2 points, each at the place in its `new` box that it had in its `old` one."""
    old, new = old[:, None], new[:, None]
    scale = (new[..., 2:] - new[..., :2]) / np.maximum(old[..., 2:] - old[..., :2], 1e-3)
    return np.asarray(new[..., :2] + (points - old[..., :2]) * scale, np.float32)


@dataclass(slots=True)
class Result:
    """`frame.payload` is valid only until the callback that receives this returns.

    `people` has the corners of all that may be one, where the pipeline was asked and can tell.
    """

    frame: Frame
    camera: str
    model: str
    labels: tuple[str, ...]
    detections: Detections
    people: Tensor | None = None


def not_finite() -> FrameError:
    """NaN passes no threshold, so without this error it would read as a clear road."""
    return FrameError(
        "the model's output holds NaN or infinity, so this frame has no result. "
        "Try `precision: fp32`, and check the manifest's `preprocess`."
    )


def unknown_class(classes: int) -> FrameError:
    return FrameError(
        f"the model gave a class that is not a whole number below {classes}, so this frame has no "
        "result. Check the manifest's `family`, and that `labels` names every class."
    )


def check_scores(detections: Detections) -> None:
    """INT8 and FP16 can round a little past 1."""
    if len(detections.rows) and (best := detections.rows.item(4)) > 1.05:
        raise FrameError(
            f"the model gave a score of {best:.3g}, so its scores are not from 0 to 1, and may be "
            "logits. Check the manifest's `family`, and that the export kept its last sigmoid."
        )


def checked_rows(rows: NDArray[np.float32], classes: int) -> Detections:
    """Detections from a user's own stage."""
    rows = np.array(rows, np.float32)
    if rows.size == 0:
        return Detections(rows.reshape(0, 6))
    if rows.ndim != 2 or rows.shape[1] != 6:
        raise ValueError(
            f"detections have shape {rows.shape}; give N x (box, score, class) = N x 6"
        )
    if not np.isfinite(rows).all():
        raise not_finite()
    if not np.isin(rows[:, 5], np.arange(classes)).all():
        raise ValueError(f"a detection's class is not a whole number below {classes}")
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    return Detections(rows[:MAX_DETECTIONS], len(rows) > MAX_DETECTIONS)
