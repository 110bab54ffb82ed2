"""Where a detector's outputs hold boxes and scores. Both back ends decode from this."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.errors import FrameError
from amr_trt.core.task import Shapes

MAX_LOG_SIZE = 20.0  # Far larger than any image, and its exponential squared still fits float32.
# Some exports divide their boxes by the input's size, and only the values show it. A box is read
# so if none of its numbers is over MAX_FRACTION, nor the position of any of SAMPLED_ROWS rows from
# all through the output. In pixels, that would be a network that only ever looks at one corner.
MAX_FRACTION, SAMPLED_ROWS = 2.0, 32


@dataclass(frozen=True)
class Columns:
    """Part of an output that has one row per candidate: its columns from `first` on.

    The output is 1 x rows x columns, or 1 x rows, or, if `transposed`, 1 x columns x rows.
    """

    tensor: str
    first: int = 0
    transposed: bool = False

    def of(self, outputs: Mapping[str, NDArray[np.float32]]) -> NDArray[np.float32]:
        """A view, rows x columns."""
        table: NDArray[np.float32] = outputs[self.tensor][0]
        table = table.T if self.transposed else table.reshape(len(table), -1)
        return table[:, self.first :]

    def steps(self, outputs: Shapes) -> tuple[int, int]:
        """How many values on the next row is, and the next column."""
        inner = math.prod(outputs[self.tensor][2:])
        return (1, inner) if self.transposed else (inner, 1)


@dataclass(frozen=True, eq=False)
class Head:
    """How outputs become candidates. Each row gives its best class.

    Boxes are centre x, centre y, width, height, or `corners`, times `box_scale`. With a `grid`
    (cell x, cell y and stride for each row), centres are relative to the cell and sizes are
    logarithms. With `sigmoid` the scores are logits; with `softmax` too, followed by one for the
    background. With `class_ids`, a row names its class, and has just the one score.
    `input_size` is filled in as the model loads.
    """

    rows: int
    classes: int
    boxes: Columns
    scores: Columns
    objectness: Columns | None = None
    grid: NDArray[np.float32] | None = None
    box_scale: tuple[float, float] = (1.0, 1.0)
    softmax: bool = False
    nms: bool = True
    sigmoid: bool = False
    corners: bool = False
    class_ids: Columns | None = None
    input_size: tuple[int, int] | None = None

    @property
    def score_columns(self) -> int:
        return 1 if self.class_ids else self.classes + self.softmax

    @property
    def expects_pixels(self) -> bool:
        return self.grid is None and tuple(self.box_scale) == (1, 1)

    @property
    def expects_fractions(self) -> bool:
        return self.grid is None and tuple(self.box_scale) == self.input_size


def not_fractions() -> FrameError:
    """Scaled once more, such boxes would miss the picture, or cover all of it."""
    return FrameError(
        "the model gave a box in pixels, where its family has boxes from 0 to 1 or in cells, so "
        "this frame has no result. Check the manifest's `family`: a YOLOX that decodes its boxes "
        "is `yolox_decoded`."
    )


def flaw(head: Head, outputs: Shapes) -> str | None:
    """The kernels trust a head, and would read past a tensor's end for a wrong one."""
    if not all(isinstance(n, (int, np.integer)) for n in (head.rows, head.classes)):
        return "`rows` and `classes` must be whole numbers"
    if head.rows < 1 or head.classes < 0:
        return "`rows` and `classes` must be positive"
    parts = {
        "boxes": (head.boxes, 4),
        "scores": (head.scores, head.score_columns),
        "objectness": (head.objectness, 1),
        "class_ids": (head.class_ids, 1),
    }
    for part, (columns, count) in parts.items():
        if columns is None:
            continue
        shape = outputs.get(columns.tensor, ())
        if len(shape) == 2 and not columns.transposed:
            shape = (*shape, 1)
        if len(shape) != 3 or shape[0] != 1:
            return f"`{part}` names `{columns.tensor}`, which is no output with a row per candidate"
        rows, width = shape[:0:-1] if columns.transposed else shape[1:]
        if rows != head.rows or not 0 <= columns.first <= width - count:
            return (
                f"`{part}` needs {head.rows} rows and {count} columns from {columns.first} on, "
                f"but `{columns.tensor}` has {rows} rows of {width}"
            )
    if head.softmax and (head.sigmoid or head.class_ids):
        return "`softmax` goes with neither `sigmoid` nor `class_ids`"
    if len(head.box_scale) != 2 or not all(0 < scale < np.inf for scale in head.box_scale):
        return "`box_scale` must be two positive numbers"
    if head.grid is not None:
        if head.corners:
            return "`grid` does not go with `corners`"
        if head.grid.shape != (head.rows, 3) or head.grid.dtype != np.float32:
            return f"`grid` must be {head.rows} x 3 float32"
    return None
