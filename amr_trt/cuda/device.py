"""The GPU and its primary context, which TensorRT and every model share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pycuda.driver as pycuda
from cuda.bindings import driver

from amr_trt.frames.errors import GpuFault, UserError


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
