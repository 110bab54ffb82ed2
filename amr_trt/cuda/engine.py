"""A model's weights on the GPU, which all its slots share."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

from amr_trt.cuda.builder import build_plan
from amr_trt.cuda.plans import CachedPlan, PlanKey
from amr_trt.cuda.streams import Stream
from amr_trt.cuda.versions import VERSION, Logger, create_context, scratch_size, trt
from amr_trt.frames.errors import GpuFault, UserError
from amr_trt.model.description import Model

log = logging.getLogger(__name__)


@cache
def _logger() -> Logger:
    """TensorRT keeps the first logger of a process for good."""
    logger = Logger()
    trt.init_libnvinfer_plugins(logger, "")
    return logger


def cached_plan(model: Model, precision: str, level: int, gpu: str) -> CachedPlan:
    key = PlanKey(model.graph_sha256, precision, level, VERSION, gpu)
    return CachedPlan(
        model.name, key, lambda: build_plan(model.name, model.read_graph(), precision, level)
    )


class Engine:
    """Use it, and close it, with the device current."""

    def __init__(self, model: Model, cached: CachedPlan) -> None:
        self._name = model.name
        self._runtime = trt.Runtime(_logger())
        plan = cached.get()
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            plan = cached.get(refused=(plan, _logger().take_errors()))
            self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise UserError(
                f"TensorRT cannot load the plan that it built for {model.name}: "
                f"{_logger().take_errors()} Check for free GPU memory."
            )
        if cached.not_saved:
            log.warning("%s", cached.not_saved)
        # The kernels index these by the ONNX graph's shapes, so any other would give wrong boxes.
        for name, shape in model.tensors.items():
            found = tuple(self._engine.get_tensor_shape(name)), self._engine.get_tensor_dtype(name)
            if found != (shape, trt.float32):
                raise UserError(
                    f"{model.name} declares `{name}` as float32 {shape}, but TensorRT finds "
                    f"{found[1].name} {found[0]}. Export it again with static axes."
                )
        self.scratch_size = scratch_size(self._engine)

    def context(self, addresses: Mapping[str, int], scratch: int) -> "Context":
        context = create_context(self._engine, scratch)
        if context is None or not all(context.set_tensor_address(*a) for a in addresses.items()):
            raise GpuFault(f"TensorRT cannot prepare {self._name}: {_logger().take_errors()}")
        return Context(context)

    def close(self) -> None:
        del self._engine, self._runtime


class Context:
    """The engine, bound to one slot's tensors."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def enqueue(self, stream: Stream) -> None:
        if not self._context.execute_async_v3(int(stream.handle)):
            raise GpuFault(f"TensorRT failed to run: {_logger().take_errors()}")

    def close(self) -> None:
        del self._context
