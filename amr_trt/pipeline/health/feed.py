"""What a sensor's thread leaves behind for health to judge, and a camera's way to its models."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from amr_trt.core.backend import Buffer
from amr_trt.core.checks import Inspector
from amr_trt.core.frame import Frame
from amr_trt.core.observers import Observers
from amr_trt.pipeline.scheduler import Scheduler


class Tally:
    """The sensor's thread counts and keeps. One other thread asks for samples and takes them."""

    def __init__(self, name: str, inspector: type[Inspector], loops: bool = False) -> None:
        """`name` is its topic or device. One that `loops` is a file, which starts again."""
        self.name, self.inspector, self.loops = name, inspector, loops
        self.received = self.malformed = self.backward = 0
        self.complaint = ""  # About the last malformed frame.
        self.wanted = 0  # How many of the next frames to keep.
        self._stamp_ns = -(2**63)
        self._kept: deque[tuple[Frame, Callable[[], None] | None]] = deque()

    def note_stamp(self, frame: Frame) -> None:
        if frame.stamp_ns < self._stamp_ns:
            self.backward += 1
        self._stamp_ns = frame.stamp_ns

    def keep(self, frame: Frame, release: Callable[[], None] | None = None) -> None:
        """If a sample is wanted. `release` is called once the payload is no longer needed."""
        if self.wanted:
            self.wanted -= 1
            self._kept.append((frame, release))
        elif release:
            release()

    def drop(self, complaint: str) -> None:
        self.complaint = complaint
        self.malformed += 1

    def samples(self) -> Iterator[Frame]:
        """Each one's payload lasts until the next is taken."""
        while self._kept:
            frame, release = self._kept.popleft()
            try:
                yield frame
            finally:
                if release:
                    release()


class Feed(Tally):
    def __init__(
        self, camera: str, scheduler: Scheduler, name: str = "", loops: bool = False
    ) -> None:
        self._camera, self._scheduler = camera, scheduler
        self.sensor = scheduler.sensor(camera)
        super().__init__(name or camera, self.sensor.inspector, loops)
        self.arriving: Observers[[Frame]] = Observers()  # Before any model has it.
        self.offered: Observers[[Frame]] = Observers()  # A payload lasts only for the call.

    def offer(self, frame: Frame, buffer: Buffer | None = None) -> None:
        """A payload that cannot be decoded raises `FrameError`."""
        self.sensor.prepare(frame)
        self.note_stamp(frame)
        self.arriving.notify(frame)
        if not (self.wanted or self.offered):
            self._scheduler.offer(self._camera, frame, buffer)
            return
        keep = buffer is not None  # Other memory lasts as long as its frame.
        shared = self._scheduler.offer(self._camera, frame, buffer, keep=keep)
        try:
            self.offered.notify(frame)
        finally:
            self.keep(frame, partial(self._scheduler.release, shared) if keep else None)
