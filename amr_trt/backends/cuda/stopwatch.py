"""Times a runner's engine alone, and its stages by the GPU's own clock."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from amr_trt.backends.cuda.device import Device, Event, Stream
from amr_trt.backends.cuda.slot import GpuSlot
from amr_trt.core.backend import STAGES, Span


class GpuStopwatch:
    def __init__(self, device: Device, slots: Sequence[GpuSlot]) -> None:
        self._device, self._slots = device, slots

    def run_engine(self) -> None:
        self._device.bind()
        _, enqueue, stream, _ = self._slots[0].staged[1]
        enqueue(stream)
        stream.wait()

    @contextmanager
    def timeline(self, frames: int) -> Iterator[list[Span]]:
        self._device.bind()
        events = [Event(timed=True) for _ in range(2 * len(STAGES) * frames)]
        unused = events.copy()
        marks: list[tuple[str, Event, Event]] = []

        def timed(stage: str, enqueue: Callable[[Stream], None], stream: Stream) -> None:
            if not unused:
                enqueue(stream)
                return
            start, end = unused.pop(), unused.pop()
            stream.record(start)
            enqueue(stream)
            stream.record(end)
            marks.append((stage, start, end))

        plain = [(slot.staged, slot.fused) for slot in self._slots]
        for slot in self._slots:
            slot.fused = []
            slot.staged = [
                (stage, partial(timed, stage, enqueue), stream, done)
                for stage, enqueue, stream, done in slot.staged
            ]
        try:
            spans: list[Span] = []
            yield spans
            for index, (stage, start, end) in enumerate(marks):
                times_ms = start.ms_since(marks[0][1]), end.ms_since(marks[0][1])
                spans.append(Span(index // len(STAGES), stage, *times_ms))
        finally:
            for slot, steps in zip(self._slots, plain, strict=True):
                slot.staged, slot.fused = steps
            for event in events:
                event.close()
