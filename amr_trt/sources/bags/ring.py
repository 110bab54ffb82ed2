"""The last seconds of messages, in memory, until they are wanted as a bag."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from time import monotonic_ns
from typing import NamedTuple

import numpy as np

from amr_trt.frames.frame import Frame
from amr_trt.sources.bags.message import Topic
from amr_trt.sources.pack import pack_image

_ENTRY_BYTES = 256  # Python's own, so that small messages count too.
_MOST_STANDING = 256


class Entry(NamedTuple):
    """A message that is a function is packed only if it is ever saved."""

    topic: Topic
    arrived_ns: int
    message: bytes | Callable[[], bytes]
    size_bytes: int
    subject: Hashable = None


class Ring:
    """Call `trim` often, so that no frame waits while an old one is freed."""

    def __init__(self, seconds: float, limit_bytes: int) -> None:
        self._span_ns, self._limit_bytes = round(seconds * 1e9), limit_bytes
        self._entries: deque[Entry] = deque()
        self._standing: dict[tuple[Topic, Hashable], Entry] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, topic: Topic, message: bytes, subject: Hashable = None) -> None:
        """It copies nothing. One with a `subject` holds, however old, until the next about it."""
        self._append(Entry(topic, monotonic_ns(), message, len(message) + _ENTRY_BYTES, subject))

    def add_copy(self, topic: Topic, message: memoryview, arrived_ns: int) -> None:
        """For one whose buffer will be used again. NumPy copies without the GIL."""
        kept = np.frombuffer(message, np.uint8).copy()
        self._append(Entry(topic, arrived_ns, kept.tobytes, kept.size + _ENTRY_BYTES))
        self.trim()

    def add_frame(self, topic: Topic, frame: Frame) -> None:
        """It copies the pixels, since their buffer will be used again."""
        pixels = frame.image.data.copy()
        packed = partial(pack_image, replace(frame, image=frame.image.stored_in(pixels)))
        self._append(Entry(topic, frame.arrived_ns, packed, pixels.size + _ENTRY_BYTES))
        self.trim()

    def fill(self) -> tuple[float, int]:
        """The seconds and the bytes that it holds."""
        with self._lock:
            span_ns = monotonic_ns() - self._entries[0].arrived_ns if self._entries else 0
            return span_ns / 1e9, self._bytes

    def trim(self) -> None:
        entries, oldest_ns, old = self._entries, monotonic_ns() - self._span_ns, []
        with self._lock:
            while entries and (
                self._bytes > self._limit_bytes or entries[0].arrived_ns < oldest_ns
            ):
                old.append(entry := entries.popleft())  # They are freed outside the lock.
                self._bytes -= entry.size_bytes
                if entry.subject is not None:
                    self._stand(entry)

    def snapshot(self) -> deque[Entry]:
        self.trim()
        with self._lock:
            entries, standing = self._entries.copy(), list(self._standing.values())
        if entries:
            start_ns = min(entry.arrived_ns for entry in entries) - 1
            entries.extendleft(each._replace(arrived_ns=start_ns) for each in reversed(standing))
        return entries

    def _append(self, entry: Entry) -> None:
        with self._lock:
            self._entries.append(entry)
            self._bytes += entry.size_bytes
        if self._bytes > 1.25 * self._limit_bytes:  # The trimming thread has not kept up.
            self.trim()

    def _stand(self, entry: Entry) -> None:
        key = entry.topic, entry.subject
        self._standing.pop(key, None)  # To keep them in order.
        self._standing[key] = entry
        if len(self._standing) > _MOST_STANDING:
            del self._standing[next(iter(self._standing))]
