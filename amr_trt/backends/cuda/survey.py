"""The versions of what the GPU's work rests on, for `amr-trt doctor`."""

from typing import NamedTuple

from amr_trt.core.errors import UserError

Version = tuple[int, int]


class Cuda(NamedTuple):
    gpu: str
    architecture: str
    driver: Version  # The newest CUDA that it runs.
    nvrtc: Version
    nvrtc_architectures: list[str]
    bindings: str


def survey_cuda() -> Cuda:
    from cuda.bindings import __version__, driver

    from amr_trt.backends.cuda.device import Device, check

    device = Device()
    device.bytes_used()  # A context that works.
    major, minor = divmod(check(driver.cuDriverGetVersion()) // 10, 100)
    compiler = survey_nvrtc()
    return Cuda(device.identity, device.architecture, (major, minor), *compiler, __version__)


def survey_nvrtc() -> tuple[Version, list[str]]:
    """This needs no GPU."""
    from cuda.bindings import nvrtc

    try:
        _, major, minor = nvrtc.nvrtcVersion()
        _, numbers = nvrtc.nvrtcGetSupportedArchs()
    except (RuntimeError, OSError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"Cannot load NVRTC ({cause}). Install CUDA's cuda-nvrtc package."
        ) from None
    return (major, minor), [f"sm_{number}" for number in numbers]


def survey_tensorrt() -> tuple[str, str]:
    """Its name and version, and the file that Python found."""
    from amr_trt.engines.versions import VERSION, trt

    return VERSION, trt.__file__
