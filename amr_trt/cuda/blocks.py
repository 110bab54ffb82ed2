"""The memory that Python and the kernels share. The C declarations are made from these types."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import numpy as np

from amr_trt.frames.encodings import Layout
from amr_trt.frames.errors import FrameError
from amr_trt.frames.frame import MAX_SIDE, Image
from amr_trt.frames.geometry import Placement
from amr_trt.frames.results import MAX_CANDIDATES, MAX_DETECTIONS, Selection, not_finite
from amr_trt.model.description import (
    MAX_FRACTION,
    MAX_LOG_SIZE,
    SAMPLED_ROWS,
    Columns,
    MaskHead,
    Model,
    not_fractions,
    unknown_class,
)

_C_TYPES = {
    "uint64": "unsigned long long",
    "uint8": "unsigned char",
    "int32": "int",
    "float32": "float",
}
_GEOMETRY = (
    *("width", "height", "step", "chroma_step", "layout", "wide", "big_endian", "white"),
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
NOT_FRACTIONS = 4  # Another, for boxes in pixels where they should be from 0 to 1.
MASK_OFFSET = 128  # Those bits come before a mask, which then starts on a line of its own.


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


def mask_scratch_block(head: MaskHead) -> np.dtype[Any]:
    offsets = [(name, "i4", (MAX_SIDE,)) for name in ("columns", "rows")]
    cells = head.size[0] * head.size[1]
    return np.dtype([("spoilt", "i4"), *offsets, ("classes", "u1", (cells,))], align=True)


def spoilt_frame(bits: int, classes: int) -> FrameError:
    if bits == NOT_FRACTIONS:
        return not_fractions()
    return unknown_class(classes) if bits == UNKNOWN_CLASS else not_finite()


def frame_block(image: Image, placement: Placement, selection: Selection, classes: int) -> bytes:
    fields = (
        *(image.width, image.height, image.step, image.chroma_step),
        *(image.layout.narrow, image.layout.is_wide, image.big_endian, image.white),
        *(placement.sideways, *placement.flips),
        *(placement.left, placement.top, placement.width, placement.height),
        *(selection.score, selection.iou),
    )
    wanted = np.full(classes, selection.classes is None)
    wanted[list(selection.classes or ())] = True
    return np.array(fields, FRAME_BLOCK).tobytes() + wanted.tobytes()


def kernel_sources(model: Model) -> dict[str, tuple[str, str]]:
    """Each module's file, and the C that goes before it: this model's constants, and structs."""
    sources = {"preprocess": ("preprocess.cu", _for_preprocess(model))}
    if model.box_head:
        sources["postprocess"] = "postprocess.cu", _for_boxes(model)
    for head in model.masks:
        sources[f"masks {head.tensor}"] = "masks.cu", _for_mask(model, head)
    return sources


def _for_preprocess(model: Model) -> str:
    preprocess = model.preprocess
    whole = {
        **{layout.name: layout.value for layout in Layout if not layout.is_wide},
        "PAD": preprocess.pad,
        "RED_FIRST": preprocess.channels == "rgb",
    }
    real = {
        **{f"GAIN_{i}": value for i, value in enumerate(preprocess.gain)},
        **{f"OFFSET_{i}": value for i, value in enumerate(preprocess.offset)},
    }
    return _declarations(model, whole, real, {})


def _for_boxes(model: Model) -> str:
    head = model.head

    def stride(columns: Columns | None) -> int:
        return columns.steps(model.outputs)[0] if columns else 0

    whole = {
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
        "GRID": head.grid is not None,
        "SOFTMAX": head.softmax,
        "NMS": head.nms,
        "EXPECTS_PIXELS": head.expects_pixels,
        "EXPECTS_FRACTIONS": head.expects_fractions,
        "SAMPLED_ROWS": SAMPLED_ROWS,
        "NOT_FRACTIONS": NOT_FRACTIONS,
        "MAX_CANDIDATES": MAX_CANDIDATES,
        "MAX_DETECTIONS": MAX_DETECTIONS,
    }
    real = {
        "BOX_SCALE_X": head.box_scale[0],
        "BOX_SCALE_Y": head.box_scale[1],
        "MAX_LOG_SIZE": MAX_LOG_SIZE,
        "MAX_FRACTION": MAX_FRACTION,
    }
    structs = {"ResultBlock": RESULT_BLOCK, "Scratch": scratch_block(head.rows)}
    return _declarations(model, whole, real, structs)


def _for_mask(model: Model, head: MaskHead) -> str:
    whole = {
        "MAP_WIDTH": head.size[0],
        "MAP_HEIGHT": head.size[1],
        "PLANES": head.planes,
        "CLASSES": len(head.labels),
        "MASK_OFFSET": MASK_OFFSET,
    }
    return _declarations(model, whole, {}, {"MaskScratch": mask_scratch_block(head)})


def _declarations(
    model: Model,
    whole: Mapping[str, int],
    real: Mapping[str, SupportsFloat],
    structs: Mapping[str, np.dtype[Any]],
) -> str:
    width, height = model.input_size
    whole = {"INPUT_WIDTH": width, "INPUT_HEIGHT": height, "UNKNOWN_CLASS": UNKNOWN_CLASS, **whole}
    lines = [f"#define {name} {int(value)}" for name, value in whole.items()]
    lines += [f"#define {name} ({float(value):.9e}f)" for name, value in real.items()]
    lines += [_struct(*struct) for struct in {"FrameBlock": FRAME_BLOCK, **structs}.items()]
    return "\n".join(lines) + "\n"


def _struct(name: str, dtype: np.dtype[Any]) -> str:
    members = "".join(
        f" {_C_TYPES[dtype[field].base.name]} {field}"
        + "".join(f"[{length}]" for length in dtype[field].shape)
        + ";"
        for field in dtype.names or ()
    )
    return f'struct {name} {{{members} }};\nstatic_assert(sizeof({name}) == {dtype.itemsize}, "");'
