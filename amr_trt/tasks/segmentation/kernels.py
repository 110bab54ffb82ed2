"""The memory and the launches of `masks.cu`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from amr_trt.core.backend import Slot
from amr_trt.core.geometry import Placement
from amr_trt.core.image import MAX_SIDE
from amr_trt.core.kernels import (
    BLOCK_THREADS,
    PLACEMENT_FIELDS,
    UNKNOWN_CLASS,
    DecodeKernels,
    ImageMemory,
    KernelMemory,
    KernelSource,
    Launch,
    placement_values,
    spoilt_frame,
)
from amr_trt.core.results import Detections, Mask
from amr_trt.tasks.segmentation.heads import MaskHead

_PAINT_THREADS = 128 * BLOCK_THREADS
_FRAME_BLOCK = np.dtype(PLACEMENT_FIELDS)
_MASK_OFFSET = 128  # The bits that spoil a frame come first, and the mask on a line of its own.


class MaskKernels(DecodeKernels):
    def __init__(
        self, heads: Sequence[MaskHead], input_size: tuple[int, int], memory: KernelMemory
    ) -> None:
        self._memory, self._masks = memory, [_MaskMemory(head, memory) for head in heads]
        self._placement: Placement | None = None
        block, work = memory.frame_block(_FRAME_BLOCK.itemsize), []
        for head, mask in zip(heads, self._masks, strict=True):
            source = mask_source(head, input_size)
            scratch = mask.scratch
            threads = max(math.prod(head.size), MAX_SIDE)
            work += [
                Launch(source, "classify", threads, (block, memory.tensor(head.tensor), scratch)),
                Launch(source, "paint", _PAINT_THREADS, (block, scratch, mask.pointer)),
            ]
        self.work = work

    def prepare(self, slot: Slot) -> None:
        at = slot.placement
        if at is not self._placement:
            for mask in self._masks:
                mask.make_room(at.image_width * at.image_height)
            self._memory.set_frame_block(np.array(placement_values(at), _FRAME_BLOCK).tobytes())
            self._placement = at

    def read(self, slot: Slot) -> Detections:
        return Detections.without_boxes(mask.read(slot.placement) for mask in self._masks)


class _MaskMemory:
    """A mask has the image's size, so it is behind a pointer that a graph does not freeze."""

    def __init__(self, head: MaskHead, memory: KernelMemory) -> None:
        self._name, self._labels = head.name, head.labels
        block = _scratch_block(head)
        self.scratch = memory.device(np.zeros(block.itemsize, np.uint8))
        fields: Any = block.fields
        self._on_gpu = tuple(self.scratch + fields[n][1] for n in ("columns", "rows", "classes"))
        pointer, self.pointer = memory.mapped(8)
        self._target = pointer.data.cast("Q")
        self._mask = ImageMemory(memory, header_bytes=_MASK_OFFSET)
        self._target[0] = self._mask.address

    def make_room(self, pixels: int) -> None:
        self._mask.make_room(pixels)
        self._target[0] = self._mask.address

    def read(self, at: Placement) -> Mask:
        if spoilt := int(self._mask.host[0]):
            raise spoilt_frame(spoilt, len(self._labels))
        return Mask(self._name, self._labels, self._mask.pixels(at).copy(), self._on_gpu)


def mask_source(head: MaskHead, input_size: tuple[int, int]) -> KernelSource:
    whole = {
        "INPUT_WIDTH": input_size[0],
        "INPUT_HEIGHT": input_size[1],
        "MAP_WIDTH": head.size[0],
        "MAP_HEIGHT": head.size[1],
        "PLANES": head.planes,
        "CLASSES": len(head.labels),
        "UNKNOWN_CLASS": UNKNOWN_CLASS,
        "MASK_OFFSET": _MASK_OFFSET,
    }
    structs = {"FrameBlock": _FRAME_BLOCK, "MaskScratch": _scratch_block(head)}
    return KernelSource.of(Path(__file__).with_name("masks.cu"), whole, {}, structs)


def _scratch_block(head: MaskHead) -> np.dtype[Any]:
    offsets = [(name, "i4", (MAX_SIDE,)) for name in ("columns", "rows")]
    cells = head.size[0] * head.size[1]
    return np.dtype([("spoilt", "i4"), *offsets, ("classes", "u1", (cells,))], align=True)
