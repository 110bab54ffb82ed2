"""Choosing a back end, whose libraries load only then."""

import logging
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amr_trt.backends.cuda.presence import has_gpu
from amr_trt.backends.known_answer import checked_plan
from amr_trt.backends.protocol import Backend, RunnerRequest
from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write
from amr_trt.engines.recipe import BuildSettings
from amr_trt.model.description import EngineFacts, Model
from amr_trt.model.load import load_model
from amr_trt.model.trust import Trust
from amr_trt.pipeline.config import ModelConfig, PipelineConfig

if TYPE_CHECKING:
    from amr_trt.backends.cuda.backend import GpuBackend

log = logging.getLogger(__name__)


def open_backend(config: PipelineConfig) -> Backend:
    """A GPU that is there and fails is an error: on the CPU a robot would see late, unawares."""
    if config.backend == "cpu" or (config.backend == "auto" and not has_gpu()):
        if config.backend == "auto":
            log.warning("No NVIDIA GPU found, so using the cpu back end, which is much slower.")
        from amr_trt.backends.cpu.backend import CpuBackend

        return CpuBackend()
    return open_gpu(config)


def load_for(
    config: PipelineConfig,
    settings: ModelConfig,
    trust: Trust | None = None,
    backend: Backend | None = None,
    perform: Callable[[Callable[[], Any]], Any] = lambda call: call(),
) -> Model:
    """As `load_model`, and on a GPU it takes a built engine too. `backend` is one that is open."""

    def inspect(engine: Path, sha256: str, size: tuple[int, int] | None) -> EngineFacts:
        with nullcontext(backend) if backend else closing(open_backend(config)) as opened:
            return opened.inspect(engine, sha256, settings, size)

    trust = config.trust if trust is None else trust
    return load_model(settings.model, inspect, trust, perform, settings.prompts)


def build_ahead(config: PipelineConfig, out: Path | None = None) -> dict[str, Any]:
    """Put a model's plan in the cache, and as a plain engine in `out`, having loaded it."""
    (settings,) = config.models
    model = load_for(config, settings)
    with (
        closing(open_gpu(config)) as gpu,
        checked_plan(
            gpu, model, gpu.plans(RunnerRequest(model, settings.precision, settings))
        ) as plan,
    ):
        fell_back = gpu.engine(model, plan).fell_back
    if plan.not_saved:
        raise UserError(plan.not_saved)
    if out:
        try:
            with atomic_write(out) as file:
                file.write(plan.get())
        except OSError as error:
            raise UserError(f"Cannot write {out}: {error.strerror}. Check `--out`.") from None
    return {"plan": str(plan.path), **plan.key.facts(), "route": plan.route, "fell_back": fell_back}


def open_gpu(config: PipelineConfig) -> "GpuBackend":
    if not has_gpu():
        raise UserError(
            "TensorRT needs the NVIDIA GPU that it will run on, and none is visible. "
            "In a container, add `--runtime nvidia`. The cpu back end needs no GPU or engine."
        )
    try:
        from amr_trt.backends.cuda.backend import GpuBackend
    except ImportError as error:
        raise UserError(
            f"There is a GPU, but its libraries do not load: {error}. "
            "Install tensorrt, pycuda, cuda-bindings and nvtx, or set the back end to cpu."
        ) from None
    settings = config.models[0] if len(config.models) == 1 else BuildSettings()
    return GpuBackend(config.memory, config.optimization_level, settings)
