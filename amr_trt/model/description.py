"""A model as data, which both back ends read."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.frames.errors import FrameError, UserError, suggest
from amr_trt.frames.results import Selection

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Preprocess:
    """A network value is (pixel * scale - mean) / std, in `channels` order. `pad` is a pixel."""

    resize: str
    channels: str
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    pad: int = 114

    @property
    def gain(self) -> NDArray[np.float32]:
        return np.array([self.scale / std for std in self.std], np.float32)

    @property
    def offset(self) -> NDArray[np.float32]:
        return np.array([-m / s for m, s in zip(self.mean, self.std, strict=True)], np.float32)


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


@dataclass(frozen=True)
class MaskHead:
    """An output that covers the network's input, with a plane of scores for each class. A lone
    plane holds the classes' numbers instead. `size` is width, height."""

    tensor: str
    labels: tuple[str, ...]
    planes: int
    size: tuple[int, int]


def unknown_class(classes: int) -> FrameError:
    return FrameError(
        f"the model gave a class that is not a whole number below {classes}, so this frame has no "
        "result. Check the manifest's `family`, and that `labels` names every class."
    )


def not_fractions() -> FrameError:
    """Scaled once more, such boxes would miss the picture, or cover all of it."""
    return FrameError(
        "the model gave a box in pixels, where its family has boxes from 0 to 1 or in cells, so "
        "this frame has no result. Check the manifest's `family`: a YOLOX that decodes its boxes "
        "is `yolox_decoded`."
    )


MAX_LOG_SIZE = 20.0  # Far larger than any image, and its exponential squared still fits float32.
# Some exports divide their boxes by the input's size, and only the values show it. A box is read
# so if none of its numbers is over MAX_FRACTION, nor the position of any of SAMPLED_ROWS rows from
# all through the output. In pixels, that would be a network that only ever looks at one corner.
MAX_FRACTION, SAMPLED_ROWS = 2.0, 32


@dataclass(frozen=True)
class EngineFacts:
    """What a built engine says of itself. `input_size` is width, height."""

    input_name: str
    input_size: tuple[int, int]
    outputs: Shapes
    metadata: Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Model:
    """`file_sha256` is of the user's file, and `sha256` also covers any files that hold its
    weights. `graph_sha256` is of the static graph that runs.

    With an `engine_path`, the user's file is a built engine, and there is no graph to read.
    A detector has a `box_head` and `labels`, and a segmentation model has `masks`.
    """

    name: str
    family: str
    sha256: str
    graph_sha256: str
    read_graph: Callable[[], bytes]
    input_name: str
    input_size: tuple[int, int]
    outputs: Shapes
    preprocess: Preprocess
    box_head: Head | None
    labels: tuple[str, ...]
    quantized: bool = False
    accuracy: Mapping[str, Any] = field(default_factory=dict)
    engine_path: Path | None = None
    masks: tuple[MaskHead, ...] = ()
    downloads: Mapping[Path, Path] = field(default_factory=dict)  # By their place in a cache.
    manifest_sha256: str = ""
    size_bytes: int = 0  # Of the user's files.
    file_sha256: str = ""

    def require_boxes(self) -> Head:
        if self.box_head is None:
            raise UserError(f"{self.name} gives masks, and this works on boxes. Give a detector.")
        return self.box_head

    @property
    def head(self) -> Head:
        return self.require_boxes()

    @property
    def tensors(self) -> Shapes:
        width, height = self.input_size
        return {self.input_name: (1, 3, height, width), **self.outputs}

    def select(self, score: float, iou: float, classes: Iterable[str] = ()) -> Selection:
        """A selection by class names, where none means all. Masks always hold every class."""
        wanted = {name for name in classes if name and not self.masks}
        for name in sorted(wanted.difference(self.labels)):
            raise UserError(
                f"`classes` names `{name}`, which {self.name} does not detect. "
                + suggest(name, self.labels)
            )
        chosen = frozenset(i for i, label in enumerate(self.labels) if label in wanted)
        return Selection(score, iou, chosen or None)
