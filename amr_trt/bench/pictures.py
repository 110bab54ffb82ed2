"""Real pictures for the benchmark and the demo."""

from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path
from typing import cast

import cv2
import numpy as np
from PIL import Image

from amr_trt.core.errors import UserError
from amr_trt.core.image import Bytes, check_size
from amr_trt.sources.files import Unreadable, read_frames

# Together they are larger than a CPU's cache, as a camera's frames would be.
_COUNT = 16
# In the public domain or CC0, and inside scikit-image's wheel.
_PHOTOGRAPHS = ("astronaut.png", "coffee.png", "chelsea.png", "camera.png")


def photographs() -> dict[str, Bytes]:
    try:
        import skimage
    except ModuleNotFoundError:
        raise UserError(
            "No pictures: give `--images`, or install scikit-image for its own."
        ) from None
    folder = Path(skimage.__file__).with_name("data")
    # By Pillow, since the libpng of an older OpenCV prints warnings about their colour profiles.
    rgb = {name: Image.open(folder / name).convert("RGB") for name in _PHOTOGRAPHS}
    return {name: np.asarray(picture)[..., ::-1].copy() for name, picture in rgb.items()}


def load_pictures(path: Path | None, size: tuple[int, int]) -> list[Bytes]:
    """The first few, stretched to `size`, and repeated if there are too few."""
    check_size(*size)
    pictures = [] if path else list(photographs().values())
    for frame in islice(read_frames(path), _COUNT) if path else ():
        if isinstance(frame, Unreadable):
            raise UserError(f"{frame.source}: {frame.reason}")
        pictures.append(frame.image.to_bgr())
    return stretched(islice(cycle(pictures), _COUNT), size)


def stretched(pictures: Iterable[Bytes], size: tuple[int, int]) -> list[Bytes]:
    return [cast(Bytes, cv2.resize(picture, size)) for picture in pictures]
