"""Choosing a back end, whose libraries load only then."""

import logging
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from amr_trt.cuda.plans import BuildGuard, CachedPlan
from amr_trt.cuda.presence import has_gpu
from amr_trt.cuda.recipe import BuildSettings
from amr_trt.frames.backend import Buffer, PlainEngine, Runner, Stages
from amr_trt.frames.errors import UserError
from amr_trt.frames.files import atomic_write
from amr_trt.model.description import EngineFacts, Model
from amr_trt.model.load import load_model
from amr_trt.model.trust import Trust
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.known_answer import Waiting, checked_plan

if TYPE_CHECKING:
    from amr_trt.cpu.backend import CpuBackend
    from amr_trt.cuda.backend import GpuBackend

log = logging.getLogger(__name__)


class Backend(Protocol):
    name: str

    def describe(self) -> dict[str, Any]: ...

    def allocate(self, size: int) -> Buffer:
        """Memory that lasts until `close`."""

    def plain_engine(self, model: Model, precision: str) -> PlainEngine: ...

    def gpu_bytes_used(self) -> int | None:
        """By every process on the GPU."""

    def close(self) -> None: ...


def open_backend(config: PipelineConfig) -> Backend:
    """A GPU that is there and fails is an error: on the CPU a robot would see late, unawares."""
    if _on_cpu(config):
        if config.backend == "auto":
            log.warning("No NVIDIA GPU found, so using the cpu back end, which is much slower.")
        from amr_trt.cpu.backend import CpuBackend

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
        with nullcontext(backend) if backend else closing(open_gpu(config)) as gpu:
            return cast("GpuBackend", gpu).inspect(engine, sha256, settings, size)

    trust = config.trust if trust is None else trust
    return load_model(settings.model, None if _on_cpu(config) else inspect, trust, perform)


@dataclass
class Opening:
    builds: bool  # Whether the cache lacks its plan.
    open: Callable[[], Runner]
    plan: CachedPlan | None = None  # Once it is open, the one that passed its check.


def opening(
    backend: Backend,
    model: Model,
    urgency: int,
    stages: Stages,
    settings: ModelConfig,
    guard: BuildGuard,
    waiting: Waiting = nullcontext,
) -> Opening:
    """`urgency` ranks this model among the others, from 0 up."""
    if backend.name == "cpu":
        return Opening(False, partial(cast("CpuBackend", backend).runner, model, stages))
    gpu = cast("GpuBackend", backend)
    plans = _plans(gpu, model, settings)
    for plan in plans:
        plan.guard = guard

    def open_checked() -> Runner:
        with checked_plan(gpu, model, plans, waiting) as how.plan:
            return gpu.runner(model, how.plan, urgency, stages)

    first = next((plan for plan in plans if not plan.stored_mismatch()), plans[0])
    how = Opening(not (model.engine_path or first.stored_sha256()), open_checked, first)
    return how


def _plans(gpu: "GpuBackend", model: Model, settings: ModelConfig) -> list[CachedPlan]:
    if model.engine_path or not settings.checked:
        return [gpu.plan(model, settings.precision, settings)]
    return gpu.fallbacks(model, settings, settings.precision)


def build_ahead(config: PipelineConfig, out: Path | None = None) -> dict[str, Any]:
    """Put a model's plan in the cache, and as a plain engine in `out`, having loaded it."""
    (settings,) = config.models
    model = load_for(config, settings)
    with (
        closing(open_gpu(config)) as gpu,
        checked_plan(gpu, model, _plans(gpu, model, settings)) as plan,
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


def _on_cpu(config: PipelineConfig) -> bool:
    return config.backend == "cpu" or (config.backend == "auto" and not has_gpu())


def open_gpu(config: PipelineConfig) -> "GpuBackend":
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
    settings = config.models[0] if len(config.models) == 1 else BuildSettings()
    return GpuBackend(config.memory, config.optimization_level, settings)
