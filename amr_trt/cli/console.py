"""What a command says. Names come from files, bags and other nodes, and must stay text."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from typing import Any, TextIO, TypeVar

from amr_trt.core.errors import one_line
from amr_trt.core.redaction import redact_text

Item = TypeVar("Item")


class _Plain:
    """A stream that passes on lines of text, in whatever encoding the console has."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        lines = "\n".join(map(one_line, text.split("\n")))
        encoding = self.stream.encoding or "utf-8"
        self.stream.write(lines.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def plain_text() -> Iterator[None]:
    """Nothing that is printed meanwhile can send an escape code, or fail to be encoded."""
    out, err = (stream and _Plain(stream) for stream in (sys.stdout, sys.stderr))  # Or closed.
    with redirect_stdout(out), redirect_stderr(err):
        yield


def say(*lines: object, file: TextIO | None = None) -> None:
    """Prints each as one line, even if a name in it holds a line break."""
    print(*(one_line(str(line)) for line in lines), sep="\n", file=file, flush=True)


def _terminal() -> TextIO:
    """For the progress bar, which has to move the cursor."""
    return sys.stderr.stream if isinstance(sys.stderr, _Plain) else sys.stderr


def say_above_progress(*lines: object, file: TextIO | None = None) -> None:
    from tqdm import tqdm

    # It draws the bar anew, which in a log would add a line each time.
    with tqdm.external_write_mode(_terminal()) if sys.stderr.isatty() else nullcontext():
        say(*lines, file=file)


class _AboveProgress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say_above_progress(redact_text(record.getMessage()), file=sys.stderr)


_HANDLER = _AboveProgress()


def log_to_stderr() -> None:
    logger = logging.getLogger("amr_trt")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)


def progress(items: Iterable[Item], total: int | None, what: str = "") -> Iterable[Item]:
    """A bar on a terminal, and an occasional line in a log."""
    from tqdm import tqdm  # It is slow to import, and `health` runs every few seconds.

    every_s = 0.1 if sys.stderr.isatty() else 10.0
    shown: Iterable[Item] = tqdm(
        items,
        one_line(what),
        total,
        file=_terminal(),
        leave=False,
        unit="it" if what else " frames",
        mininterval=every_s,
        delay=0 if sys.stderr.isatty() else every_s,
    )
    return shown
