"""How far boxes overlap."""

import numpy as np

from amr_trt.replay.matches import Rows


def overlaps(first: Rows, second: Rows) -> Rows:
    """The IoU of each detection of `first` with each of `second`; 0 where their classes differ."""
    a, b = first[:, None], second[None]
    sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
    shared = np.maximum(sides, 0).prod(axis=2)
    areas = (a[..., 2:4] - a[..., :2]).prod(axis=2) + (b[..., 2:4] - b[..., :2]).prod(axis=2)
    iou: Rows = shared / np.maximum(areas - shared, 1e-9) * (a[..., 5] == b[..., 5])
    return iou
