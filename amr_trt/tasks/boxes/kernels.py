"""The memory and the launches of `decode.cu`."""

from pathlib import Path
from typing import Any

import numpy as np

from amr_trt.core.backend import Slot
from amr_trt.core.kernels import (
    BLOCK_THREADS,
    EXAMPLE_FRAME,
    PLACEMENT_FIELDS,
    UNKNOWN_CLASS,
    DecodeKernels,
    Download,
    KernelMemory,
    KernelSource,
    Launch,
    placement_values,
    spoilt_frame,
)
from amr_trt.core.results import (
    MAX_CANDIDATES,
    MAX_DETECTIONS,
    Detections,
    Result,
    Selection,
    check_scores,
)
from amr_trt.core.task import Shapes
from amr_trt.tasks.boxes.head import (
    MAX_FRACTION,
    MAX_LOG_SIZE,
    SAMPLED_ROWS,
    Columns,
    Head,
    not_fractions,
)
from amr_trt.tasks.boxes.messages import pack

_WARP = 32
_NOT_FRACTIONS = 4  # Spoils a frame whose boxes are in pixels, where they should be from 0 to 1.
# Each class's threshold follows it. `score` is the lowest, and `rows` counts the rows in use.
_FRAME_BLOCK = np.dtype([*PLACEMENT_FIELDS, ("score", "f4"), ("iou", "f4"), ("rows", "i4")])
_RESULT_BLOCK = np.dtype(
    [("count", "i4"), ("truncated", "i4"), ("not_finite", "i4"), ("rows", "f4", 6 * MAX_DETECTIONS)]
)
# For kernels that read more about each detection: its row in the outputs, and its box in the image.
KEPT_BLOCK = np.dtype(
    [("count", "i4"), ("rows", "i4", MAX_DETECTIONS), ("boxes", "f4", 4 * MAX_DETECTIONS)]
)
_ROWS_OFFSET = _RESULT_BLOCK.itemsize - _RESULT_BLOCK["rows"].itemsize
_EXAMPLE_ROWS = np.zeros((4, 6), np.float32)


class BoxKernels(DecodeKernels):
    _extra_bytes = 0  # For a subclass's own data, at the end of the frame block.

    def __init__(self, head: Head, outputs: Shapes, memory: KernelMemory) -> None:
        def at(columns: Columns | None) -> int:
            if columns is None:
                return 0
            _, step = columns.steps(outputs)
            return self._tensor(columns.tensor) + 4 * columns.first * step

        self._head, self._memory = head, memory
        self._described: object = None
        size = _FRAME_BLOCK.itemsize + 4 * head.classes
        block = memory.frame_block(size + self._extra_bytes)
        self._block, self._kept = block, memory.device(np.zeros(KEPT_BLOCK.itemsize, np.uint8))
        self._extra_address = block + size
        grid = 0 if head.grid is None else memory.device(head.grid.ravel().view(np.uint8))
        scratch = memory.device(np.zeros(_scratch_block(head.rows).itemsize, np.uint8))
        host, result = memory.mapped(_RESULT_BLOCK.itemsize)
        self._counts = host[:_ROWS_OFFSET].view(np.int32)
        self._rows = host[_ROWS_OFFSET:].view(np.float32).reshape(-1, 6)
        if memory.copies_results:
            result = memory.device(host)
        columns = at(head.boxes), at(head.scores), at(head.objectness), at(head.class_ids)
        source = box_source(head, outputs)
        self.work = [
            Launch(source, "decode", head.rows * _WARP, (block, *columns, grid, scratch)),
            Launch(source, "rank_candidates", head.rows * _WARP, (scratch,)),
            Launch(source, "select_best", BLOCK_THREADS, (block, scratch, result, self._kept)),
            *([Download(host, result)] if memory.copies_results else []),
        ]

    def prepare(self, slot: Slot) -> None:
        selection = slot.selection
        if (facts := (slot.placement, selection)) != self._described:
            rows, extra = self._rows_and_extra(selection)
            limits = selection.lowest_score, selection.iou, rows
            fields = np.array((*placement_values(slot.placement), *limits), _FRAME_BLOCK)
            thresholds = selection.by_number(self._head.classes)
            self._memory.set_frame_block(fields.tobytes() + thresholds.tobytes() + extra)
            self._described = facts

    def _tensor(self, name: str) -> int:
        return self._memory.tensor(name)

    def _rows_and_extra(self, selection: Selection) -> tuple[int, bytes]:
        return self._head.rows, b""

    def read(self, slot: Slot) -> Detections:
        count, truncated, spoilt = self._counts.tolist()
        if not spoilt:
            return Detections(self._rows[:count].copy(), bool(truncated))
        if spoilt == _NOT_FRACTIONS:
            raise not_fractions()
        raise spoilt_frame(spoilt, self._head.classes)

    def rehearse(self) -> None:
        found = Detections(_EXAMPLE_ROWS[: len(self._counts.tolist())].copy())
        check_scores(found)
        pack(Result(EXAMPLE_FRAME, "", "", ("example",), found))


def box_source(head: Head, outputs: Shapes) -> KernelSource:
    def stride(columns: Columns | None) -> int:
        return columns.steps(outputs)[0] if columns else 0

    width, height = head.input_size or (0, 0)
    whole = {
        "INPUT_WIDTH": width,
        "INPUT_HEIGHT": height,
        "ROWS": head.rows,
        "CLASSES": head.classes,
        "BOXES_STRIDE": stride(head.boxes),
        "SCORES_STRIDE": stride(head.scores),
        "OBJECTNESS_STRIDE": stride(head.objectness),
        "CLASS_IDS_STRIDE": stride(head.class_ids),
        "BOXES_STEP": head.boxes.steps(outputs)[1],
        "SCORES_STEP": head.scores.steps(outputs)[1],
        "SCORE_COLUMNS": head.score_columns,
        "CORNERS": head.corners,
        "SIGMOID": head.sigmoid,
        "GRID": head.grid is not None,
        "SOFTMAX": head.softmax,
        "NMS": head.nms,
        "EXPECTS_PIXELS": head.expects_pixels,
        "EXPECTS_FRACTIONS": head.expects_fractions,
        "SAMPLED_ROWS": SAMPLED_ROWS,
        "UNKNOWN_CLASS": UNKNOWN_CLASS,
        "NOT_FRACTIONS": _NOT_FRACTIONS,
        "MAX_CANDIDATES": MAX_CANDIDATES,
        "MAX_DETECTIONS": MAX_DETECTIONS,
    }
    real = {
        "BOX_SCALE_X": head.box_scale[0],
        "BOX_SCALE_Y": head.box_scale[1],
        "MAX_LOG_SIZE": MAX_LOG_SIZE,
        "MAX_FRACTION": MAX_FRACTION,
    }
    structs = {
        "FrameBlock": _FRAME_BLOCK,
        "ResultBlock": _RESULT_BLOCK,
        "Kept": KEPT_BLOCK,
        "Scratch": _scratch_block(head.rows),
    }
    return KernelSource.of(Path(__file__).with_name("decode.cu"), whole, real, structs)


def _scratch_block(rows: int) -> np.dtype[Any]:
    return np.dtype(
        [
            ("count", "i4"),
            ("not_finite", "i4"),
            ("keys", "u8", (rows,)),
            ("boxes", "f4", (4 * rows,)),
            ("scores", "f4", (rows,)),
            ("labels", "i4", (rows,)),
            ("order", "i4", (MAX_CANDIDATES,)),
        ],
        align=True,
    )
