"""A picture as a network's input, with OpenCV and with `preprocess.cu`."""

import math
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.backend import SMALLEST_BUFFER, Slot
from amr_trt.core.child import run_child
from amr_trt.core.encodings import BAYER, TWO_PLANES, Layout
from amr_trt.core.errors import UserError
from amr_trt.core.geometry import Placement, place
from amr_trt.core.image import Bytes, Image
from amr_trt.core.kernels import (
    BLOCK_THREADS,
    PLACEMENT_FIELDS,
    KernelMemory,
    Kernels,
    KernelSource,
    Launch,
    placement_values,
)
from amr_trt.core.results import Tensor
from amr_trt.core.sensor import CameraConfig, ModelInput
from amr_trt.sensors.camera.sensor import CameraSensor

_EXAMPLE_SIZE = 1280, 720
_TURNS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}
# Enough to fill PCIe. More would only wait for memory, and slow the frame that is in the engine.
_FETCH_THREADS = 32 * BLOCK_THREADS
_PIXEL_FIELDS = ("step", "chroma_step", "layout", "wide", "big_endian", "white", "rows", "skew")
_FRAME_BLOCK = np.dtype(
    [("copy", "u8"), *PLACEMENT_FIELDS, *((name, "i4") for name in _PIXEL_FIELDS)], align=True
)
_ROWS_FOR_EACH = (
    12  # Of the input's rows: up to four, each with its Bayer neighbours or its chroma.
)
_SPARE_BYTES = 256  # The copy is as far from a line's start as the payload is.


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


