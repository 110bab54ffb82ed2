"""Where a model's outputs hold its masks, and how NumPy reads them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.geometry import MapAxis, Placement
from amr_trt.core.instances import InstanceMasks
from amr_trt.core.results import Tensor, not_finite
from amr_trt.core.task import Tensors
from amr_trt.tasks.boxes.head import Columns

LOGIT_SCALE, MAX_LOGIT = 256, 32767  # A logit is kept as an int16.


@dataclass(frozen=True)
class InstanceHead:
    """A candidate's logits are the sum of `planes` prototypes, each times one of its `weights`.

    The prototypes have `size`, and cover the network's input. Sizes are width, height.
    """

    weights: Columns
    prototypes: str
    planes: int
    size: tuple[int, int]
    input_size: tuple[int, int]

    def factors(self, outputs: Tensors) -> tuple[Tensor, Tensor]:
        """Rows x planes, and planes x cells."""
        prototypes = outputs[self.prototypes].reshape(self.planes, -1)
        return self.weights.of(outputs)[:, : self.planes], prototypes

    def axes(self, at: Placement) -> list[MapAxis]:
        return at.map_axes(self.input_size, self.size)

    def decode(
        self, outputs: Tensors, rows: NDArray[np.intp], boxes: Tensor, at: Placement
    ) -> InstanceMasks:
        """Of those rows, which have these boxes in the image."""
        (weights, prototypes), (across, down) = self.factors(outputs), self.axes(at)
        low, step = np.array([[across.low, down.low], [across.step, down.step]], np.float32)
        # Every cell that a place in the box is read from.
        reach = np.stack([boxes[:, :2], np.ceil(boxes[:, 2:])])
        spans = np.floor((reach - low) / step - np.float32(0.5)).astype(np.int32)
        spans[1] += 1
        first, last = spans.clip(0, (across.cells - 1, down.cells - 1))
        logits = [np.zeros(0, np.float32)]
        for row, (x1, y1), (x2, y2) in zip(rows, first, last + 1, strict=True):
            cells = down.offsets[y1:y2, None] + across.offsets[x1:x2]
            with np.errstate(all="ignore"):
                logits.append(weights[row] @ prototypes[:, cells.ravel()])
        if not np.isfinite(values := np.concatenate(logits)).all():
            raise not_finite()
        starts = np.cumsum([len(patch) for patch in logits])[:-1]
        return InstanceMasks(
            np.rint(values * np.float64(LOGIT_SCALE)).clip(-MAX_LOGIT, MAX_LOGIT).astype(np.int16),
            np.column_stack([starts, last + 1 - first]).astype(np.int32),
            np.hstack([low + first * step, low + (last + 1) * step]).astype(np.float32),
            (at.image_width, at.image_height),
        )
