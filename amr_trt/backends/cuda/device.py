"""The GPU's primary context, which TensorRT and every model share, and its streams and graphs.

PyCUDA owns the context. It has no priorities or graphs, so those come from cuda-bindings.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pycuda.driver as pycuda
from cuda.bindings import driver

from amr_trt.core.errors import GpuFault, UserError

NON_BLOCKING = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)


def check(returned: tuple[Any, ...]) -> Any:
    """The value that a cuda-bindings call returned after its status."""
    if returned[0]:
        raise GpuFault(f"CUDA failed with {returned[0].name}. Restart the process.")
    return returned[-1]


class Device:
    def __init__(self) -> None:
        try:
            pycuda.init()
            gpu = pycuda.Device(0)
            self._context = gpu.retain_primary_context()
        except pycuda.Error as error:
            raise UserError(
                f"CUDA cannot use the GPU: {error}. Check the driver, and in a container "
                "`--runtime nvidia`. `backend: cpu` runs without it."
            ) from None
        self._handle = driver.CUcontext(self._context.handle)
        self._thread = threading.local()
        self.name: str = gpu.name()
        self.architecture = "sm_{}{}".format(*gpu.compute_capability())
        self.multiprocessors: int = gpu.get_attribute(pycuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.integrated = bool(gpu.get_attribute(pycuda.device_attribute.INTEGRATED))

    @property
    def identity(self) -> str:
        """What a plan is valid for. Orin modules share a name, and differ in their SMs."""
        return f"{self.name}, {self.architecture}, {self.multiprocessors} SMs"

    def bind(self) -> None:
        """Enough for cuda-bindings in this thread, and cheap enough for every frame."""
        if not self._thread.__dict__:
            check(driver.cuCtxSetCurrent(self._handle))
            self._thread.bound = True

    def bytes_used(self) -> int:
        with self.current():
            free, total = pycuda.mem_get_info()
        return int(total - free)

    @contextmanager
    def current(self) -> Iterator[None]:
        """For PyCUDA, which keeps a stack of its own and aborts a thread that leaves one."""
        try:
            self._context.push()
            try:
                yield
            finally:
                self._context.pop()
        except pycuda.MemoryError as error:
            raise UserError(
                f"The GPU is out of memory ({error}). Stop other GPU work, or load fewer models."
            ) from None
        except pycuda.Error as error:
            raise GpuFault(f"CUDA failed: {error}. Restart the process.") from error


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

    def __init__(self, stream: Stream, enqueue: Callable[[Stream], Any]) -> None:
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        check(driver.cuStreamBeginCapture(stream.handle, mode))
        try:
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
