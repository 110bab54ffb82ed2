"""One frame's memory on the GPU."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from amr_trt.cuda.blocks import FRAME_BLOCK, RESULT_BLOCK, frame_block, scratch_block, spoilt_frame
from amr_trt.cuda.device import Device
from amr_trt.cuda.masks import MaskMemory
from amr_trt.cuda.memory import Arena, PinnedBuffer
from amr_trt.cuda.streams import Event, Stream
from amr_trt.frames.backend import Slot
from amr_trt.frames.results import Detections, checked_rows
from amr_trt.model.description import Model

_ROWS_OFFSET = RESULT_BLOCK.itemsize - RESULT_BLOCK["rows"].itemsize
# A stage's name, what enqueues it, where, and the event that marks its end.
Step = tuple[str, Callable[[Stream], None], Stream, Event]


class GpuSlot(Slot):
    buffer: PinnedBuffer

    def __init__(
        self, device: Device, model: Model, arena: Arena, stream: Stream, copy_result: bool
    ) -> None:
        self._device = device
        self._shapes, self._classes = model.tensors, len(model.labels)
        self.addresses = {
            name: arena.filled(np.zeros(4 * math.prod(shape), np.uint8), stream)
            for name, shape in self._shapes.items()
        }
        self._host_block, _ = arena.pinned(FRAME_BLOCK.itemsize + self._classes)
        self.block = arena.device(self._host_block.size)
        self._described: object = None
        pointer, self.pixels_pointer = arena.pinned(8)
        self._pixels = pointer.data.cast("Q")
        scratch_size = scratch_block(model.box_head.rows if model.box_head else 0).itemsize
        self.scratch = arena.filled(np.zeros(scratch_size, np.uint8), stream)
        self.host_result, self._mapped_result = arena.pinned(RESULT_BLOCK.itemsize)
        self.result_is_copied = copy_result
        self.result = arena.filled(self.host_result, stream) if copy_result else self._mapped_result
        self._counts = self.host_result[:_ROWS_OFFSET].view(np.int32)
        self._rows = self.host_result[_ROWS_OFFSET:].view(np.float32).reshape(-1, 6)
        self.masks = [MaskMemory(head, arena, stream) for head in model.masks]
        self._written: Detections | None = None
        self.stream = stream  # That of the stage in hand.
        self.staged: list[Step] = []
        self.fused: list[Step] = []  # Empty where the stages cannot be one graph.
        self.pending: Event | None = None

    @property
    def image_address(self) -> int:
        """Where a kernel reads `image.data`."""
        return self.buffer.address

    @property
    def detections_address(self) -> int:
        """Where a kernel writes all of 300 x 6 float32, with score 0 in the unused rows."""
        return self._mapped_result + _ROWS_OFFSET

    def address(self, name: str) -> int:
        return self.addresses[name]

    def read(self, name: str) -> NDArray[np.float32]:
        values = np.empty(self._shapes[name], np.float32)
        self.stream.download(values.ctypes.data, self.addresses[name], values.nbytes)
        self.stream.wait()
        return values

    def write(self, name: str, values: NDArray[np.float32]) -> None:
        values = np.ascontiguousarray(values, np.float32).reshape(self._shapes[name])
        self.stream.upload(self.addresses[name], values.ctypes.data, values.nbytes)
        self.stream.wait()

    def write_detections(self, rows: NDArray[np.float32]) -> None:
        self._written = checked_rows(rows, self._classes)

    def describe_frame(self, stream: Stream) -> None:
        """Tell the kernels about this frame. Most frames are like the last, and cost no upload."""
        image, self._pixels[0] = self.image, self.buffer.address
        encoding = image.layout, image.big_endian, image.bit_depth
        facts = (image.step, encoding, self.placement, self.selection)
        if facts != self._described:
            self._make_room(image.width * image.height)
            block = frame_block(image, self.placement, self.selection, self._classes)
            self._host_block.data[:] = block
            stream.upload(self.block, self._host_block.ctypes.data, len(block))
            self._described = facts

    def _make_room(self, pixels: int) -> None:
        for memory in self.masks:
            if pixels > memory.capacity:
                with self._device.current():
                    memory.grow(pixels)

    def detections(self) -> Detections:
        if self.masks:
            return Detections.of_masks(memory.read(self.image) for memory in self.masks)
        count, truncated, spoilt = self._counts.tolist()
        if spoilt:
            raise spoilt_frame(spoilt, self._classes)
        return Detections(self._rows[:count].copy(), bool(truncated))

    def expect_own_detections(self) -> None:
        """A user's stage that writes nothing must not read as an empty scene, or as the last."""
        self._written = None
        self._rows.fill(np.nan)

    def own_detections(self) -> Detections:
        if self._written is not None:
            return self._written
        if np.isnan(self._rows).all():
            raise ValueError("the postprocess stage did not call slot.write_detections")
        return checked_rows(self._rows[self._rows[:, 4] != 0], self._classes)
