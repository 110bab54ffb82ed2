"""Ctrl-C and SIGTERM, which Python may raise between any two steps of the main thread."""

import re
import signal
import threading
from traceback import walk_stack
from types import FrameType

_AGAIN_S = 0.05
_LOSES = re.compile(r"<frozen importlib|weakref(set)?\.py:|:__del__$")


def postponed(number: int, frame: FrameType | None) -> bool:
    """For a handler that would raise. If that would be lost now, the signal is sent again shortly.

    A library that is being imported makes an ImportError of it, or takes it for a module that is
    missing and goes on. Python only prints what a finaliser raises.
    """
    codes = [each.f_code for each, _ in walk_stack(frame)] if frame else []
    if not any(_LOSES.search(f"{code.co_filename}:{code.co_name}") for code in codes):
        return False
    again = threading.Timer(_AGAIN_S, signal.pthread_kill, [threading.get_ident(), number])
    again.daemon = True
    again.start()
    return True


def interrupt(number: int, frame: FrameType | None) -> None:
    if not postponed(number, frame):
        raise KeyboardInterrupt
