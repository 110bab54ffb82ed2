"""One model's stages on the CPU. They run in the thread that waits for the frame."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from amr_trt.core.backend import STAGES, Slot, Span, Stage, Stages
from amr_trt.core.results import Detections, checked_rows
from amr_trt.model.description import Model


class CpuSlot(Slot):
    def __init__(self, model: Model) -> None:
        self.tensors = {name: np.zeros(shape, np.float32) for name, shape in model.tensors.items()}
        self.detections: Detections | None = None
        self._classes = len(model.labels)

    def read(self, name: str) -> NDArray[np.float32]:
        return self.tensors[name].copy()

    def write(self, name: str, values: NDArray[np.float32]) -> None:
        self.tensors[name][...] = np.reshape(values, self.tensors[name].shape)

    def write_detections(self, rows: NDArray[np.float32]) -> None:
        self.detections = checked_rows(rows, self._classes)

    def address(self, name: str) -> int:
        return int(self.tensors[name].ctypes.data)


Step = Callable[[CpuSlot], None]


class CpuRunner:
    depth = 1

    def __init__(self, model: Model, session: onnxruntime.InferenceSession, stages: Stages) -> None:
        self.slots = [CpuSlot(model)]
        self.notes: list[str] = []
        self.model, self.session = model, session
        built_in = {"preprocess": self._fill, "inference": self._infer, "postprocess": self._decode}
        self.steps: list[Step] = [
            partial(_run_own, stages[name]) if name in stages else built_in[name] for name in STAGES
        ]

    def submit(self, slot: CpuSlot) -> None:
        slot.detections = None

    def wait(self, slot: CpuSlot) -> Detections:
        for step in self.steps:
            step(slot)
        if slot.detections is None:
            raise ValueError("the postprocess stage did not call slot.write_detections")
        return slot.detections

    def close(self) -> None:
        self.slots.clear()
        self.steps.clear()
        self.session = None

    def _fill(self, slot: CpuSlot) -> None:
        self.model.input.fill(slot.payload, slot.placement, slot.tensors[self.model.input.name])

    def _infer(self, slot: CpuSlot) -> None:
        names, name = list(self.model.outputs), self.model.input.name
        outputs = self.session.run(names, {name: slot.tensors[name]})
        for output, values in zip(names, outputs, strict=True):
            slot.write(output, values)

    def _decode(self, slot: CpuSlot) -> None:
        slot.detections = self.model.task.decode(slot.tensors, slot.placement, slot.selection)


def _run_own(stage: Stage, slot: CpuSlot) -> None:
    stage.enqueue(slot, None)


class CpuStopwatch:
    def __init__(self, runner: CpuRunner) -> None:
        self._runner = runner

    def run_engine(self) -> None:
        runner = self._runner
        name = runner.model.input.name
        runner.session.run(None, {name: runner.slots[0].tensors[name]})

    @contextmanager
    def timeline(self, frames: int) -> Iterator[list[Span]]:
        spans: list[Span] = []
        steps, origin_s = self._runner.steps, time.monotonic()

        def timed(name: str, step: Step, slot: CpuSlot) -> None:
            start_ms = (time.monotonic() - origin_s) * 1e3
            step(slot)
            end_ms = (time.monotonic() - origin_s) * 1e3
            spans.append(Span(len(spans) // len(STAGES), name, start_ms, end_ms))

        plain = steps.copy()
        steps[:] = [partial(timed, *named) for named in zip(STAGES, plain, strict=True)]
        try:
            yield spans
        finally:
            steps[:] = plain
