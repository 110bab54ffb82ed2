"""Our pipeline in this process, fed as a camera would feed it, up to the message's bytes."""

from collections.abc import Sequence
from time import monotonic_ns

from amr_trt.bench.timing import Run, wait_until
from amr_trt.frames.backend import Buffer
from amr_trt.frames.frame import Bytes, Frame, Image
from amr_trt.frames.results import Result
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.pipeline.scheduler import Listener
from amr_trt.ros.pack import pack

_IN_USE_AT_ONCE = 6  # Two in flight, one that waits and one in hand, and a second camera's.


class Rig(Pipeline):
    def __init__(self, config: PipelineConfig, pictures: Sequence[Bytes]) -> None:
        self.images = [Image.from_array(picture) for picture in pictures]
        self.runs: dict[str, Run] = {}
        self.last_message = b""
        super().__init__(config, Listener(self._finish, lambda *_: None, lambda _: None))
        self.lane = next(iter(self.lanes.values()))
        self.scheduler.accept()

    def messages(self) -> list[bytes]:
        """One for each picture."""
        messages = []
        for image in self.images:
            self.scheduler.offer("", Frame(image))
            self.settle()
            messages.append(self.last_message)
        return messages

    def paced(self, frames: int, rate_hz: float | None, in_slot: bool) -> Run:
        """Without a rate, each frame follows the last one's result."""
        self.runs[""] = run = Run(frames, rate_hz)
        with run.measuring():
            for number in range(frames):
                with run.as_camera():
                    image, buffer = self.images[number % len(self.images)], None
                    if rate_hz and in_slot:
                        # Late in the gap, so as not to fall in the last frame's time.
                        wait_until(run.due(number) - int(0.45e9 / rate_hz))
                    if in_slot:
                        image, buffer = self._in_slot(image)
                    wait_until(due_ns := run.due(number))
                self.scheduler.offer("", Frame(image, number, arrived_ns=due_ns), buffer)
                if not rate_hz:
                    self.settle()
            self.settle()
        return self.runs.pop("")

    def flooded(self, frames: int, rate_hz: float | None = None) -> Run:
        """Frames that are in their slots already: at a rate, or else as fast as they are taken."""
        pool, image = self.scheduler.pool, self.images[0]
        for _, buffer in [self._in_slot(each) for each in self.images[:_IN_USE_AT_ONCE]]:
            pool.give_back(buffer)
        self.runs[""] = run = Run(frames, rate_hz)
        with run.measuring():
            for number in range(frames):
                wait_until(due_ns := run.due(number))
                buffer = pool.borrow(image.data.size)
                frame = Frame(image.stored_in(buffer.array), number, arrived_ns=due_ns)
                self.scheduler.offer("", frame, buffer, patient=not rate_hz)
            self.settle()
        return self.runs.pop("")

    def settle(self) -> None:
        self.scheduler.drain(camera="")
        if self.scheduler.fault:
            raise self.scheduler.fault

    def _in_slot(self, image: Image) -> tuple[Image, Buffer]:
        buffer = self.scheduler.pool.borrow(image.data.size)
        stored = image.stored_in(buffer.array)
        stored.data[:] = image.data
        return stored, buffer

    def _finish(self, result: Result) -> None:
        self.last_message = pack(result)
        if run := self.runs.get(result.camera):
            run.done_ns[result.frame.stamp_ns] = monotonic_ns()
