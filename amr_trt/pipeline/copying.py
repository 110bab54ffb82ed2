"""Copying a frame on as many cores as make it faster.

One core cannot use all of some machines' memory speed. On others it can, or a sleeping core takes
too long to wake. So each camera's frames try every count now and then, and the best one is kept.
"""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.frames.frame import Image
from amr_trt.pipeline.process import raise_thread

MOST_HELPERS = 3
SMALLEST_SHARED = 2**20  # Less is copied before a helper has woken.
TURNS, TRIAL_EVERY = 12, 8192  # In frames. The slower counts get too few of them to show in a p99.
_HEAD_START = 0.2  # Of a frame: what the caller copies while its helpers wake and go back to sleep.
_WORTH_A_CORE = 0.9  # Of the time without it.

Rows = NDArray[np.bool_] | None  # Those to copy. None means all.


class Share:
    """Part of a copy, for whichever thread reaches it first."""

    __slots__ = ("_lock", "_work")

    def __init__(self, source: NDArray[Any], target: NDArray[Any], rows: Rows) -> None:
        self._lock, self._work = threading.Lock(), [(source, target, rows)]

    def finish(self) -> None:
        """Once this returns, no thread touches the memory again."""
        with self._lock:
            for source, target, rows in self._work:
                np.copyto(target, source, where=True if rows is None else rows)
            self._work.clear()


class Helpers:
    """Threads that sleep between frames. One that is late finds its share done."""

    def __init__(self, count: int, realtime_priority: int = 0) -> None:
        self.inboxes: list[SimpleQueue[Share | None]] = [SimpleQueue() for _ in range(count)]
        self._threads = [
            threading.Thread(None, self._serve, "copy", (inbox, realtime_priority), daemon=True)
            for inbox in self.inboxes
        ]
        for thread in self._threads:
            thread.start()

    @staticmethod
    def affordable() -> int:
        """With the caller, they take at most half of the cores."""
        return max(min(len(os.sched_getaffinity(0)) // 2 - 1, MOST_HELPERS), 0)

    def close(self) -> None:
        for inbox, thread in zip(self.inboxes, self._threads, strict=True):
            inbox.put(None)
            thread.join()

    @staticmethod
    def _serve(inbox: "SimpleQueue[Share | None]", realtime_priority: int) -> None:
        raise_thread(realtime_priority)  # A frame's thread may wait for this one.
        while share := inbox.get():
            with suppress(Exception):  # The frame's thread meets it too, and reports it.
                share.finish()


class Copier:
    """For one camera's frames."""

    def __init__(self, helpers: Helpers | None, rows: Rows) -> None:
        self._inboxes, self._rows = helpers.inboxes if helpers else [], rows
        self._seconds = np.zeros((TURNS, len(self._inboxes) + 1))
        self._frames = self.helped_by = 0

    def copy(self, source: Image, target: Image) -> None:
        if not self._inboxes or source.data.size < SMALLEST_SHARED:
            self._shared(source, target, 0)
            return
        number, self._frames = self._frames, (self._frames + 1) % TRIAL_EVERY
        if number >= self._seconds.size:
            self._shared(source, target, self.helped_by)
            return
        turn, count = divmod(number, self._seconds.shape[1])
        started_s = perf_counter()
        self._shared(source, target, count)
        self._seconds[turn, count] = perf_counter() - started_s
        if number == self._seconds.size - 1:
            # The upper quartile, so that a count which is often late loses, and one stall is free.
            self.helped_by = best_count(np.sort(self._seconds, axis=0)[TURNS * 3 // 4].tolist())

    def _shared(self, image: Image, stored: Image, count: int) -> None:
        source, target, rows = image.data, stored.data, self._rows
        if rows is not None:
            row = np.dtype((np.void, image.step))
            source, target = source.view(row), target.view(row)

        def share(part: slice) -> Share:
            return Share(source[part], target[part], None if rows is None else rows[part])

        each, shares = int(len(source) * (1 - _HEAD_START) / (count + 1)), []
        try:
            for index in range(count):
                shares.append(share(slice(index * each, (index + 1) * each)))
                self._inboxes[index].put(shares[-1])
            share(slice(count * each, None)).finish()
        finally:  # Even after Ctrl-C, as the buffer may then be freed.
            for given in shares:
                given.finish()


def best_count(seconds: Sequence[float]) -> int:
    """Of helpers, given the time that a copy takes with each count."""
    return min(range(len(seconds)), key=lambda count: seconds[count] / _WORTH_A_CORE**count)
