"""Recorded frames through the pipeline, with each one that gives no result accounted for."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator

from amr_trt.frames.frame import Frame
from amr_trt.frames.results import Result
from amr_trt.pipeline.serial import Failure, SerialPipeline
from amr_trt.sources.files import Unreadable

log = logging.getLogger(__name__)


def replay(
    pipeline: SerialPipeline, inputs: Iterable[Frame | Unreadable]
) -> Iterator[Result | Unreadable]:
    dropped: deque[Unreadable] = deque()

    def drop(unreadable: Unreadable) -> None:
        log.warning("Dropped %s: %s", unreadable.source, unreadable.reason)
        dropped.append(unreadable)

    def frames() -> Iterator[Frame]:
        for item in inputs:
            if isinstance(item, Unreadable):
                drop(item)
            else:
                yield item

    for outcome in pipeline.process(frames()):
        if isinstance(outcome, Failure):
            drop(Unreadable(outcome.frame.source, outcome.reason))
        else:
            yield outcome
    yield from dropped
