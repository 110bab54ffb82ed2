"""One model's three stages: a stream each, a graph per slot, and events between them."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import nvtx

from amr_trt.backends.cuda.device import Device, Graph, Stream
from amr_trt.backends.cuda.engine import Engine
from amr_trt.backends.cuda.kernels import Launcher, StageMemory
from amr_trt.backends.cuda.memory import Arena
from amr_trt.backends.cuda.slot import GpuSlot
from amr_trt.core.backend import STAGES, Stage, Stages
from amr_trt.core.errors import GpuFault
from amr_trt.core.kernels import Kernels
from amr_trt.core.results import Detections
from amr_trt.model.description import Model

SLOTS = 2
# Past this, waking from sleep costs little beside the engine, and so does the gap between frames.
_SHORT_ENGINE_S = 0.0015

Enqueue = Callable[[Stream], None]

log = logging.getLogger(__name__)


class _HostStage:
    """For a sensor or a task that has no kernels."""

    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name = model, name

    def enqueue(self, slot: Any, stream: Any) -> None:
        model = self._model
        if self._name == "preprocess":
            tensor = np.zeros(model.input.shape, np.float32)
            model.input.fill(slot.payload, slot.placement, tensor)
            slot.write(model.input.name, tensor)
        else:
            outputs = {name: slot.read(name) for name in model.outputs}
            slot.written = model.task.decode(outputs, slot.placement, slot.selection)


class GpuRunner:
    def __init__(
        self,
        device: Device,
        model: Model,
        engine: Engine,
        urgency: int,
        stages: Stages,
        copy_results: bool,
        release_engine: Callable[[], None] = lambda: None,
    ) -> None:
        self._device, self._model, self._engine = device, model, engine
        self._stages = dict(stages)  # Those that run on the host.
        self.notes: list[str] = []
        with device.current(), Arena() as arena:
            arena.callback(release_engine)  # So it comes last, after the engine's contexts.
            self._arena, self._setup = arena, arena.stream()
            self._launcher = Launcher(device, arena)
            # Inference is on one stream, so the slots' contexts can share their activations.
            self._activations = arena.device(engine.scratch_size)
            self.slots = [GpuSlot(model, arena, self._setup) for _ in range(SLOTS)]
            work = [self._prepare(slot, copy_results) for slot in self.slots]
            self._streams = [arena.stream(None if s in self._stages else urgency) for s in STAGES]
            engine_alone = work[0]["inference"]
            short = "inference" in stages or self._seconds(engine_alone) < _SHORT_ENGINE_S
            # A second frame hides the host's time, but waits on the GPU, where none can replace it.
            self.depth = SLOTS if short else 1
            for slot, enqueues in zip(self.slots, work, strict=True):
                events = [arena.event(), arena.event(), arena.event(sleeping=not short)]
                steps = zip(STAGES, self._streams, events, strict=True)
                slot.staged = [(name, enqueues[name], stream, done) for name, stream, done in steps]
                if not self._stages:
                    together = partial(_in_turn, [*enqueues.values()])
                    slot.fused = [("all stages", together, self._streams[1], events[-1])]
            self._last = self.slots[0]
            self._arena = arena.pop_all()

    def submit(self, slot: GpuSlot) -> None:
        self._device.bind()
        before = slot.buffer.uploaded
        # With no other frame to overlap, one stream needs no events. The graphs stay apart, so
        # that the GPU fetches the pixels while the engine's is being launched.
        steps = (self._last.pending is None and slot.fused) or slot.staged
        try:
            slot.describe_frame(steps[0][2])
            for name, enqueue, stream, done in steps:
                nvtx.push_range(name, domain="amr_trt")
                try:
                    if before is not None:
                        stream.after(before)
                    enqueue(stream)
                    stream.record(done)
                finally:
                    nvtx.pop_range("amr_trt")
                before = done
        except BaseException:
            for stream in self._streams:
                stream.wait()
            raise
        self._last, slot.pending = slot, before

    def wait(self, slot: GpuSlot) -> Detections:
        self._device.bind()
        if slot.pending:
            if slot.decoder:
                slot.decoder.rehearse()
            slot.pending.wait()
            slot.pending = None
        return slot.detections()

    def close(self) -> None:
        with self._device.current():
            self._arena.close()

    def _prepare(self, slot: GpuSlot, copy_results: bool) -> dict[str, Enqueue]:
        self._arena.callback(slot.release)
        work: dict[str, Enqueue] = {}
        for name in STAGES:
            if name == "inference" and name not in self._stages:
                work[name] = self._captured_engine(self._new_context(slot), slot)
            elif name not in self._stages and (kernels := self._kernels(name, slot, copy_results)):
                slot.kernels.append(kernels)
                work[name] = self._captured(self._launcher.load(kernels.work))
            else:
                stage = self._stages.setdefault(name, _HostStage(self._model, name))
                work[name] = partial(self._run_own, stage, name, slot)
        return work

    def _kernels(self, stage: str, slot: GpuSlot, copy_results: bool) -> Kernels | None:
        memory = StageMemory(self._device, self._arena, slot, copy_results)
        if stage == "preprocess":
            return self._model.input.kernels(memory)
        slot.decoder = self._model.task.kernels(memory)
        return slot.decoder

    def _captured_engine(self, enqueue: Enqueue, slot: GpuSlot) -> Enqueue:
        if self.notes:
            return enqueue
        try:
            return self._captured(enqueue)
        except GpuFault as error:
            self.notes.append(
                f"{self._model.name} cannot be captured as a CUDA graph, so it runs by plain "
                "enqueue, which is slower."
            )
            log.warning("%s (%s)", self.notes[-1], error)
            return self._new_context(slot)  # A failed capture can leave the old one unusable.

    def _new_context(self, slot: GpuSlot) -> Enqueue:
        context = self._engine.context(slot.addresses, self._activations)
        self._arena.callback(context.close)
        context.enqueue(self._setup)  # The first run loads code, which a capture cannot hold.
        self._setup.wait()
        return context.enqueue

    def _captured(self, enqueue: Enqueue) -> Enqueue:
        graph = Graph(self._setup, enqueue)
        self._arena.callback(graph.close)
        return graph.launch

    def _run_own(self, stage: Stage, name: str, slot: GpuSlot, stream: Stream) -> None:
        slot.stream = stream
        if name == "postprocess":
            slot.expect_own_detections()
        with self._device.current():
            stage.enqueue(slot, stream.wrapped)

    def _seconds(self, enqueue: Enqueue) -> float:
        times = []
        for _ in range(10):
            started = time.perf_counter()
            enqueue(self._setup)
            self._setup.wait()
            times.append(time.perf_counter() - started)
        return min(times)


def _in_turn(enqueues: list[Enqueue], stream: Stream) -> None:
    for enqueue in enqueues:
        enqueue(stream)
