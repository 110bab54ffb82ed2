"""One file of a bag, and how to read it in order of time with little of it in memory."""

import heapq
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO

from amr_trt.sources.bags.damage import DAMAGE, written_size
from amr_trt.sources.bags.message import Message, Topic

ALL_TIME = range(-(2**63), 2**63 - 1)
_BLOCK_BYTES = 2**20

log = logging.getLogger(__name__)


class Storage(ABC):
    """It keeps no file open. `unfinished` is known at once, and `damaged` only by reading."""

    def __init__(self) -> None:
        self.counts: Counter[Topic] = Counter()
        self.span_ns: tuple[int, int] | None = None
        self.unfinished = self.damaged = False

    @abstractmethod
    def messages(self, path: Path, topics: frozenset[Topic], times_ns: range) -> Iterator[Message]:
        """In order of time, and then as they were written."""

    def _check_count(self, found: Counter[Topic], topics: frozenset[Topic]) -> None:
        """After all of their messages should have been found."""
        self.damaged |= any(found[topic] < self.counts[topic] for topic in topics)

    def _include(self, first_ns: int, last_ns: int) -> None:
        known = self.span_ns or (first_ns, last_ns)
        self.span_ns = min(known[0], first_ns), max(known[1], last_ns)


@dataclass(slots=True)
class Block:
    """The bytes from `start` to `end`. `topics` is None where the index does not say."""

    start: int
    end: int
    first_ns: int
    last_ns: int
    topics: frozenset[Topic] | None


class BlockStorage(Storage):
    """A run of records. Its index lists the blocks; without one, we read it through to do so."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._blocks: list[Block] = []
        self._declared = 0  # Messages, by an index that is of no other use.
        with path.open("rb") as file:
            self._size = written_size(file)
            if not self._read_index(file):
                log.info("%s has no index, so it is read through to make one.", path.name)
                self.counts.clear()
                self._blocks.clear()
                self._scan(file)
                self.damaged |= self.counts.total() < self._declared
        for block in self._blocks:
            self._include(block.first_ns, block.last_ns)
            self.damaged |= not block.first_ns <= block.last_ns < ALL_TIME.stop
        self._blocks.sort(key=lambda block: block.first_ns)

    @abstractmethod
    def _read_index(self, file: BinaryIO) -> bool:
        """Fills `counts` and the blocks; or else leaves `file` at the first record."""

    @abstractmethod
    def _record(self, file: BinaryIO) -> Iterator[Message]:
        """The next record's whole messages. Even on an error, it moves past it or to the end."""

    def messages(self, path: Path, topics: frozenset[Topic], times_ns: range) -> Iterator[Message]:
        waiting: list[tuple[int, int, int, Message]] = []
        found: Counter[Topic] = Counter()
        numbers, skipped = count(), False
        with path.open("rb") as file:
            for block in self._blocks:
                if block.topics is not None and not block.topics & topics:
                    continue
                if block.last_ns < times_ns.start or block.first_ns >= times_ns.stop:
                    skipped = True
                    continue
                while waiting and waiting[0][:2] < (block.first_ns, block.start):
                    yield heapq.heappop(waiting)[-1]
                held = 0
                for message in self._read(file, block.start, block.end):
                    held += 1
                    if message.topic not in topics:
                        continue
                    found[message.topic] += 1
                    if message.logged_ns in times_ns:
                        place = message.logged_ns, block.start, next(numbers)
                        heapq.heappush(waiting, (*place, message))
                    elif not block.first_ns <= message.logged_ns <= block.last_ns:
                        self.damaged = True  # Its time or the index's is wrong.
                self.damaged |= block.topics is not None and not held
        if not skipped:
            self._check_count(found, topics)
        while waiting:
            yield heapq.heappop(waiting)[-1]

    def _read(self, file: BinaryIO, start: int, end: int) -> Iterator[Message]:
        self.damaged |= start >= self._size
        file.seek(min(start, self._size))
        while file.tell() < min(end, self._size):
            try:
                yield from self._record(file)
            except DAMAGE:
                self.damaged = True

    def _scan(self, file: BinaryIO) -> None:
        while (start := file.tell()) < self._size:
            times_ns, topics = [], set()
            for message in self._read(file, start, start + _BLOCK_BYTES):
                self.counts[message.topic] += 1
                times_ns.append(message.logged_ns)
                topics.add(message.topic)
            if times_ns:
                span_ns = min(times_ns), max(times_ns)
                self._blocks.append(Block(start, file.tell(), *span_ns, frozenset(topics)))
