"""The last seconds of messages, in memory, until they are wanted as a bag.

Where they do not fit, frames are thinned out. Those that stay are exact, which a replay needs,
and cost the robot no time to encode.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, MutableSequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from time import monotonic_ns

import numpy as np

from amr_trt.core.cdr import pack_image, unpack_header
from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.results import Tensor
from amr_trt.sources.bags.message import Topic

PEOPLE = Topic("people", "float32")  # Their corners in one frame, for its mask. No bag has it.
_ENTRY_BYTES = 256  # Python's own, so that small messages count too.
_LEAD_NS = 10**8  # A frame's depth and pose may come before it.
_MOST_AHEAD = 8  # Depth images whose frames may yet come.
# A frame goes where it leaves the least gap. These make that gap count for more.
_ANSWERED, _MASKABLE, _IN_USE = 4, 10**3, 10**6


@dataclass(slots=True)
class Entry:
    """A message that is a function is packed only if it is ever saved."""

    topic: Topic
    arrived_ns: int
    message: bytes | Callable[[], bytes]
    size_bytes: int
    latched: bool = False  # It holds, however old, until its topic's next.
    camera: str = ""  # The image topic that it is on or belongs to.
    stamp_ns: int = 0
    thins: bool = False
    answered: bool = False  # A frame that has a result.
    maskable: bool = False  # A frame whose people are known.
    covers_ns: int = 0  # How long after it the frames were thinned out.

    def packed(self) -> bytes:
        return self.message() if callable(self.message) else self.message


@dataclass
class _CameraRows:
    """`beside` holds what is of use only with its frame, such as depth and masks, by topic."""

    frames: list[Entry] = field(default_factory=list)
    beside: defaultdict[Topic, list[Entry]] = field(default_factory=lambda: defaultdict(list))

    @property
    def rows(self) -> list[list[Entry]]:
        return [self.frames, *self.beside.values()]

    def size_bytes(self) -> int:
        return sum(entry.size_bytes for row in self.rows for entry in row)

    def answer(self, result: Entry) -> None:
        for frame in reversed(self.frames[-64:]):
            if result.topic == PEOPLE:
                frame.maskable |= frame.arrived_ns == result.arrived_ns
            elif frame.stamp_ns == result.stamp_ns and not frame.answered:
                frame.answered = True
                return

    def thin(self, in_use: Collection[int]) -> Entry:
        """Takes out a frame between the first and the last."""
        frames = self.frames
        costs = [
            (after.arrived_ns - before.arrived_ns)
            * (_IN_USE if frame.stamp_ns in in_use else _ANSWERED if frame.answered else 1)
            * (_MASKABLE if frame.maskable else 1)
            for before, frame, after in zip(frames, frames[1:], frames[2:], strict=False)
        ]
        before = frames[at := costs.index(min(costs))]
        gone = frames.pop(at + 1)
        before.covers_ns = gone.arrived_ns + gone.covers_ns - before.arrived_ns
        return gone

    def unneeded(self) -> list[Entry]:
        """Takes out all that is beside the frames, but for the nearest to each."""
        gone, newest_ns = [], self.frames[-1].stamp_ns if self.frames else 0
        wanted_ns = np.array([frame.stamp_ns for frame in self.frames], np.int64)
        for row in filter(None, self.beside.values()):
            stamps_ns = np.array([entry.stamp_ns for entry in row], np.int64)
            order = stamps_ns.argsort(kind="stable")
            halfway_ns = (stamps_ns[order[1:]] + stamps_ns[order[:-1]]) // 2
            spare = np.ones(len(row), bool)
            spare[-_MOST_AHEAD:] = stamps_ns[-_MOST_AHEAD:] <= newest_ns
            spare[order[halfway_ns.searchsorted(wanted_ns)]] = False
            gone += [row.pop(at) for at in reversed(np.flatnonzero(spare).tolist())]
        return gone


class Ring:
    """Call `trim` often. Adding waits for it only where it has fallen far behind.

    `in_use` is for the stamps of the frames that models work on, since one may hang on its frame.
    """

    def __init__(
        self, seconds: float, limit_bytes: int, in_use: Callable[[], Collection[int]] = tuple
    ) -> None:
        self._span_ns, self._limit_bytes = round(seconds * 1e9), limit_bytes
        self._in_use = in_use
        self._new: deque[Entry] = deque()
        self._whole: deque[Entry] = deque()  # Small messages, which are never thinned.
        self._cameras: defaultdict[str, _CameraRows] = defaultdict(_CameraRows)
        self._latched: dict[Topic, Entry] = {}
        self._bytes = self._whole_bytes = 0
        self._short_until_ns = 0
        self._counting, self._trimming = threading.Lock(), threading.RLock()

    def add(self, topic: Topic, message: bytes, latched: bool = False) -> None:
        """It copies nothing, and nor do the next two."""
        self._append(Entry(topic, monotonic_ns(), message, len(message), latched))

    def add_image(
        self, topic: Topic, message: bytes, camera: str = "", arrived_ns: int = 0
    ) -> None:
        """A frame; or, with the image topic as `camera`, what is kept only with its frame."""
        entry = Entry(topic, arrived_ns or monotonic_ns(), message, len(message))
        self._append_thinning(entry, camera or topic.name, _stamp_ns(message))

    def add_shared(self, topic: Topic, message: bytes, cameras: Collection[str]) -> None:
        """It stays while a frame of any of these needs it, and counts towards the share of each."""
        arrived_ns = monotonic_ns()
        for camera in cameras:
            self.add_image(topic, message, camera, arrived_ns)

    def add_result(self, topic: Topic, message: bytes, camera: str, thins: bool) -> None:
        """Its frame is thinned out later than those that no model saw."""
        entry = Entry(topic, monotonic_ns(), message, len(message), False, camera)
        entry.stamp_ns, entry.thins, entry.answered = _stamp_ns(message), thins, True
        self._append(entry)

    def add_people(self, camera: str, frame: Frame, corners: Tensor) -> None:
        """Its frame is thinned out later than any other, which a masked incident leaves out."""
        entry = Entry(PEOPLE, frame.arrived_ns, corners.tobytes(), corners.nbytes, False, camera)
        entry.stamp_ns, entry.answered = frame.stamp_ns, True
        self._append(entry)

    def add_copy(self, topic: Topic, message: memoryview, arrived_ns: int) -> None:
        """A frame whose buffer will be used again. NumPy copies without the GIL."""
        kept = np.frombuffer(message, np.uint8).copy()
        entry = Entry(topic, arrived_ns, kept.tobytes, kept.size)
        self._append_thinning(entry, topic.name, _stamp_ns(bytes(message[:2048])))

    def add_frame(self, topic: Topic, frame: Frame) -> None:
        """It copies the pixels, since their buffer will be used again."""
        pixels = frame.payload.data.copy()
        packed = partial(pack_image, replace(frame, payload=frame.payload.stored_in(pixels)))
        entry = Entry(topic, frame.arrived_ns, packed, pixels.size)
        self._append_thinning(entry, topic.name, frame.stamp_ns)

    def fill(self) -> tuple[float, int]:
        """The seconds and the bytes that it holds."""
        with self._trimming:
            self.trim()
            firsts_ns = [row[0].arrived_ns for row in self._rows()]
            held_bytes = self._whole_bytes + sum(c.size_bytes() for c in self._cameras.values())
        return (monotonic_ns() - min(firsts_ns)) / 1e9 if firsts_ns else 0.0, held_bytes

    @property
    def is_short(self) -> bool:
        """Whether even thinning has left it with fewer seconds than were asked for."""
        return monotonic_ns() < self._short_until_ns

    def trim(self) -> None:
        with self._trimming:
            with self._counting:
                count, held_bytes = len(self._new), self._bytes
            for _ in range(count):
                self._sort_in(self._new.popleft())
            left_bytes = held_bytes - sum(entry.size_bytes for entry in self._expired())
            spare = self._spare()
            while left_bytes > self._limit_bytes:
                left_bytes -= sum(entry.size_bytes for entry in next(spare))
            with self._counting:
                self._bytes -= held_bytes - left_bytes

    def snapshot(self) -> deque[Entry]:
        """In order of arrival."""
        with self._trimming:
            self.trim()
            once = {(e.topic, e.arrived_ns, id(e.message)): e for e in chain(*self._rows())}
            entries = deque(sorted(once.values(), key=lambda entry: entry.arrived_ns))
            if entries:
                start_ns = entries[0].arrived_ns - 1
                entries.extendleft(replace(e, arrived_ns=start_ns) for e in self._latched.values())
        return entries

    def _append_thinning(self, entry: Entry, camera: str, stamp_ns: int) -> None:
        entry.camera, entry.stamp_ns, entry.thins = camera, stamp_ns, True
        self._append(entry)

    def _append(self, entry: Entry) -> None:
        entry.size_bytes += _ENTRY_BYTES
        with self._counting:
            self._new.append(entry)
            self._bytes += entry.size_bytes
        if self._bytes > 1.25 * self._limit_bytes:  # The trimming thread has not kept up.
            self.trim()

    def _rows(self) -> list[MutableSequence[Entry]]:
        rows = (row for camera in self._cameras.values() for row in camera.rows)
        return [row for row in (self._whole, *rows) if row]

    def _sort_in(self, entry: Entry) -> None:
        if entry.answered:
            self._cameras[entry.camera].answer(entry)
        if not entry.thins:
            self._whole.append(entry)
            self._whole_bytes += entry.size_bytes
        elif entry.camera == entry.topic.name:
            self._cameras[entry.camera].frames.append(entry)
        else:
            self._cameras[entry.camera].beside[entry.topic].append(entry)

    def _expired(self) -> Iterator[Entry]:
        """A frame stays while any that it stands for would, and so does all that came after it."""
        oldest_ns = start_ns = monotonic_ns() - self._span_ns
        for frames in (camera.frames for camera in self._cameras.values()):
            while frames and (
                frames[0].arrived_ns + min(frames[0].covers_ns, self._span_ns // 4) < oldest_ns
            ):
                yield frames.pop(0)
            if frames and frames[0].covers_ns:
                start_ns = min(start_ns, frames[0].arrived_ns - _LEAD_NS)
        for row in self._rows():
            while row and row[0].arrived_ns < start_ns:
                yield self._pop_first(row)

    def _spare(self) -> Iterator[list[Entry]]:
        """Takes out more each time, beginning with what is missed least."""
        cameras = self._cameras.values()
        yield from map(_CameraRows.unneeded, cameras)
        in_use = self._in_use()
        while True:
            thick = [camera for camera in cameras if len(camera.frames) > 2]
            if thick and self._whole_bytes < self._limit_bytes / 2:
                camera = max(thick, key=_CameraRows.size_bytes) if thick[1:] else thick[0]
                yield [camera.thin(in_use), *camera.unneeded()]
            else:
                oldest = self._pop_first(min(self._rows(), key=lambda row: row[0].arrived_ns))
                self._short_until_ns = oldest.arrived_ns + self._span_ns
                yield [oldest]

    def _pop_first(self, row: MutableSequence[Entry]) -> Entry:
        entry = row[0]
        del row[0]
        if not entry.thins:
            self._whole_bytes -= entry.size_bytes
        if entry.latched:
            self._latched[entry.topic] = entry
        return entry


def _stamp_ns(message: bytes) -> int:
    try:
        return unpack_header(message)[0]
    except FrameError:  # A malformed frame may be the very incident.
        return 0
