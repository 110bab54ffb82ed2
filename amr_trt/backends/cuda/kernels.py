"""Runs the kernels that a model's sensor and task declare, and gives them their memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pycuda.driver as pycuda

from amr_trt.backends.cuda.compiler import compile_cubin
from amr_trt.backends.cuda.device import Device, Stream
from amr_trt.backends.cuda.memory import Arena
from amr_trt.backends.cuda.slot import GpuSlot
from amr_trt.core.image import Bytes
from amr_trt.core.kernels import BLOCK_THREADS, Download, Kernels, KernelSource, Launch


class StageMemory:
    """The `KernelMemory` of one stage of one slot."""

    def __init__(self, device: Device, arena: Arena, slot: GpuSlot, copies_results: bool) -> None:
        self._device, self._slot = device, slot
        self._arena = arena.enter_context(Arena())  # Its own, as the caller's may be moved.
        self.integrated, self.copies_results = device.integrated, copies_results
        self.payload_pointer = slot.payload_pointer

    def tensor(self, name: str) -> int:
        return self._slot.address(name)

    def device(self, content: Bytes) -> int:
        return self._arena.filled(content, self._slot.stream)

    def mapped(self, size: int) -> tuple[Bytes, int]:
        with self._device.current():
            return self._arena.pinned(size)

    def frame_block(self, size: int) -> int:
        self._host_block, _ = self._arena.pinned(size)
        self._block = self._arena.device(size)
        return self._block

    def set_frame_block(self, content: bytes) -> None:
        self._host_block.data[:] = content
        self._slot.stream.upload(self._block, self._host_block.ctypes.data, len(content))


class Launcher:
    """Use it, and close it, with the device current, and on a stream that PyCUDA wraps."""

    def __init__(self, device: Device, arena: Arena) -> None:
        self._architecture = device.architecture
        self._modules: dict[KernelSource, Any] = {}
        arena.callback(self._modules.clear)

    def load(self, kernels: Kernels) -> Callable[[Stream], None]:
        """The call that enqueues them, which a graph can capture."""
        for source in (each.source for each in kernels.work if isinstance(each, Launch)):
            if source not in self._modules:
                cubin = compile_cubin(source, self._architecture)
                self._modules[source] = pycuda.module_from_buffer(cubin)
        return partial(self._enqueue, kernels.work)

    def _enqueue(self, work: Sequence[Launch | Download], stream: Stream) -> None:
        for each in work:
            if isinstance(each, Download):
                stream.download(each.host.ctypes.data, each.address, each.host.nbytes)
            else:
                self._modules[each.source].get_function(each.kernel)(
                    *map(np.uintp, each.arguments),
                    block=(BLOCK_THREADS, 1, 1),
                    grid=(-(-each.threads // BLOCK_THREADS), 1),
                    stream=stream.wrapped,
                )
