"""Keeping the operating system and the interpreter out of a frame's way."""

import ctypes
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from amr_trt.core.errors import UserError

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def pin_process(cores: tuple[int, ...]) -> None:
    """Every thread there is now; later ones inherit it."""
    if not cores:
        return

    def granted() -> set[int]:
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
        return os.sched_getaffinity(0)

    with ThreadPoolExecutor(1) as spare_thread:
        allowed = spare_thread.submit(granted).result()
    if not allowed.issuperset(cores):
        raise UserError(
            f"`cpu_affinity` is {list(cores)}, but this process may use only {sorted(allowed)}. "
            "Choose among those, or widen the container's cpuset or the power mode."
        )
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def raise_thread(realtime_priority: int) -> None:
    if realtime_priority:
        policy = os.SCHED_FIFO | os.SCHED_RESET_ON_FORK  # Not for the overlay's thread.
        os.sched_setscheduler(0, policy, os.sched_param(realtime_priority))


def check_realtime(realtime_priority: int) -> None:
    with ThreadPoolExecutor(1) as spare_thread:
        if error := spare_thread.submit(raise_thread, realtime_priority).exception():
            raise UserError(
                f"`realtime_priority` {realtime_priority} is not permitted ({error}). Raise the "
                "`rtprio` limit (in Docker: `--ulimit rtprio=99 --cap-add SYS_NICE`), or set 0."
            )


def keep_freed_memory() -> None:
    """glibc hands each image-sized block back to the kernel, and then faults in every page of the
    next. ROS makes such blocks for every frame, so this is much of a topic's latency."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # The most that it allows.
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
        mallopt(_M_TOP_PAD, 64 * 2**20)  # Keeps a thread's emptied heap too.


def settle_interpreter() -> None:
    """For a process of our own, once it has started. A library must not do this to its host."""
    keep_freed_memory()
    # A full collection walks every module's objects, for tens of milliseconds. Frozen, they are
    # skipped, and the few cycles that ROS makes later are still freed.
    gc.collect()
    gc.freeze()
    # By default a busy thread keeps the GIL for 5 ms, which is several frames.
    sys.setswitchinterval(0.0002)
