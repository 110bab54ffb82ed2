"""How tasks and sensors declare GPU work without importing CUDA. A back end compiles and runs it.

A slot's launches are captured once as a graph, which freezes their arguments. So what differs from
frame to frame is in the slot's frame block, which the kernels read.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from mmap import mmap
from pathlib import Path
from typing import Any, NamedTuple, Protocol, SupportsFloat

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.backend import Slot
from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.geometry import Placement
from amr_trt.core.image import Bytes, Image
from amr_trt.core.results import Detections, not_finite, unknown_class

BLOCK_THREADS = 256
UNKNOWN_CLASS = 2  # A bit by which a kernel spoils a frame, beside the 1 for NaN.
PLACEMENT_FIELDS = [
    (name, "i4")
    for name in (
        *("width", "height", "sideways", "flip_x", "flip_y"),
        *("left", "top", "placed_width", "placed_height"),
    )
]
# For `DecodeKernels.rehearse`.
EXAMPLE_FRAME = Frame(Image.from_array(np.zeros((1, 1, 3), np.uint8)), 2**60)
_C_TYPES = {
    "uint64": "unsigned long long",
    "int64": "long long",
    "bool": "bool",
    "uint8": "unsigned char",
    "int16": "short",
    "int32": "int",
    "float32": "float",
    "float64": "double",
}


class KernelSource(NamedTuple):
    """A CUDA file, and the C that goes before it."""

    file: Path
    declarations: str

    @classmethod
    def of(
        cls,
        file: Path,
        whole: Mapping[str, int],
        real: Mapping[str, SupportsFloat],
        structs: Mapping[str, np.dtype[Any]],
    ) -> "KernelSource":
        """With these constants, and a struct for each NumPy type."""
        lines = [f"#define {name} {int(value)}" for name, value in whole.items()]
        lines += [f"#define {name} ({float(value):.9e}f)" for name, value in real.items()]
        lines += [_struct(*struct) for struct in structs.items()]
        return cls(file, "\n".join(lines) + "\n")


class Launch(NamedTuple):
    """At least `threads` run, in blocks of `BLOCK_THREADS`. It takes addresses, and then ints."""

    source: KernelSource
    kernel: str
    threads: int
    arguments: tuple[int, ...]
    numbers: tuple[int, ...] = ()


class Download(NamedTuple):
    host: Bytes
    address: int


class Upload(NamedTuple):
    host: Bytes
    address: int


Work = Sequence[Launch | Download | Upload]


class KernelJob(Protocol):
    """GPU work that belongs to no model, on a stream of its own. It is for one thread at a time.

    The back end frees its memory as it closes.
    """

    def scratch(self, size: int) -> int:
        """The address of memory on the GPU, which holds anything."""

    def mapped(self, size: int) -> tuple[Bytes, int]:
        """Zeroed host memory, and its address on the GPU."""

    def write(self, address: int, content: Bytes) -> None: ...

    def load(self, work: Work) -> None:
        """In place of any earlier work."""

    def run(self) -> None:
        """All the work, once. It waits without the GIL."""


class KernelMemory(Protocol):
    """What a back end offers to one stage of one slot. It frees all of it with the slot."""

    copies_results: bool  # Whether small results are to be downloaded, and not written in place.
    payload_pointer: int  # Where the address of the frame's payload lies.

    def tensor(self, name: str) -> int:
        """The address of the model's input, or of an output."""

    def device(self, content: Bytes) -> int:
        """The address of a copy on the GPU."""

    def scratch(self, size: int) -> int:
        """The address of memory on the GPU, which holds anything."""

    def mapped(self, size: int) -> tuple[Bytes, int]:
        """Zeroed host memory, and its address on the GPU."""

    def lasting(self, size: int) -> tuple[mmap, int] | None:
        """As `mapped`, but the host keeps it after the slot is gone. None where CUDA cannot."""

    def frame_block(self, size: int) -> int:
        """The address of the stage's one frame block, which has at most that size."""

    def set_frame_block(self, content: bytes) -> None:
        """From `Kernels.prepare`. It is on the GPU before this frame's launches."""


class Kernels(ABC):
    """One stage's GPU work for one slot."""

    work: Work

    @abstractmethod
    def prepare(self, slot: Slot) -> None:
        """Before each frame's work. Most frames are like the last, and should cost no upload."""


class DecodeKernels(Kernels):
    @abstractmethod
    def read(self, slot: Slot) -> Detections:
        """Once the frame's work is done. The result must own its memory."""

    def rehearse(self) -> None:
        """While the GPU works. A core that has slept since the last frame has lost its caches,
        and a dry run of what follows `read` brings that code back at no cost in latency."""
        return None


class ImageMemory:
    """Mapped memory for a result of the image's size. It moves as it grows, so kernels must read
    its `address` from memory: a graph would freeze it as an argument."""

    host: Bytes
    address: int

    def __init__(self, memory: KernelMemory, pixel_bytes: int = 1, header_bytes: int = 0) -> None:
        self._memory, self._pixel_bytes, self._header_bytes = memory, pixel_bytes, header_bytes
        self._pixels = 0
        self.make_room(1920 * 1080)

    def make_room(self, pixels: int) -> None:
        """The old memory stays, as freeing it would stall the GPU."""
        if pixels > self._pixels:
            capacity = 1 << (pixels - 1).bit_length()
            size = self._header_bytes + capacity * self._pixel_bytes
            (self.host, self.address), self._pixels = self._memory.mapped(size), capacity

    def pixels(self, at: Placement, kind: type = np.uint8) -> NDArray[Any]:
        """A view, which the slot's next frame overwrites."""
        return np.ndarray((at.image_height, at.image_width), kind, self.host, self._header_bytes)


def placement_values(at: Placement) -> tuple[int, ...]:
    """For `PLACEMENT_FIELDS`."""
    return (
        *(at.image_width, at.image_height, at.sideways, *at.flips),
        *(at.left, at.top, at.width, at.height),
    )


def _struct(name: str, dtype: np.dtype[Any]) -> str:
    members = "".join(
        f" {_C_TYPES[dtype[field].base.name]} {field}"
        + "".join(f"[{length}]" for length in dtype[field].shape)
        + ";"
        for field in dtype.names or ()
    )
    return f'struct {name} {{{members} }};\nstatic_assert(sizeof({name}) == {dtype.itemsize}, "");'


def spoilt_frame(bits: int, classes: int) -> FrameError:
    return unknown_class(classes) if bits == UNKNOWN_CLASS else not_finite()
