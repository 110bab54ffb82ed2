"""One model's three stages: a stream each, a graph per slot, and events between them."""

import logging
import time
from collections.abc import Callable
from functools import partial

import nvtx

from amr_trt.cuda.device import Device
from amr_trt.cuda.engine import Engine
from amr_trt.cuda.launches import Kernels
from amr_trt.cuda.memory import Arena
from amr_trt.cuda.slot import GpuSlot
from amr_trt.cuda.streams import Graph, Stream
from amr_trt.cuda.timeline import Timeline
from amr_trt.frames.backend import STAGES, Span, Stage, Stages
from amr_trt.frames.errors import GpuFault
from amr_trt.frames.results import Detections
from amr_trt.model.description import Model

SLOTS = 3
# Past this, waking from sleep costs little beside the engine, and so does the gap between frames.
_SHORT_ENGINE_S = 0.0015

Enqueue = Callable[[Stream], None]

log = logging.getLogger(__name__)


class GpuRunner:
    def __init__(
        self,
        device: Device,
        model: Model,
        engine: Engine,
        urgency: int,
        stages: Stages,
        copy_results: bool,
    ) -> None:
        self._device, self._model, self._engine, self._stages = device, model, engine, stages
        self.notes: list[str] = []
        self._timeline: Timeline | None = None
        with device.current(), Arena() as arena:
            self._arena, self._setup = arena, arena.stream()
            self._streams = [arena.stream(None if name in stages else urgency) for name in STAGES]
            self._kernels = Kernels(model, device.architecture, arena, self._setup)
            # Inference is on one stream, so the slots' contexts can share their activations.
            self._activations = arena.device(engine.scratch_size)
            self.slots = [GpuSlot(model, arena, self._setup, copy_results) for _ in range(SLOTS)]
            work = [[self._prepare(name, slot) for name in STAGES] for slot in self.slots]
            short = "inference" in stages or self._seconds(work[0][1]) < _SHORT_ENGINE_S
            # A second frame hides the host's time, but waits on the GPU, where none can replace it.
            self.depth = 2 if short else 1
            for slot, enqueues in zip(self.slots, work, strict=True):
                events = [arena.event(), arena.event(), arena.event(sleeping=not short)]
                slot.steps = list(zip(STAGES, enqueues, self._streams, events, strict=True))
            self._arena = arena.pop_all()

    def submit(self, slot: GpuSlot) -> None:
        self._device.bind()
        timeline, before = self._timeline, slot.buffer.uploaded
        try:
            slot.describe_frame(self._streams[0])
            for name, enqueue, stream, done in slot.steps:
                nvtx.push_range(name, domain="amr_trt")
                try:
                    if before is not None:
                        stream.after(before)
                    if timeline is None:
                        enqueue(stream)
                    else:
                        timeline.around(name, enqueue, stream)
                    stream.record(done)
                finally:
                    nvtx.pop_range("amr_trt")
                before = done
        except BaseException:
            for stream in self._streams:
                stream.wait()
            raise

    def wait(self, slot: GpuSlot) -> Detections:
        self._device.bind()
        slot.steps[-1][-1].wait()
        return slot.own_detections() if "postprocess" in self._stages else slot.detections()

    def run_engine(self) -> None:
        _, enqueue, stream, _ = self.slots[0].steps[1]
        enqueue(stream)
        stream.wait()

    def start_timeline(self, frames: int) -> None:
        self._device.bind()
        self._timeline = Timeline(frames)

    def finish_timeline(self) -> list[Span]:
        timeline, self._timeline = self._timeline, None
        return timeline.finish() if timeline else []

    def close(self) -> None:
        with self._device.current():
            self._arena.close()

    def _prepare(self, name: str, slot: GpuSlot) -> Enqueue:
        if name in self._stages:
            return partial(self._run_own, self._stages[name], name, slot)
        if name != "inference":
            return self._captured(partial(getattr(self._kernels, name), slot))
        enqueue = self._new_context(slot)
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
