"""An image to a network input, with OpenCV."""

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.frames.colour import to_bgr
from amr_trt.frames.frame import Image
from amr_trt.frames.geometry import Placement
from amr_trt.model.description import Preprocess


def preprocess(
    image: Image, placement: Placement, settings: Preprocess, out: NDArray[np.float32]
) -> None:
    """Fill `out`, which is 1 x 3 x height x width."""
    upright = np.rot90(to_bgr(image), -placement.rotation // 90)
    canvas = np.full((*out.shape[2:], 3), settings.pad, np.uint8)
    top, left, width, height = placement.top, placement.left, placement.width, placement.height
    canvas[top : top + height, left : left + width] = cv2.resize(upright, (width, height))
    planes = canvas.transpose(2, 0, 1)[:: -1 if settings.channels == "rgb" else 1]
    np.multiply(planes, settings.gain[:, None, None], out=out[0])
    out[0] += settings.offset[:, None, None]
