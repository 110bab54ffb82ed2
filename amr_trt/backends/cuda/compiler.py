"""Kernels to machine code with NVRTC, so that a robot needs no nvcc. This needs no GPU."""

from functools import lru_cache
from typing import Any

from cuda.bindings import nvrtc

from amr_trt.core.errors import UserError
from amr_trt.core.kernels import KernelSource


@lru_cache(maxsize=32)
def compile_cubin(kernels: KernelSource, architecture: str) -> bytes:
    file = kernels.file.name
    source = f'{kernels.declarations}#line 1 "{file}"\n{kernels.file.read_text()}'
    try:
        program = _value(nvrtc.nvrtcCreateProgram(source.encode(), file.encode(), 0, [], []))
    except (RuntimeError, OSError) as error:
        raise UserError(
            f"Cannot load NVRTC ({str(error).strip()}). Install CUDA's cuda-nvrtc package."
        ) from None
    try:
        # A fused multiply-add would round otherwise than the reference, and so flip close calls.
        options = [f"--gpu-architecture={architecture}".encode(), b"--fmad=false"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = b" " * _value(nvrtc.nvrtcGetProgramLogSize(program))
            _value(nvrtc.nvrtcGetProgramLog(program, log))
            raise UserError(
                f"NVRTC cannot compile {file} for {architecture}: {log[:-1].decode().strip()} "
                "Install the NVRTC that belongs to this GPU's CUDA."
            )
        cubin: bytes = b" " * _value(nvrtc.nvrtcGetCUBINSize(program))
        _value(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _value(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(returned[0].name)
    return returned[-1]
