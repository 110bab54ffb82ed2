"""A call in a process of its own, so that a crash or a hang costs only that call."""

import ctypes
import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple, TypeVar, cast

from amr_trt.core.errors import GpuFault, UserError

_PROGRESS_EVERY_S = 10
_HEAT_EVERY_S = 0.25
_PR_SET_PDEATHSIG = 1
_WARNING = "amr_trt warns: "  # Marks our lines among the libraries' own.

Answer = TypeVar("Answer")

log = logging.getLogger(__name__)


class ChildFailed(UserError):
    """`status` is the child's exit code, or minus the signal that ended it."""

    def __init__(self, message: str, status: int = 0, last_line: str = "") -> None:
        super().__init__(message)
        self.status, self.last_line = status, last_line


class ChildTimedOut(ChildFailed):
    pass


class ChildWording(NamedTuple):
    """The lines that are logged while a child runs. Each `%s` stands for what it does."""

    progress: str = "Still at %s: %.0f s."
    pause: str = "Pausing %s until the board cools."
    resume: str = "Going on with %s."


_PLAIN_WORDING = ChildWording()


def run_child(
    what: str,
    call: Callable[[], Answer],
    timeout_s: float = math.inf,
    is_hot: Callable[[], bool] = bool,
    wording: ChildWording = _PLAIN_WORDING,
) -> Answer:
    """`call` and its answer must pickle.

    The child stands still while the board `is_hot`, and that time does not count towards
    `timeout_s`. If `is_hot` raises, the child is killed. It never outlives this process.
    """
    with _files(call) as (job, answer, errors):
        child = subprocess.Popen(
            [sys.executable, "-m", __name__, str(os.getpid())],
            stdin=job,
            stdout=answer,
            stderr=errors,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        try:
            _attend(child, what, timeout_s, lambda: is_hot() and _was_read(job), wording)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # With any program that it started.
            child.wait()
        errors.seek(0)
        last_line = _pass_on_warnings(what, errors.read().decode(errors="replace"))
        if status := child.returncode:
            if status < 0:
                raise ChildFailed(f"It crashed: {signal.strsignal(-status)}.", status, last_line)
            raise ChildFailed(last_line or f"It ended with status {status}.", status, last_line)
        answer.seek(0)
        return cast(Answer, pickle.load(answer))


def warn_parent(text: str) -> None:
    """In a child. Its parent logs the warning at the end, even if the child crashes."""
    print(_WARNING + text, file=sys.stderr, flush=True)


@contextmanager
def _files(call: Callable[[], object]) -> Iterator[list[IO[bytes]]]:
    """For the job, the answer and the errors. They are not pipes, which can outlive a child."""
    with ExitStack() as stack:
        try:
            files: list[IO[bytes]] = [stack.enter_context(TemporaryFile()) for _ in range(3)]
            pickle.dump(call, files[0])
            files[0].seek(0)
        except OSError as error:
            with suppress(OSError):  # Closing tries to write again.
                stack.close()
            raise UserError(
                f"Cannot write in the temporary folder: {error.strerror}. "
                "Set TMPDIR to one with room."
            ) from None
        yield files


def _was_read(job: IO[bytes]) -> bool:
    """A child reads only once it is tied to its parent. Paused sooner, it could stay for good."""
    return os.lseek(job.fileno(), 0, os.SEEK_CUR) > 0  # The two share the file's position.


def _attend(
    child: "subprocess.Popen[bytes]",
    what: str,
    timeout_s: float,
    must_pause: Callable[[], bool],
    wording: ChildWording,
) -> None:
    started_s = reported_s = checked_s = time.monotonic()
    left_s, paused = timeout_s, False
    while left_s > 0:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_HEAT_EVERY_S if paused else min(left_s, _HEAT_EVERY_S))
            return
        now_s = time.monotonic()
        if not paused:
            left_s -= now_s - checked_s
        checked_s = now_s
        if must_pause() != paused:
            paused = not paused
            os.killpg(child.pid, signal.SIGSTOP if paused else signal.SIGCONT)
            log.info(wording.pause if paused else wording.resume, what)
        if not paused and now_s - reported_s >= _PROGRESS_EVERY_S:
            log.info(wording.progress, what, now_s - started_s)
            reported_s = now_s
    raise ChildTimedOut(f"It was stopped after {timeout_s:.0f} s. `--timeout` allows it longer.")


def _pass_on_warnings(what: str, printed: str) -> str:
    """Gives the last of the other lines, which says why a child failed."""
    last_line = ""
    for line in printed.strip().splitlines():
        if line.startswith(_WARNING):
            log.warning("%s: %s", what, line.removeprefix(_WARNING))
        else:
            last_line = line
    return last_line


def _die_with_parent(parent: int) -> None:
    """No orphan may hold the GPU. Short of memory, the kernel must end us, and not the parent."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit("The parent died while this process was starting.")
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _child() -> None:
    _die_with_parent(int(sys.argv[1]))
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # Libraries print to stdout.
        try:
            call = pickle.load(sys.stdin.buffer)
            os.ftruncate(0, 0)  # The job can hold a whole graph.
            pickle.dump(call(), answer)
        except (UserError, GpuFault) as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)  # After a fault, CUDA's clean-up would print over the reason.
    os._exit(0)  # A library's crash while unloading says nothing of the answer.


if __name__ == "__main__":
    _child()
