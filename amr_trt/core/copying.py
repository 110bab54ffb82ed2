"""Copying a picture, with a second core where that is faster.

One core cannot use all of some machines' memory speed. On others it can, or a sleeping core takes
too long to wake. So each camera's frames try both ways now and then, and the faster one is kept.
A third core costs more to wake than it saves.
"""

import os
import threading
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.image import Image
from amr_trt.core.process import raise_thread

TURNS, TRIAL_EVERY = 12, 4096  # In frames. The slower way gets too few of them to show in a p99.
_FEWEST_CORES = 4
_SMALLEST_SHARED = 2**20  # Less is copied before the helper has woken.
_HELPERS_PART = 0.44  # Under half, as it must wake first.
_WORTH_A_CORE = 0.9  # Of the time without it.

Rows = NDArray[np.bool_] | None  # Those to copy. None means all.


class _Share:
    """Part of a copy, for whichever thread reaches it first."""

    __slots__ = ("_lock", "_work")

    def __init__(self, source: NDArray[Any], target: NDArray[Any], rows: Rows, part: slice) -> None:
        self._lock = threading.Lock()
        self._work = [(source[part], target[part], True if rows is None else rows[part])]

    def finish(self) -> None:
        """Once this returns, no thread touches the memory again."""
        with self._lock:
            for source, target, rows in self._work:
                np.copyto(target, source, where=rows)
            self._work.clear()


class CopyHelper:
    """A thread that sleeps between frames. If it is late, it finds its share done."""

    def __init__(self, realtime_priority: int = 0) -> None:
        self.inbox: SimpleQueue[_Share | None] = SimpleQueue()
        self._thread = threading.Thread(
            None, self._serve, "copy", (realtime_priority,), daemon=True
        )
        self._thread.start()

    @staticmethod
    def is_affordable() -> bool:
        return len(os.sched_getaffinity(0)) >= _FEWEST_CORES

    def close(self) -> None:
        self.inbox.put(None)
        self._thread.join()

    def _serve(self, realtime_priority: int) -> None:
        raise_thread(realtime_priority)  # A frame's thread may wait for this one.
        while share := self.inbox.get():
            with suppress(Exception):  # The frame's thread meets it too, and reports it.
                share.finish()


class Copier:
    """For one camera's frames."""

    def __init__(self, helper: CopyHelper | None, rows: Rows) -> None:
        self._helper, self._rows = helper, rows
        self._seconds = np.zeros((TURNS, 2))  # Alone, and helped.
        self._frames, self.is_helped = 0, False

    def copy(self, source: Image, target: Image) -> None:
        if self._helper is None or source.data.size < _SMALLEST_SHARED:
            self._copy(source, target, None)
            return
        number, self._frames = self._frames, (self._frames + 1) % TRIAL_EVERY
        if number >= self._seconds.size:
            self._copy(source, target, self._helper if self.is_helped else None)
            return
        started_s = perf_counter()
        self._copy(source, target, self._helper if number % 2 else None)
        self._seconds.flat[number] = perf_counter() - started_s
        if number == self._seconds.size - 1:
            # The upper quartile: a helper that is often late loses, and one stall decides nothing.
            alone_s, helped_s = np.sort(self._seconds, axis=0)[TURNS * 3 // 4]
            self.is_helped = bool(helped_s < _WORTH_A_CORE * alone_s)

    def _copy(self, image: Image, stored: Image, helper: CopyHelper | None) -> None:
        source, target, rows = image.data, stored.data, self._rows
        if rows is not None:
            row = np.dtype((np.void, image.step))
            source, target = source.view(row), target.view(row)
        if helper is None:
            np.copyto(target, source, where=True if rows is None else rows)
            return
        cut = int(len(source) * _HELPERS_PART)
        given = _Share(source, target, rows, slice(cut))
        kept = _Share(source, target, rows, slice(cut, None))
        try:
            helper.inbox.put(given)
            kept.finish()
        finally:  # Even after Ctrl-C, as the buffer may then be freed.
            given.finish()
