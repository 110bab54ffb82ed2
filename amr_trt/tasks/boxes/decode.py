"""A network's outputs to detections, with NumPy. Equal scores go by row, as on the GPU."""

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.geometry import Placement
from amr_trt.core.results import (
    MAX_CANDIDATES,
    MAX_DETECTIONS,
    Detections,
    Selection,
    Tensor,
    not_finite,
    unknown_class,
)
from amr_trt.core.task import Tensors
from amr_trt.tasks.boxes.head import (
    MAX_FRACTION,
    MAX_LOG_SIZE,
    SAMPLED_ROWS,
    Columns,
    Head,
    not_fractions,
)


def postprocess(
    outputs: Tensors, head: Head, placement: Placement, selection: Selection
) -> Detections:
    return select(outputs, head, placement, selection)[0]


def select(
    outputs: Tensors,
    head: Head,
    placement: Placement,
    selection: Selection,
    most: int = MAX_DETECTIONS,
) -> tuple[Detections, NDArray[np.intp]]:
    """The detections, and the row of the outputs that each came from."""
    box_network, scores, classes = decode(outputs, head)
    rows = np.flatnonzero(scores > np.float32(selection.lowest_score))
    if head.class_ids and (classes[rows] < 0).any():
        raise unknown_class(head.classes)
    rows = rows[scores[rows] > selection.by_number(head.classes)[classes[rows]]]
    if _scaled_already(head.boxes.of(outputs)[rows, :4], head):
        raise not_fractions()
    box_image = placement.to_image(box_network[rows])
    rows = rows[(box_image[:, 2:] > box_image[:, :2]).all(axis=1)]  # Not wholly in the padding.
    truncated = len(rows) > MAX_CANDIDATES
    rows = rows[np.argsort(-scores[rows], kind="stable")][:MAX_CANDIDATES]
    if head.nms:
        rows = rows[_survivors(box_network[rows], classes[rows], selection.iou)]
    truncated |= len(rows) > most
    rows = rows[:most]
    table = np.column_stack([placement.to_image(box_network[rows]), scores[rows], classes[rows]])
    return Detections(table.astype(np.float32), truncated), rows


def decode(outputs: Tensors, head: Head) -> tuple[Tensor, Tensor, NDArray[np.intp]]:
    """Every row's corners in the network's input, its best score, and that score's class.

    The class is -1 where a row names none of the model's, as rows that only pad an output may.
    """

    def read(columns: Columns, count: int) -> Tensor:
        values = columns.of(outputs)[:, :count]
        if not np.isfinite(values).all():
            raise not_finite()
        return values

    values = read(head.scores, head.score_columns)
    classes = values[:, : head.classes].argmax(axis=1)
    scores = values[np.arange(head.rows), classes]
    if head.softmax:
        peak = values.max(axis=1)
        scores = np.exp(scores - peak) / np.exp(values - peak[:, None]).sum(axis=1)
    if head.sigmoid:
        with np.errstate(over="ignore"):
            scores = 1 / (1 + np.exp(-scores))
    if head.class_ids:
        named = read(head.class_ids, 1)[:, 0]
        known = (named >= 0) & (named < head.classes) & (named == np.floor(named))
        classes = np.where(known, named, -1).astype(np.intp)
    if head.objectness:
        scores = scores * read(head.objectness, 1)[:, 0]
    return _corners(read(head.boxes, 4), head), scores, classes


def _corners(boxes: Tensor, head: Head) -> Tensor:
    scale = np.array(head.box_scale, np.float32)
    if head.expects_pixels and head.input_size:
        sampled = np.arange(SAMPLED_ROWS) * head.rows // SAMPLED_ROWS
        if _are_fractions(boxes[sampled, :2]).all():
            whole = np.array(head.input_size, np.float32)
            scale = np.where(_are_fractions(boxes)[:, None], whole, scale)
    if head.corners:
        low, high = np.hsplit(boxes, 2)
        return np.hstack([low * scale, np.maximum(low, high) * scale])
    centre, size = np.hsplit(boxes, 2)
    if head.grid is not None:
        centre = centre + head.grid[:, :2]
        size = np.exp(np.minimum(size, np.float32(MAX_LOG_SIZE)))
        scale = scale * head.grid[:, 2:]
    centre, half = centre * scale, np.maximum(size, 0) * scale / 2
    return np.hstack([centre - half, centre + half])


def _scaled_already(boxes: Tensor, head: Head) -> bool:
    if head.grid is None:
        return head.expects_fractions and not _are_fractions(boxes).all()
    # No cell sees that far, and no size has such a logarithm.
    centre, size = (part.max(axis=1) for part in np.hsplit(boxes, 2))
    return bool((np.minimum(centre, size) > MAX_LOG_SIZE).any())


def _are_fractions(boxes: Tensor) -> NDArray[np.bool_]:
    return np.asarray((np.abs(boxes) <= MAX_FRACTION).all(axis=1))


def _survivors(boxes: Tensor, classes: NDArray[np.intp], iou: float) -> list[int]:
    """Greedy NMS within each class, over boxes that are sorted best first."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    waiting: NDArray[np.intp] = np.arange(len(boxes))
    kept: list[int] = []
    while len(waiting) and len(kept) <= MAX_DETECTIONS:
        best, waiting = waiting[0], waiting[1:]
        kept.append(int(best))
        low = np.maximum(boxes[best, :2], boxes[waiting, :2])
        high = np.minimum(boxes[best, 2:], boxes[waiting, 2:])
        shared = np.maximum(high - low, 0).prod(axis=1)
        overlaps = shared > np.float32(iou) * (areas[best] + areas[waiting] - shared)
        waiting = waiting[~(overlaps & (classes[waiting] == classes[best]))]
    return kept