class PictureInput(ModelInput):
    """`size` is width, height."""

    sensor = CameraSensor

    def __init__(self, name: str, size: tuple[int, int], preprocess: Preprocess) -> None:
        super().__init__(name, (1, 3, size[1], size[0]))
        self.size, self.preprocess = size, preprocess

    @property
    def geometry(self) -> object:
        return self.size, self.preprocess.resize

    def placement(self, payload: Image, config: CameraConfig) -> Placement:
        size = payload.width, payload.height
        return place(size, self.size, self.preprocess.resize, config.turn_deg)

    def fill(self, payload: Image, placement: Placement, tensor: Tensor) -> None:
        settings = self.preprocess
        bgr, turn = payload.to_bgr(), _TURNS.get(placement.rotation)
        upright = bgr if turn is None else cv2.rotate(bgr, turn)
        canvas = np.full((*self.shape[2:], 3), settings.pad, np.uint8)
        top, left, width, height = placement.top, placement.left, placement.width, placement.height
        resize = _cubic if placement.cubic else cv2.resize
        canvas[top : top + height, left : left + width] = resize(upright, (width, height))
        planes = canvas.transpose(2, 0, 1)[:: -1 if settings.channels == "rgb" else 1]
        np.multiply(planes, settings.gain[:, None, None], out=tensor[0])
        tensor[0] += settings.offset[:, None, None]

    def kernels(self, memory: KernelMemory) -> Kernels:
        return _PictureKernels(self, memory)

    @property
    def kernel_source(self) -> KernelSource:
        settings = self.preprocess
        whole = {
            "INPUT_WIDTH": self.size[0],
            "INPUT_HEIGHT": self.size[1],
            **{layout.name: layout.value for layout in Layout if not layout.is_wide},
            "PAD": settings.pad,
            "CUBIC": place(self.size, self.size, settings.resize).cubic,
            "RED_FIRST": settings.channels == "rgb",
        }
        real = {
            **{f"GAIN_{i}": value for i, value in enumerate(settings.gain)},
            **{f"OFFSET_{i}": value for i, value in enumerate(settings.offset)},
        }
        file = Path(__file__).with_name("preprocess.cu")
        return KernelSource.of(file, whole, real, {"FrameBlock": _FRAME_BLOCK})

    def describe(self) -> dict[str, Any]:
        return {
            "input_size": dict(zip(("width", "height"), self.size, strict=True)),
            "preprocess": asdict(self.preprocess),
        }

    def examples(self) -> list[Tensor]:
        """People at two sizes, and in dim and glaring light, where FP16 most often overflows."""
        sheets, (width, height) = portraits(_EXAMPLE_SIZE), _EXAMPLE_SIZE
        near = sheets[7][: height // 2, : width // 2]
        tensors = []
        for picture in (sheets[0], near, sheets[2] // 3, cv2.add(sheets[5], sheets[5])):
            image = Image.from_array(cast(Bytes, picture))
            tensors.append(np.empty(self.shape, np.float32))
            self.fill(image, self.placement(image, CameraConfig()), tensors[-1])
        return tensors


class _PictureKernels(Kernels):
    def __init__(self, picture: PictureInput, memory: KernelMemory) -> None:
        self._memory = memory
        self._described: object = None
        self._capacity, self._copy = SMALLEST_BUFFER, memory.scratch(SMALLEST_BUFFER + _SPARE_BYTES)
        block = memory.frame_block(_FRAME_BLOCK.itemsize + 4 * _ROWS_FOR_EACH * max(picture.size))
        source, tensor = picture.kernel_source, memory.tensor(picture.name)
        self.work = [
            Launch(source, "fetch", _FETCH_THREADS, (block, memory.payload_pointer)),
            Launch(source, "preprocess", math.prod(picture.size), (block, tensor)),
        ]

    def prepare(self, slot: Slot) -> None:
        image = slot.payload
        facts = image.step, image.layout, image.big_endian, image.bit_depth, slot.placement
        if facts != self._described:
            starts = row_starts(slot.placement, image.layout, image.step, image.chroma_step)
            if (size := int(starts[-1]) + image.step) > self._capacity:
                capacity = 1 << (size - 1).bit_length()  # The old stays: freeing stalls the GPU.
                self._capacity, self._copy = capacity, self._memory.scratch(capacity + _SPARE_BYTES)
            fields = (
                *(self._copy, *placement_values(slot.placement)),
                *(image.step, image.chroma_step, image.layout.narrow, image.layout.is_wide),
                *(image.big_endian, image.white, len(starts), 0),
            )
            block = np.array(fields, _FRAME_BLOCK).tobytes()
            self._memory.set_frame_block(block + starts.tobytes())
            self._described = facts


def _cubic(picture: Bytes, size: tuple[int, int]) -> Bytes:
    """With Pillow's kernel, and no antialiasing. OpenCV's kernel is sharper, and moves scores."""
    values: Any = picture
    for placed in size[::-1]:  # Down the rows, and then down the rows of the transposed picture.
        length, steps = len(values), np.arange(-1, 3)[:, None]
        near, rest = np.divmod((2 * np.arange(placed) + 1) * length - placed, 2 * placed)
        d = np.abs(rest / (2 * placed) - steps).astype(np.float32)
        weights = np.where(d <= 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)
        taps = zip(weights[..., None, None], (near + steps).clip(0, length - 1), strict=True)
        values = np.swapaxes(sum(weight * values[rows] for weight, rows in taps), 0, 1)
    return cast(Bytes, np.rint(values).clip(0, 255).astype(np.uint8))


@lru_cache(maxsize=64)
def row_starts(at: Placement, layout: Layout, step: int, chroma_step: int) -> NDArray[np.int32]:
    """The offsets, in order, of runs of `step` bytes that hold all that the resize reads."""
    rows, height = np.flatnonzero(at.sampled_rows()), at.image_height
    if layout in BAYER:
        rows = rows.clip(1, height - 2) + np.array([[-1], [0], [1]])
    starts: list[NDArray[np.intp]] = [rows.ravel() * step]
    if layout in TWO_PLANES:
        chroma = height * step + (rows if layout is Layout.NV24 else rows // 2) * chroma_step
        starts += [chroma, chroma + chroma_step - step]
    return np.unique(np.concatenate(starts)).astype(np.int32)


def portraits(size: tuple[int, int]) -> list[Bytes]:
    """Seven people in eight places, from a photograph in the public domain that Matplotlib has.

    Unlike scikit-image, that is on every robot.
    """
    if not (path := run_child("finding the photograph", _photograph)).exists():
        raise UserError(f"Matplotlib's photograph is missing from {path}. Install it again.")
    portrait = cv2.imread(str(path))
    framed = np.pad(portrait, ((60, 60), (60, 60), (0, 0)), constant_values=200)
    pictures = []
    for gap in range(8):
        tiles = [np.full_like(framed, 200) if place == gap else framed for place in range(8)]
        sheet = np.vstack([np.hstack(tiles[:4]), np.hstack(tiles[4:])[:, ::-1]])
        pictures.append(cast(Bytes, cv2.resize(sheet, size)))
    return pictures


def _photograph() -> Path:
    """For a child. Matplotlib is large, and its import leaves its callers' locals in a cycle."""
    from matplotlib import get_data_path

    return Path(get_data_path(), "sample_data/grace_hopper.jpg")
