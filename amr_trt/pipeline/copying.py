"""Copying a frame's rows, on several cores where there are some to spare.

One core cannot fill the memory bus, and this copy takes longer than a small engine.
"""

import os
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from amr_trt.frames.frame import Image

Rows = NDArray[np.bool_]
_WORTH_SHARING_BYTES = 2 * 2**20
_CORES_PER_HELPER = 3
_MAX_HELPERS = 3


class Copier:
    def __init__(self, helpers: int | None = None) -> None:
        if helpers is None:
            helpers = min((len(os.sched_getaffinity(0)) - 2) // _CORES_PER_HELPER, _MAX_HELPERS)
        self._calls: SimpleQueue[_Copy | None] = SimpleQueue()
        self._helpers = [
            threading.Thread(target=self._help, name="copy", daemon=True) for _ in range(helpers)
        ]
        for helper in self._helpers:
            helper.start()

    def copy(self, source: Image, target: Image, rows: Rows | None) -> None:
        """Only `rows`, if they are given."""
        shared = source.data.size >= _WORTH_SHARING_BYTES
        helpers = len(self._helpers) if shared else 0
        # More parts than threads, so that a helper that wakes late only takes fewer.
        work = _Copy(source, target, rows, 2 * helpers + 1)
        for _ in range(helpers):
            self._calls.put(work)
        work.take_parts()
        work.wait()

    def close(self) -> None:
        for _ in self._helpers:
            self._calls.put(None)
        for helper in self._helpers:
            helper.join()

    def _help(self) -> None:
        while work := self._calls.get():
            work.take_parts()
            del work  # It holds the frame's message.


class _Copy:
    def __init__(self, source: Image, target: Image, rows: Rows | None, parts: int) -> None:
        unit = np.uint8 if rows is None else np.dtype((np.void, source.step))
        self._source, self._target, self._rows = (
            source.data.view(unit),
            target.data.view(unit),
            rows,
        )
        self._length = -(-len(self._source) // parts)
        self._starts = deque(range(0, len(self._source), self._length))
        self._count = len(self._starts)
        self._done: SimpleQueue[Exception | None] = SimpleQueue()

    def take_parts(self) -> None:
        with suppress(IndexError):  # None is left.
            while True:
                start = self._starts.popleft()
                part = slice(start, start + self._length)
                try:
                    wanted = True if self._rows is None else self._rows[part]
                    np.copyto(self._target[part], self._source[part], where=wanted)
                    self._done.put(None)
                except Exception as error:
                    self._done.put(error)

    def wait(self) -> None:
        for error in [self._done.get() for _ in range(self._count)]:
            if error:
                raise error
