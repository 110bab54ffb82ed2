"""Every frame, in order, through one camera and one model: for recordings rather than robots."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue

from amr_trt.core.backend import Stages
from amr_trt.core.frame import Frame
from amr_trt.core.results import Result
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.pipeline.scheduler import Listener


@dataclass(frozen=True)
class Failure:
    frame: Frame
    reason: str


class SerialPipeline(Pipeline):
    def __init__(self, config: PipelineConfig, stages: Stages | None = None) -> None:
        self._outcomes: SimpleQueue[Result | Failure | BaseException] = SimpleQueue()
        put = self._outcomes.put
        listener = Listener(put, lambda frame, _c, _m, error: put(Failure(frame, str(error))), put)
        super().__init__(config, listener, stages)
        (lane,) = self.lanes.values()
        self.model, self.sensor = lane.model, lane.routes[0].sensor
        self.scheduler.accept()

    def process(self, frames: Iterable[Frame]) -> Iterator[Result | Failure]:
        """Reading the next frame overlaps with the work on the last."""
        for frame in frames:
            self.sensor.prepare(frame)
            self.scheduler.offer(self.config.cameras[0].name, frame, patient=True)
            yield from self._finished()
        self.scheduler.drain()
        yield from self._finished()

    def _finished(self) -> Iterator[Result | Failure]:
        while not self._outcomes.empty():
            outcome = self._outcomes.get()
            if isinstance(outcome, BaseException):
                raise outcome
            yield outcome
