"""Calls for real child processes, which must be able to import them."""

import os
import signal
import sys
import time
from functools import partial

from amr_trt.core.child import run_child, warn_parent


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("It never happened.")


def note_pid_and_wait(folder):
    (folder / "part").write_text(str(os.getpid()))
    (folder / "part").rename(folder / "pid")
    until((folder / "go").exists)
    return "done"


def pause_a_child_for_good(folder):
    run_child("it", partial(note_pid_and_wait, folder), is_hot=(folder / "pid").exists)


def warn_and_crash():
    print("The reason.", file=sys.stderr, flush=True)
    warn_parent("Mind this.")
    os.kill(os.getpid(), signal.SIGKILL)
