"""Which detections of two runs are the same object. Every comparison of runs asks here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.results import Detections, Named, Tensor
from amr_trt.core.task import Tensors
from amr_trt.tasks.boxes.decode import decode
from amr_trt.tasks.boxes.head import Head

Pair = tuple[int, int, float]  # A row of each side, and their IoU.

# Two resizes differ by a grey level, which FP16 makes a few hundredths of a score.
SCORE_SLACK = 0.1
NMS_MARGIN = 0.05  # Rounding can move an overlap this far, and so across NMS's limit.
TWIN_IOU = 0.6  # Under NMS's limit: of two close candidates, either may be the one that is kept.
# For an engine's check: the score from which a candidate must be on both sides, how many such
# candidates are compared, and how many of the best.
_SURE, _MOST_SURE, _BEST = 0.3, 300, 20


class _Slack(NamedTuple):
    """What rounding explains."""

    score: float
    log_score: float  # For weak candidates, all of whose scores are near 0.
    strays: float  # The share of sure candidates that may lack a twin.


# TensorRT fuses INT8 layers, and so rounds elsewhere than ONNX Runtime does.
_FLOAT_SLACK, _INT8_SLACK = _Slack(0.1, 0.35, 0.1), _Slack(0.2, 1.0, 0.25)


def numbered(*sides: Iterable[Named]) -> list[Detections]:
    """With class numbers that agree between the sides, which two models' own may not."""
    numbers: dict[str, int] = {}
    return [
        Detections.of(
            [box for _, _, box in side],
            [score for _, score, _ in side],
            [numbers.setdefault(label, len(numbers)) for label, _, _ in side],
        )
        for side in map(list, sides)
    ]


def overlaps(first: Detections, second: Detections, by_class: bool = True) -> Tensor:
    """The IoU of each detection of `first` with each of `second`; 0 where their classes differ."""
    a, b = first.boxes[:, None], second.boxes[None]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = np.maximum(sides, 0).prod(axis=2)
    areas = (a[..., 2:] - a[..., :2]).prod(axis=2) + (b[..., 2:] - b[..., :2]).prod(axis=2)
    iou: Tensor = shared / np.maximum(areas - shared, 1e-9)
    iou[(a == b).all(axis=2)] = 1  # Even a box with no area matches itself.
    return iou * (first.classes[:, None] == second.classes) if by_class else iou


def twins(first: Detections, second: Detections) -> Tensor:
    """`overlaps`, but 0 for two detections that differ by more than rounding explains."""
    iou = overlaps(first, second)
    iou[(iou <= TWIN_IOU) | (np.abs(first.scores[:, None] - second.scores) >= SCORE_SLACK)] = 0
    return iou


def pair_up(
    first: Detections, second: Detections, iou: Tensor, min_iou: float, score: float = -np.inf
) -> list[Pair]:
    """One to one, closest in place and score first. One of each pair, or both, is above `score`."""
    counts = np.maximum(first.scores[:, None], second.scores) > score
    closeness = iou - np.abs(first.scores[:, None] - second.scores)
    possible = np.argwhere(counts & (iou >= min_iou)).tolist()
    pairs, taken_first, taken_second = [], set(), set()
    for i, j in sorted(possible, key=lambda pair: -closeness[pair[0], pair[1]]):
        if i not in taken_first and j not in taken_second:
            taken_first.add(i)
            taken_second.add(j)
            pairs.append((i, j, float(iou[i, j])))
    return pairs


def left_over(
    first: Detections, second: Detections, pairs: Sequence[Pair], score: float = -np.inf
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows of each side that are above `score` and in no pair."""
    alone = first.scores > score, second.scores > score
    for i, j, _ in pairs:
        alone[0][i] = alone[1][j] = False
    return np.flatnonzero(alone[0]), np.flatnonzero(alone[1])


def boxes_mismatch(head: Head, pairs: Sequence[tuple[Tensors, Tensors]], quantized: bool) -> str:
    """How an engine's outputs differ from the known answer, beyond rounding; or "".

    Twins are sought among all rows, since a graph that sorts them may do so in another order.
    A model that knows no people is sure of nothing here, and its best candidates tell instead.
    """
    slack = _INT8_SLACK if quantized else _FLOAT_SLACK
    sure: list[bool] = []
    best: list[bool] = []
    for pair in pairs:
        sides = [decode(outputs, head) for outputs in pair]
        for (boxes, scores, classes), (other_boxes, other_scores, other_classes) in (
            sides,
            sides[::-1],
        ):
            for rank, row in enumerate(np.argsort(-scores, kind="stable")[:_MOST_SURE]):
                if rank >= _BEST and scores[row] < _SURE:
                    break
                there = _near(other_boxes, boxes[row])
                twins = other_scores[there & (other_classes == classes[row])]
                if scores[row] >= _SURE:
                    sure.append(bool((np.abs(twins - scores[row]) <= slack.score).any()))
                if rank < _BEST:
                    apart = np.abs(_log(twins) - _log(scores[row : row + 1]))
                    best.append(bool((apart <= slack.log_score).any()))
    # Among several objects, one's best two classes may change places, which each side counts.
    if sure.count(False) > max(slack.strays * len(sure), 2 * (len(sure) >= 8)):
        return f"{sure.count(False)} of {len(sure)} sure candidates differ from the known answer"
    if best.count(False) > len(best) / 2:
        return (
            f"{best.count(False)} of the {len(best)} best candidates differ from the known answer"
        )
    return ""


def best_twins(
    head: Head, known: Tensors, given: Tensors
) -> Iterator[tuple[int, Tensor, NDArray[np.intp]]]:
    """The known answer's best rows, each with its box and the rows of `given` that may be it."""
    (boxes, scores, _), (others, _, _) = decode(known, head), decode(given, head)
    for row in np.argsort(-scores, kind="stable")[:_BEST].tolist():
        # A row that only pads the output has no score, and is alike on both sides.
        if scores[row] > 0 and len(twins := np.flatnonzero(_near(others, boxes[row]))):
            apart = np.abs(others[twins] - boxes[row]).max(axis=1)
            yield row, boxes[row], twins[np.lexsort((apart, twins != row))[:_BEST]]


def same_objects(
    before: Iterable[Detections], after: Iterable[Detections]
) -> Iterator[tuple[Detections, Detections]]:
    """Frame by frame, the old model's box and the new one's, wherever both have one."""
    for old, new in zip(before, after, strict=True):
        for i, j, _ in pair_up(old, new, overlaps(old, new, by_class=False), TWIN_IOU):
            yield old[i : i + 1], new[j : j + 1]


def typical_change(
    before: Iterable[Detections],
    after: Iterable[Detections],
    measure: Callable[[Detections, Detections], float],
) -> float:
    """The median of `measure` over the objects that both models find, or 0 if there are none."""
    return median([measure(*pair) for pair in same_objects(before, after)] or [0])


def _near(boxes: Tensor, box: Tensor) -> NDArray[np.bool_]:
    reach = 1 + 0.2 * np.tile(box[2:] - box[:2], 2)
    return np.asarray((np.abs(boxes - box) <= reach).all(axis=1))


def _log(scores: Tensor) -> NDArray[np.floating]:
    """Below the floor, FP16 has few digits left."""
    return cast(Tensor, np.log(np.maximum(scores, 1e-5)))
