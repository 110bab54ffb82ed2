"""The TensorRT back end: one context, and each engine loaded once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.cuda.choice import Target, choose_plan, fallbacks
from amr_trt.cuda.device import Device
from amr_trt.cuda.engine import Engine, inspect_engine
from amr_trt.cuda.memory import Arena, PinnedBuffer
from amr_trt.cuda.plain import PlainGpuEngine
from amr_trt.cuda.plans import CachedPlan, PlanKey
from amr_trt.cuda.recipe import BuildSettings, Recipe
from amr_trt.cuda.runner import GpuRunner
from amr_trt.cuda.versions import VERSION
from amr_trt.frames.backend import Stages
from amr_trt.model.description import EngineFacts, Model

Floats = NDArray[np.float32]
Outputs = dict[str, Floats]


class GpuBackend:
    name = "tensorrt"

    def __init__(self, memory: str, optimization_level: int, settings: BuildSettings) -> None:
        """`settings` serve the calls that bring none of their own."""
        self.device = Device()
        self.target = Target(VERSION, self.device.identity, self.device.architecture)
        self._settings = settings
        self._memory = "mapped" if memory == "auto" and self.device.integrated else memory
        self._level = optimization_level
        self._engines: dict[PlanKey, Engine] = {}
        self._users: Counter[PlanKey] = Counter()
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

    def inspect(
        self, path: Path, sha256: str, settings: BuildSettings, size: tuple[int, int] | None
    ) -> EngineFacts:
        with self.device.current():
            return inspect_engine(path, Recipe.of(settings, "", self._level), size, sha256)

    def plan(
        self, model: Model, precision: str, settings: BuildSettings | None = None
    ) -> CachedPlan:
        recipe = Recipe.of(settings or self._settings, precision, self._level)
        return choose_plan(model, recipe, self.target)

    def fallbacks(self, model: Model, settings: BuildSettings, precision: str) -> list[CachedPlan]:
        return fallbacks(model, Recipe.of(settings, precision, self._level), self.target)

    @contextmanager
    def loaded(self, model: Model, plan: CachedPlan) -> Iterator[Engine]:
        """Afterwards it is freed, unless something else has come to use it."""
        engine = self.engine(model, plan)
        try:
            yield engine
        finally:
            with self.device.current():
                self._release(plan.key)

    def answers(self, model: Model, plan: CachedPlan, inputs: Sequence[Floats]) -> list[Outputs]:
        answers = []
        with self.loaded(model, plan) as engine, self.device.current(), Arena() as arena:
            plain = PlainGpuEngine(self.device, model, engine, arena)
            for values in inputs:
                plain.input[...] = values
                answers.append({name: output.copy() for name, output in plain.run().items()})
        return answers

    def engine(self, model: Model, plan: CachedPlan) -> Engine:
        """It stays loaded until `close`."""
        if plan.key not in self._engines:
            with self.device.current():
                self._engines[plan.key] = Engine(model, plan)
        self._users[plan.key] += 1
        return self._engines[plan.key]

    def runner(self, model: Model, plan: CachedPlan, urgency: int, stages: Stages) -> GpuRunner:
        """The last runner of an engine frees it as it closes, or fails to open."""
        engine, release = self.engine(model, plan), partial(self._release, plan.key)
        copies = self._memory == "copy"
        runner = GpuRunner(self.device, model, engine, urgency, stages, copies, release)
        runner.notes += filter(None, [plan.warning])
        return runner

    def plain_engine(self, model: Model, precision: str) -> PlainGpuEngine:
        return self.plain(model, self.plan(model, precision))

    def plain(self, model: Model, plan: CachedPlan) -> PlainGpuEngine:
        engine = self.engine(model, plan)
        with self.device.current():
            return PlainGpuEngine(self.device, model, engine, self._arena)

    def gpu_bytes_used(self) -> int:
        return self.device.bytes_used()

    def close(self) -> None:
        with self.device.current():
            self._arena.close()  # First, as it holds plain engines' contexts.
            while self._engines:
                self._engines.popitem()[1].close()
        self._users.clear()

    def _release(self, key: PlanKey) -> None:
        """With the device current."""
        self._users[key] -= 1
        if not self._users[key]:
            self._engines.pop(key).close()
