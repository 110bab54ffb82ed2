"""Runs the kernels that sensors, tasks and the scene declare, and gives them their memory."""

from collections.abc import Callable
from functools import partial
from mmap import mmap
from typing import Any

import numpy as np
import pycuda.driver as pycuda

from amr_trt.backends.cuda.compiler import compile_cubin
from amr_trt.backends.cuda.device import Device, Graph, Stream
from amr_trt.backends.cuda.memory import Arena
from amr_trt.backends.cuda.slot import GpuSlot
from amr_trt.core.image import Bytes
from amr_trt.core.kernels import BLOCK_THREADS, Download, KernelSource, Launch, Upload, Work

_JOB_URGENCY = 100  # A job is short, and a robot waits for it, so it goes before any model.


class _KernelArena:
    def __init__(self, device: Device, arena: Arena) -> None:
        self._device = device
        self._arena = arena.enter_context(Arena())  # Its own, as the caller's may be moved.

    def scratch(self, size: int) -> int:
        with self._device.current():
            return self._arena.device(size)

    def mapped(self, size: int) -> tuple[Bytes, int]:
        with self._device.current():
            return self._arena.pinned(size)


class StageMemory(_KernelArena):
    """The `KernelMemory` of one stage of one slot."""

    def __init__(self, device: Device, arena: Arena, slot: GpuSlot, copies_results: bool) -> None:
        super().__init__(device, arena)
        self._slot = slot
        self.copies_results, self.payload_pointer = copies_results, slot.payload_pointer

    def tensor(self, name: str) -> int:
        return self._slot.address(name)

    def device(self, content: Bytes) -> int:
        return self._arena.filled(content, self._slot.stream)

    def lasting(self, size: int) -> tuple[mmap, int] | None:
        with self._device.current():
            return self._arena.registered(size)

    def frame_block(self, size: int) -> int:
        self._host_block, _ = self._arena.pinned(size)
        self._block = self._arena.device(size)
        return self._block

    def set_frame_block(self, content: bytes) -> None:
        self._host_block.data[: len(content)] = content
        self._slot.stream.upload(self._block, self._host_block.ctypes.data, len(content))


class Launcher:
    """Use it, and close it, with the device current, and on a stream that PyCUDA wraps."""

    def __init__(self, device: Device, arena: Arena) -> None:
        self._architecture = device.architecture
        self._modules: dict[KernelSource, Any] = {}
        arena.callback(self._modules.clear)

    def load(self, work: Work) -> Callable[[Stream], None]:
        """The call that enqueues them, which a graph can capture."""
        for source in (each.source for each in work if isinstance(each, Launch)):
            if source not in self._modules:
                cubin = compile_cubin(source, self._architecture)
                self._modules[source] = pycuda.module_from_buffer(cubin)
        return partial(self._enqueue, work)

    def _enqueue(self, work: Work, stream: Stream) -> None:
        for each in work:
            if isinstance(each, Download):
                stream.download(each.host.ctypes.data, each.address, each.host.nbytes)
            elif isinstance(each, Upload):
                stream.upload(each.address, each.host.ctypes.data, each.host.nbytes)
            else:
                self._modules[each.source].get_function(each.kernel)(
                    *map(np.uintp, each.arguments),
                    *map(np.int32, each.numbers),
                    block=(BLOCK_THREADS, 1, 1),
                    grid=(-(-each.threads // BLOCK_THREADS), 1),
                    stream=stream.wrapped,
                )


class GpuJob(_KernelArena):
    """A `KernelJob`, whose work is one graph. `arena` frees it."""

    def __init__(self, device: Device, arena: Arena) -> None:
        super().__init__(device, arena)
        with device.current():
            self._setup, self._stream = self._arena.stream(), self._arena.stream(_JOB_URGENCY)
            self._launcher = Launcher(device, self._arena)

    def write(self, address: int, content: Bytes) -> None:
        self._device.bind()
        self._stream.upload(address, content.ctypes.data, content.nbytes)
        self._stream.wait()

    def load(self, work: Work) -> None:
        with self._device.current():
            self._graph = Graph(self._setup, self._launcher.load(work))
            self._arena.callback(self._graph.close)

    def run(self) -> None:
        self._device.bind()
        self._graph.launch(self._stream)
        self._stream.wait()
