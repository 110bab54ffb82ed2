"""When each stage of each frame ran, by the GPU's own clock."""

from collections.abc import Callable

from amr_trt.cuda.streams import Event, Stream
from amr_trt.frames.backend import STAGES, Span


class Timeline:
    def __init__(self, frames: int) -> None:
        self._unused = [Event(timed=True) for _ in range(2 * len(STAGES) * frames)]
        self._marks: list[tuple[str, Event, Event]] = []

    def around(self, stage: str, enqueue: Callable[[Stream], None], stream: Stream) -> None:
        if not self._unused:
            enqueue(stream)
            return
        start, end = self._unused.pop(), self._unused.pop()
        stream.record(start)
        enqueue(stream)
        stream.record(end)
        self._marks.append((stage, start, end))

    def finish(self) -> list[Span]:
        """Call it once, when the frames are done."""
        origin = self._marks[0][1]
        spans = [
            Span(index // len(STAGES), stage, start.ms_since(origin), end.ms_since(origin))
            for index, (stage, start, end) in enumerate(self._marks)
        ]
        for event in (*self._unused, *(event for mark in self._marks for event in mark[1:])):
            event.close()
        return spans
