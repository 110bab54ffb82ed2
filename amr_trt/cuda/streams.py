"""Streams, events and graphs. PyCUDA has no priorities or graphs, and wraps no foreign stream."""

from collections.abc import Callable, Iterable
from typing import Any

import pycuda.driver as pycuda
from cuda.bindings import driver

from amr_trt.cuda.device import check

NON_BLOCKING = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)


class Event:
    def __init__(self, sleeping: bool = False, timed: bool = False) -> None:
        """A `sleeping` wait frees its core, and wakes later than a spinning one."""
        flags = driver.CUevent_flags
        self.handle = check(
            driver.cuEventCreate(
                (int(flags.CU_EVENT_BLOCKING_SYNC) if sleeping else 0)
                | (0 if timed else int(flags.CU_EVENT_DISABLE_TIMING))
            )
        )

    def wait(self) -> None:
        check(driver.cuEventSynchronize(self.handle))

    def ms_since(self, earlier: "Event") -> float:
        return float(check(driver.cuEventElapsedTime(earlier.handle, self.handle)))

    def close(self) -> None:
        driver.cuEventDestroy(self.handle)


class Stream:
    def __init__(self, urgency: int | None = None) -> None:
        """Urgency counts up from 0. Without one, `wrapped` is this stream for PyCUDA's calls."""
        self.wrapped = pycuda.Stream(NON_BLOCKING) if urgency is None else None
        if self.wrapped is not None:
            self.handle = driver.CUstream(self.wrapped.handle)
        else:
            # Lower numbers run first, and CUDA clamps to the GPU's range.
            self.handle = check(driver.cuStreamCreateWithPriority(NON_BLOCKING, -(urgency or 0)))

    def record(self, event: Event) -> None:
        check(driver.cuEventRecord(event.handle, self.handle))

    def after(self, event: Event) -> None:
        check(driver.cuStreamWaitEvent(self.handle, event.handle, 0))

    def upload(self, device: int, host: int, size: int) -> None:
        check(driver.cuMemcpyHtoDAsync(device, host, size, self.handle))

    def download(self, host: int, device: int, size: int) -> None:
        check(driver.cuMemcpyDtoHAsync(host, device, size, self.handle))

    def wait(self) -> None:
        check(driver.cuStreamSynchronize(self.handle))

    def close(self) -> None:
        if self.wrapped is None:
            driver.cuStreamDestroy(self.handle)
        self.wrapped = None


class Graph:
    """Work that was recorded once. It runs with the priority of the stream that launches it."""

    def __init__(self, stream: Stream, enqueues: Iterable[Callable[[Stream], Any]]) -> None:
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        check(driver.cuStreamBeginCapture(stream.handle, mode))
        try:
            for enqueue in enqueues:
                enqueue(stream)
        finally:
            ended = driver.cuStreamEndCapture(stream.handle)
        graph = check(ended)
        try:
            self._executable = check(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        check(driver.cuGraphUpload(self._executable, stream.handle))  # Else a frame pays for it.
        stream.wait()

    def launch(self, stream: Stream) -> None:
        check(driver.cuGraphLaunch(self._executable, stream.handle))

    def close(self) -> None:
        driver.cuGraphExecDestroy(self._executable)
