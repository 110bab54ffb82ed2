"""Choosing a back end, whose libraries load only then."""

import logging
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Protocol

from amr_trt.cuda.presence import has_gpu
from amr_trt.frames.backend import Buffer, PlainEngine, Runner, Stages
from amr_trt.frames.errors import UserError
from amr_trt.model.description import Model
from amr_trt.model.load import load_model
from amr_trt.pipeline.config import PipelineConfig

if TYPE_CHECKING:
    from amr_trt.cuda.backend import GpuBackend

log = logging.getLogger(__name__)


class Backend(Protocol):
    name: str

    def describe(self) -> dict[str, Any]: ...

    def allocate(self, size: int) -> Buffer:
        """Memory that lasts until `close`."""

    def open(self, model: Model, precision: str, urgency: int, stages: Stages) -> Runner:
        """`urgency` ranks this model among the others, from 0 up."""

    def plain_engine(self, model: Model, precision: str) -> PlainEngine: ...

    def gpu_bytes_used(self) -> int | None:
        """By every process on the GPU."""

    def close(self) -> None: ...


def open_backend(config: PipelineConfig) -> Backend:
    """A GPU that is there and fails is an error: on the CPU a robot would see late, unawares."""
    if config.backend == "cpu" or (config.backend == "auto" and not has_gpu()):
        if config.backend == "auto":
            log.warning("No NVIDIA GPU found, so using the cpu back end, which is much slower.")
        from amr_trt.cpu.backend import CpuBackend

        return CpuBackend()
    return _open_gpu(config)


def build_ahead(config: PipelineConfig) -> dict[str, Any]:
    """Put a model's plan in the cache, having checked that it loads."""
    (settings,) = config.models
    model = load_model(settings.model)
    with closing(_open_gpu(config)) as backend:
        plan = backend.plan(model, settings.precision)
        backend.engine(model, plan)
    if plan.not_saved:
        raise UserError(plan.not_saved)
    return {"plan": str(plan.path), **asdict(plan.key)}


def _open_gpu(config: PipelineConfig) -> "GpuBackend":
    if not has_gpu():
        raise UserError(
            "TensorRT needs the NVIDIA GPU that it will run on, and none is visible. "
            "In a container, add `--runtime nvidia`. The cpu back end needs no GPU or engine."
        )
    try:
        from amr_trt.cuda.backend import GpuBackend
    except ImportError as error:
        raise UserError(
            f"There is a GPU, but its libraries do not load: {error}. "
            "Install tensorrt, pycuda, cuda-bindings and nvtx, or set the back end to cpu."
        ) from None
    return GpuBackend(config.memory, config.optimization_level)
