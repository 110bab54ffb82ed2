"""Where a model's output holds its keypoints, and what they are called."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.results import Tensor
from amr_trt.core.task import Tensors
from amr_trt.tasks.boxes.head import MAX_FRACTION, Columns

_PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO17 = ("nose", *(f"{side}_{part}" for part in _PAIRED for side in ("left", "right")))
SEEN = 0.5  # Below this confidence, a keypoint's place is a guess.


@dataclass(frozen=True)
class PoseHead:
    """Each keypoint has 2 or 3 `numbers`: x and y in the network's pixels, and a confidence.

    An export that divides its boxes by `input_size` does so with its keypoints too.
    """

    columns: Columns
    count: int
    numbers: int
    input_size: tuple[int, int]

    def of(self, outputs: Tensors, rows: NDArray[np.intp] | list[int]) -> Tensor:
        """Rows x keypoints x 3. A model that gives no confidence is sure."""
        given = self.columns.of(outputs)[rows, : self.count * self.numbers]
        points = np.ones((len(rows), self.count, 3), np.float32)
        points[..., : self.numbers] = given.reshape(len(rows), self.count, self.numbers)
        boxes = replace(self.columns, first=0).of(outputs)[rows, :4]
        points[(np.abs(boxes) <= MAX_FRACTION).all(axis=1), :, :2] *= self.input_size
        return points
