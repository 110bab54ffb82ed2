"""Where an image lands in the network's input, and the way back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

ROTATIONS = (0, 90, 180, 270)
RESIZE_MODES = ("letterbox", "letterbox_center", "stretch", "stretch_cubic")


class MapAxis(NamedTuple):
    """The cells of a network's map that lie under an image, along the image's x or its y.

    In the flattened map they are at `start`, and then `stride` apart. In the image the first
    begins at `low`, and each is `step` pixels long.
    """

    start: int
    stride: int
    cells: int
    low: float
    step: float

    @property
    def offsets(self) -> NDArray[np.intp]:
        return self.start + self.stride * np.arange(self.cells)


@dataclass(frozen=True)
class Placement:
    """The image is turned clockwise, resized to `width` x `height`, and put at `left`, `top`."""

    image_width: int
    image_height: int
    rotation: int
    left: int
    top: int
    width: int
    height: int
    cubic: bool = False  # Or else the resize is bilinear.

    @property
    def sideways(self) -> bool:
        """Whether the network's x runs along the image's y."""
        return self.rotation in (90, 270)

    @property
    def flips(self) -> tuple[bool, bool]:
        """Whether the image's x, and its y, run against the network axis that they lie along."""
        return self.rotation in (180, 270), self.rotation in (90, 180)

    def to_image(self, box_network: NDArray[np.float32]) -> NDArray[np.float32]:
        """N x 4 corners in the pixels of the image as it was sent, clipped to it."""
        return np.sort(self.points_to_image(box_network.reshape(-1, 2, 2)), axis=1).reshape(-1, 4)

    def points_to_image(self, points: NDArray[np.float32]) -> NDArray[np.float32]:
        """The same for points, whose last axis holds x and y."""
        within = points - np.array([self.left, self.top], np.float32)
        unit = np.clip(within / np.array([self.width, self.height], np.float32), 0, 1)
        if self.sideways:
            unit = unit[..., ::-1]
        size = np.array([self.image_width, self.image_height], np.float32)
        return np.asarray(np.where(self.flips, 1 - unit, unit) * size, np.float32)

    def map_axes(self, network_size: tuple[int, int], map_size: tuple[int, int]) -> list[MapAxis]:
        """For a map that covers the network's input, and is read between its cells' centres."""
        axes = []
        for axis, length in enumerate((self.image_width, self.image_height)):
            on = axis ^ self.sideways
            start, placed = (self.left, self.top)[on], (self.width, self.height)[on]
            cells, side, stride = map_size[on], network_size[on], (1, map_size[0])[on]
            first, end = start * cells // side, -(-(start + placed) * cells // side)
            step = side * length / (cells * placed)
            low = first * step - start * length / placed
            count = end - first
            if self.flips[axis]:
                first, stride, low = 1 - end, -stride, length - low - count * step
            axes.append(MapAxis(first * stride, stride, count, low, step))
        return axes

    def cells(
        self, network_size: tuple[int, int], map_size: tuple[int, int]
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """For a map that covers the network's input: the cell under the centre of each image
        column, and of each row, along the axis that it lies on. The same integers as in CUDA."""
        starts, placed = (self.left, self.top), (self.width, self.height)
        found = []
        for axis, length in enumerate((self.image_width, self.image_height)):
            on = axis ^ self.sideways
            twice = (2 * np.arange(length) + 1) * placed[on] + 2 * starts[on] * length
            cells = twice * map_size[on] // (2 * length * network_size[on])
            found.append(cells[::-1] if self.flips[axis] else cells)
        return found[0], found[1]

    def sampled_rows(self) -> NDArray[np.bool_]:
        """The image rows that the resize reads: the same integers as in CUDA."""
        rows, size = self.image_height, self.width if self.sideways else self.height
        first = np.maximum((2 * np.arange(size) + 1) * rows - size, 0) // (2 * size)
        taps = first[:, None] + ((-1, 0, 1, 2) if self.cubic else (0, 1))
        sampled = np.zeros(rows, np.bool_)
        sampled[taps.clip(0, rows - 1)] = True
        return sampled[::-1] if self.flips[1] else sampled


def turned_boxes(
    boxes: NDArray[np.float32], size: tuple[int, ...], rotation: int
) -> NDArray[np.float32]:
    """N x 4 corners in a picture of that width and height, once it is turned clockwise."""
    width, height = size
    for _ in range(rotation // 90):
        x1, y1, x2, y2 = boxes.T
        boxes, width, height = np.column_stack([height - y2, x1, height - y1, x2]), height, width
    return boxes


@lru_cache(maxsize=256)
def place(
    image_size: tuple[int, int], network_size: tuple[int, int], resize: str, rotation: int = 0
) -> Placement:
    """Sizes are width, height."""
    upright = image_size[::-1] if rotation in (90, 270) else image_size
    width, height = network_size
    if resize.startswith("letterbox"):
        # Each follows the rounding of the family that trains that way: YOLOX, then Ultralytics.
        whole = int if resize == "letterbox" else round
        if upright[0] * height >= upright[1] * width:
            height = max(whole(upright[1] * width / upright[0]), 1)
        else:
            width = max(whole(upright[0] * height / upright[1]), 1)
    left = top = 0
    if resize == "letterbox_center":
        left, top = (network_size[0] - width) // 2, (network_size[1] - height) // 2
    return Placement(*image_size, rotation, left, top, width, height, resize == "stretch_cubic")


def interpolated(
    cells: NDArray[np.float32], xs: ArrayLike, ys: ArrayLike, extent: Sequence[float]
) -> NDArray[np.float32]:
    """A map's values on a grid of places, bilinearly. `extent` is its x1, y1, x2, y2."""
    for at, low, high in zip((xs, ys), extent[:2], extent[2:], strict=True):
        cells, last = np.ascontiguousarray(cells.T), cells.shape[1] - 1
        place = ((np.asarray(at) - low) * (len(cells) / max(high - low, 1e-6)) - 0.5).clip(0, last)
        first = place.astype(np.intp)
        before, after = cells[first], cells[np.minimum(first + 1, last)]
        cells = before + (after - before) * (place - first).astype(np.float32)[:, None]
    return cells
