"""What a command says while it works."""

import logging
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


class _AboveProgress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), sys.stderr)


_HANDLER = _AboveProgress()


def log_to_stderr() -> None:
    logger = logging.getLogger("amr_trt")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)


def progress(items: Iterable[Item], total: int | None) -> Iterable[Item]:
    """A bar on a terminal, and an occasional line in a log."""
    every_s = 0.1 if sys.stderr.isatty() else 10.0
    shown: Iterable[Item] = tqdm(
        items, total=total, unit=" frames", leave=False, mininterval=every_s, delay=every_s
    )
    return shown
