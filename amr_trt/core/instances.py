"""A mask for each box, kept as coarse as the network gave it, and enlarged only on demand."""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from amr_trt.core.geometry import interpolated

MAX_INSTANCES = 255  # Their numbers fit a mono8 image.


@dataclass(slots=True, eq=False)
class InstanceMasks:
    """Each box has a patch of logits, which is positive on its object. Masks may overlap.

    A row of `patches` gives a patch's start in `logits`, its width and its height. A row of
    `extents` gives the x1, y1, x2, y2 that the patch covers, in the pixels of an image of
    `image_size` (width, height). `painted` is `numbered`'s answer where the GPU has given it, and
    may also show boxes that have since been cut from the end.
    """

    logits: NDArray[np.int16]
    patches: NDArray[np.int32]
    extents: NDArray[np.float32]
    image_size: tuple[int, int]
    painted: NDArray[np.uint8] | None = field(default=None, repr=False)
    painted_count: int = 0

    def __getitem__(self, rows: slice | ArrayLike) -> "InstanceMasks":
        kept = np.arange(len(self.patches))[rows]  # type: ignore[index]
        painted = self.painted if (kept == np.arange(len(kept))).all() else None
        return replace(
            self, patches=self.patches[kept], extents=self.extents[kept], painted=painted
        )

    def covers(self, row: int, xs: ArrayLike, ys: ArrayLike) -> NDArray[np.bool_]:
        """Whether that box's object is at each of a grid of places within the box.

        The answer has a row for each of `ys`. A pixel's centre is half past its number.
        """
        start, width, height = self.patches[row].tolist()
        patch = self.logits[start : start + width * height].reshape(height, width)
        return interpolated(patch.astype(np.float32), xs, ys, self.extents[row].tolist()) > 0

    def cropped(self, row: int, box: ArrayLike) -> tuple[tuple[slice, slice], NDArray[np.bool_]]:
        """The image's rows and columns that the box holds, and which of those are its object."""
        x1, y1, x2, y2 = np.ceil(box).clip(0, self.image_size * 2).astype(int).tolist()
        inside = self.covers(row, np.arange(x1, x2) + 0.5, np.arange(y1, y2) + 0.5)
        return (slice(y1, y2), slice(x1, x2)), inside

    def numbered(self, boxes: NDArray[np.float32]) -> NDArray[np.uint8]:
        """An image that holds 1 + the row of the best box whose mask covers a pixel, or else 0."""
        if self.painted is None:
            image = np.zeros(self.image_size[::-1], np.uint8)
            for row in reversed(range(len(boxes))):
                where, inside = self.cropped(row, boxes[row])
                np.copyto(image[where], row + 1, where=inside)
            return image
        if len(boxes) == self.painted_count:
            return self.painted
        return np.asarray(cv2.threshold(self.painted, len(boxes), 0, cv2.THRESH_TOZERO_INV)[1])
