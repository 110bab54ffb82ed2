"""Our pipeline in this process, fed as a camera would feed it, up to its messages' bytes."""

from collections.abc import Sequence
from time import monotonic_ns

from amr_trt.bench.timing import Run
from amr_trt.core.backend import Buffer
from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes, Image
from amr_trt.core.results import Result
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.pipeline.scheduler import Listener


class Rig(Pipeline):
    def __init__(self, config: PipelineConfig, pictures: Sequence[Bytes]) -> None:
        self.images = [Image.from_array(picture) for picture in pictures]
        self.runs: dict[str, Run] = {}
        self.last_message = b""
        self._filled: list[tuple[Image, Buffer]] = []
        super().__init__(config, Listener(self._finish, self._fail, lambda _: None))
        self.lane = next(iter(self.lanes.values()))
        self.scheduler.accept()

    def messages(self) -> list[bytes]:
        """The `detections` of each picture, or none for a model that gives no boxes."""
        messages = []
        for image in self.images:
            self.scheduler.offer("", Frame(image))
            self.settle()
            messages.append(self.last_message)
        return messages if self.lane.model.task.has_boxes else []

    def paced(self, frames: int, rate_hz: float | None, in_slot: bool = True) -> Run:
        """Without a rate, each frame follows the last one's result."""
        return self._feed(Run(frames, rate_hz), in_slot, one_by_one=not rate_hz)

    def flooded(self, frames: int, rate_hz: float | None = None) -> Run:
        """Frames in slots: at a rate, or else as fast as they are taken."""
        return self._feed(Run(frames, rate_hz), in_slot=True, one_by_one=False)

    def in_slot(self, number: int) -> tuple[Image, Buffer]:
        """A picture that is in pinned memory already, as if a camera had just put it there."""
        self._filled = self._filled or [self.filled(image) for image in self.images]
        return self._filled[number % len(self._filled)]

    def _feed(self, run: Run, in_slot: bool, one_by_one: bool) -> Run:
        offer, patient = self.scheduler.offer, not run.rate_hz
        self.runs[""] = run
        self.in_slot(0)
        with run.measuring():
            for number in range(run.frames):
                image, buffer = self.in_slot(number)
                if not in_slot:
                    image = self.images[number % len(self.images)]
                due_ns = run.due(number)
                frame = Frame(image, number, arrived_ns=due_ns)
                run.wait_until(due_ns)
                offer("", frame, buffer if in_slot else None, patient)
                if one_by_one:
                    self.settle()
            self.settle()
        return self.runs.pop("")

    def settle(self) -> None:
        self.scheduler.drain(camera="")
        if self.scheduler.fault:
            raise self.scheduler.fault

    def filled(self, image: Image) -> tuple[Image, Buffer]:
        buffer = self.backend.allocate(image.data.size)
        stored = image.stored_in(buffer.array)
        stored.data[:] = image.data
        return stored, buffer

    def _fail(self, frame: Frame, camera: str, model: str, error: FrameError) -> None:
        raise error  # Which stops the pipeline: a frame with no result would pass for a drop.

    def _finish(self, result: Result) -> None:
        task = self.lane.model.task
        messages = [task.pack(topic, result) for topic in task.topics]
        done_ns = monotonic_ns()
        self.last_message = bytes(messages[0]) if task.has_boxes else b""
        if run := self.runs.get(result.camera):
            run.done_ns[result.frame.stamp_ns] = done_ns
