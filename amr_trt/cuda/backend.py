"""The TensorRT back end: one context, and each engine loaded once."""

from typing import Any

from amr_trt.cuda.device import Device
from amr_trt.cuda.engine import Engine, cached_plan
from amr_trt.cuda.memory import Arena, PinnedBuffer
from amr_trt.cuda.plain import PlainGpuEngine
from amr_trt.cuda.plans import CachedPlan, PlanKey
from amr_trt.cuda.runner import GpuRunner
from amr_trt.cuda.versions import VERSION
from amr_trt.frames.backend import Stages
from amr_trt.model.description import Model


class GpuBackend:
    name = "tensorrt"

    def __init__(self, memory: str, optimization_level: int) -> None:
        self.device = Device()
        self._memory = "mapped" if memory == "auto" and self.device.integrated else memory
        self._level = optimization_level
        self._engines: dict[PlanKey, Engine] = {}
        self._arena = Arena()
        with self.device.current():
            self._uploads = self._arena.stream()

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self.name,
            "device": self.device.identity,
            "runtime": VERSION,
            "memory": self._memory,
            "optimization_level": self._level,
        }

    def allocate(self, size: int) -> PinnedBuffer:
        with self.device.current():
            return PinnedBuffer(self.device, self._arena, size, self._memory, self._uploads)

    def plan(self, model: Model, precision: str) -> CachedPlan:
        return cached_plan(model, precision, self._level, self.device.identity)

    def engine(self, model: Model, plan: CachedPlan) -> Engine:
        if plan.key not in self._engines:
            with self.device.current():
                self._engines[plan.key] = Engine(model, plan)
            self._arena.callback(self._engines[plan.key].close)
        return self._engines[plan.key]

    def open(self, model: Model, precision: str, urgency: int, stages: Stages) -> GpuRunner:
        engine = self.engine(model, self.plan(model, precision))
        return GpuRunner(self.device, model, engine, urgency, stages, self._memory == "copy")

    def plain_engine(self, model: Model, precision: str) -> PlainGpuEngine:
        engine = self.engine(model, self.plan(model, precision))
        with self.device.current():
            return PlainGpuEngine(self.device, model, engine, self._arena)

    def gpu_bytes_used(self) -> int:
        return self.device.bytes_used()

    def close(self) -> None:
        with self.device.current():
            self._arena.close()
        self._engines.clear()
