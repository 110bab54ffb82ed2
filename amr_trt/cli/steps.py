"""Progress for work that has several named steps."""

import sys
from collections.abc import Iterable

from tqdm import tqdm

from amr_trt.replay.progress import Item


def step_progress(items: Iterable[Item], total: int | None, what: str) -> Iterable[Item]:
    """A bar on a terminal, and an occasional line in a log."""
    every_s = 0.1 if sys.stderr.isatty() else 10.0
    shown: Iterable[Item] = tqdm(items, what, total, False, mininterval=every_s, delay=every_s)
    return shown
