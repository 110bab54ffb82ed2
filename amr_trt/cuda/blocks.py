"""The memory that Python and the kernels share. The C declarations are made from these types."""

from typing import Any

import numpy as np

from amr_trt.frames.encodings import Layout
from amr_trt.frames.frame import Image, chroma_step
from amr_trt.frames.geometry import Placement
from amr_trt.frames.results import MAX_CANDIDATES, MAX_DETECTIONS, Selection
from amr_trt.model.description import MAX_LOG_SIZE, Columns, Model

_C_TYPES = {"uint64": "unsigned long long", "int32": "int", "float32": "float"}
_GEOMETRY = (
    *("width", "height", "step", "chroma_step", "layout", "big_endian"),
    *("sideways", "flip_x", "flip_y", "left", "top", "placed_width", "placed_height"),
)

# A graph freezes its arguments, so what differs between frames is here. One byte for each class
# follows it, which says whether that class is wanted.
FRAME_BLOCK = np.dtype(
    [*((name, "i4") for name in _GEOMETRY), ("score", "f4"), ("iou", "f4")],
    align=True,
)
RESULT_BLOCK = np.dtype(
    [("count", "i4"), ("truncated", "i4"), ("not_finite", "i4"), ("rows", "f4", 6 * MAX_DETECTIONS)]
)
UNKNOWN_CLASS = 2  # A bit of `not_finite`, beside the 1 for NaN: either spoils the frame.


def scratch_block(rows: int) -> np.dtype[Any]:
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


def frame_block(image: Image, placement: Placement, selection: Selection, classes: int) -> bytes:
    fields = (
        *(image.width, image.height, image.step, chroma_step(image.width, image.step)),
        *(image.layout, image.big_endian, placement.sideways, *placement.flips),
        *(placement.left, placement.top, placement.width, placement.height),
        *(selection.score, selection.iou),
    )
    wanted = np.full(classes, selection.classes is None)
    wanted[list(selection.classes or ())] = True
    return np.array(fields, FRAME_BLOCK).tobytes() + wanted.tobytes()


def declarations(model: Model) -> str:
    """The C that goes before each kernel: what is fixed for this model, and the structs."""
    head, preprocess = model.head, model.preprocess

    def stride(columns: Columns | None) -> int:
        return columns.steps(model.outputs)[0] if columns else 0

    whole = {
        **{layout.name: layout.value for layout in Layout},
        "INPUT_WIDTH": model.input_size[0],
        "INPUT_HEIGHT": model.input_size[1],
        "PAD": preprocess.pad,
        "RED_FIRST": preprocess.channels == "rgb",
        "ROWS": head.rows,
        "CLASSES": head.classes,
        "BOXES_STRIDE": stride(head.boxes),
        "SCORES_STRIDE": stride(head.scores),
        "OBJECTNESS_STRIDE": stride(head.objectness),
        "CLASS_IDS_STRIDE": stride(head.class_ids),
        "BOXES_STEP": head.boxes.steps(model.outputs)[1],
        "SCORES_STEP": head.scores.steps(model.outputs)[1],
        "SCORE_COLUMNS": head.score_columns,
        "CORNERS": head.corners,
        "SIGMOID": head.sigmoid,
        "UNKNOWN_CLASS": UNKNOWN_CLASS,
        "GRID": head.grid is not None,
        "SOFTMAX": head.softmax,
        "NMS": head.nms,
        "MAX_CANDIDATES": MAX_CANDIDATES,
        "MAX_DETECTIONS": MAX_DETECTIONS,
    }
    real = {
        **{f"GAIN_{i}": value for i, value in enumerate(preprocess.gain)},
        **{f"OFFSET_{i}": value for i, value in enumerate(preprocess.offset)},
        "BOX_SCALE_X": head.box_scale[0],
        "BOX_SCALE_Y": head.box_scale[1],
        "MAX_LOG_SIZE": MAX_LOG_SIZE,
    }
    lines = [f"#define {name} {int(value)}" for name, value in whole.items()]
    lines += [f"#define {name} ({float(value):.9e}f)" for name, value in real.items()]
    lines += [
        _struct("FrameBlock", FRAME_BLOCK),
        _struct("ResultBlock", RESULT_BLOCK),
        _struct("Scratch", scratch_block(head.rows)),
    ]
    return "\n".join(lines) + "\n"


def _struct(name: str, dtype: np.dtype[Any]) -> str:
    members = "".join(
        f" {_C_TYPES[dtype[field].base.name]} {field}"
        + "".join(f"[{length}]" for length in dtype[field].shape)
        + ";"
        for field in dtype.names or ()
    )
    return f'struct {name} {{{members} }};\nstatic_assert(sizeof({name}) == {dtype.itemsize}, "");'
