"""A call in a process of its own, so that a crash or a hang costs only that call."""

import ctypes
import logging
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import TypeVar, cast

from amr_trt.core.errors import GpuFault, UserError

_PROGRESS_EVERY_S = 10
_PR_SET_PDEATHSIG = 1

Answer = TypeVar("Answer")

log = logging.getLogger(__name__)


class ChildFailed(UserError):
    pass


class ChildTimedOut(ChildFailed):
    pass


def run_child(what: str, call: Callable[[], Answer], timeout_s: float) -> Answer:
    """`call` and its answer must pickle. Files carry them, as a pipe can outlive a child."""
    with TemporaryFile() as job, TemporaryFile() as answer, TemporaryFile() as errors:
        pickle.dump(call, job)
        job.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-m", __name__, str(os.getpid())],
            stdin=job,
            stdout=answer,
            stderr=errors,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        try:
            _wait(child, what, timeout_s)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # With the builder that it started.
            child.wait()
        if child.returncode < 0:
            raise ChildFailed(f"It crashed: {signal.strsignal(-child.returncode)}.")
        if child.returncode:
            errors.seek(0)
            lines = errors.read().decode(errors="replace").strip().splitlines()
            raise ChildFailed(lines[-1] if lines else f"It ended with status {child.returncode}.")
        answer.seek(0)
        return cast(Answer, pickle.load(answer))


def _wait(child: "subprocess.Popen[bytes]", what: str, timeout_s: float) -> None:
    started = time.monotonic()
    while (left_s := started + timeout_s - time.monotonic()) > 0:
        with suppress(subprocess.TimeoutExpired):
            child.wait(min(left_s, _PROGRESS_EVERY_S))
            return
        log.info("Still at %s: %.0f s.", what, time.monotonic() - started)
    raise ChildTimedOut(f"It was stopped after {timeout_s:.0f} s. `--timeout` allows it longer.")


def die_with_parent() -> None:
    """No orphan may hold the GPU. Short of memory, the kernel must end us, and not the parent."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _child() -> None:
    die_with_parent()
    if os.getppid() != int(sys.argv[1]):
        sys.exit("The parent died while this process was starting.")
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # Libraries print to stdout.
        try:
            pickle.dump(pickle.load(sys.stdin.buffer)(), answer)
        except (UserError, GpuFault) as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)  # After a fault, CUDA's clean-up would print over the reason.
    os._exit(0)  # A library's crash while unloading says nothing of the answer.


if __name__ == "__main__":
    _child()
