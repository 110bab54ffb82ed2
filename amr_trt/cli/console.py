"""What a command says while it works."""

import logging
import sys
from collections.abc import Iterable

from tqdm import tqdm

from amr_trt.replay.progress import Item


class _AboveProgress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), sys.stderr)


_HANDLER = _AboveProgress()


def log_to_stderr() -> None:
    logger = logging.getLogger("amr_trt")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)


def progress(items: Iterable[Item], total: int | None, what: str = "") -> Iterable[Item]:
    """A bar on a terminal, and an occasional line in a log."""
    every_s = 0.1 if sys.stderr.isatty() else 10.0
    shown: Iterable[Item] = tqdm(
        items,
        what,
        total,
        leave=False,
        unit="it" if what else " frames",
        mininterval=every_s,
        delay=every_s,
    )
    return shown
