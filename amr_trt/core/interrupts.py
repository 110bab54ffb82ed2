"""Ctrl-C and SIGTERM, which Python may raise between any two steps of the main thread."""

import re
import signal
import threading
from traceback import walk_stack
from types import FrameType

_AGAIN_S = 0.05
# A library that is being imported makes an ImportError of an interrupt, or takes it for a module
# that is missing and goes on. Python only prints what a finaliser raises. A thread or a process
# that is half started can be neither stopped nor waited for.
_UNSAFE = re.compile(
    r"^(_frozen_|importlib\._bootstrap|_?weakref|threading:start$|subprocess:__init__$)|:__del__$"
)


def postponed(number: int, frame: FrameType | None, only_in: tuple[str, ...] = ("",)) -> bool:
    """For a handler that would raise. If it had better not, the signal is sent again shortly.

    The main thread must be within a module whose name starts with one of `only_in`.
    """
    calls = [f"{f.f_globals.get('__name__')}:{f.f_code.co_name}" for f, _ in walk_stack(frame)]
    if any(call.startswith(only_in) for call in calls) and not any(map(_UNSAFE.search, calls)):
        return False
    again = threading.Timer(_AGAIN_S, signal.pthread_kill, [threading.get_ident(), number])
    again.daemon = True
    again.start()
    return True


def interrupt(number: int, frame: FrameType | None) -> None:
    if not postponed(number, frame):
        raise KeyboardInterrupt


def ignore_further() -> None:
    """`ros2 launch` repeats Ctrl-C, which would kill Python once its exit unsets the handlers."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
