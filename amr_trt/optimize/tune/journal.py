"""The log of a tuning: a line of JSON for its settings, then one for each finished step."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write

FORMAT = 1

Record = dict[str, Any]


class Journal(ExitStack):
    def __init__(self, path: Path, settings: Record, resume: bool, overwrite: bool) -> None:
        super().__init__()
        self.path = path
        self.steps: dict[str, Record] = {}
        header = json.loads(json.dumps({"format": FORMAT, **settings}))
        with ExitStack() as held, self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=0))
            if overwrite or not path.exists():
                with atomic_write(path) as file:
                    file.write(json.dumps(header).encode() + b"\n")
            elif resume:
                self._read(header)
            else:
                raise UserError(
                    f"{path} logs an earlier tuning. Add `--continue` or `--overwrite`."
                )
            self.push(held.pop_all())

    def add(self, step: str, record: Record) -> Record:
        with self._writing(), self.path.open("ab") as file:
            file.write(json.dumps({"step": step, **record}).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.steps[step] = record
        return record

    def _read(self, header: Record) -> None:
        whole, _, _ = self.path.read_bytes().rpartition(b"\n")
        try:
            first, *records = map(json.loads, whole.split(b"\n"))
            changed = [key for key in header if first.get(key) != header[key]]
            self.steps = {record.pop("step"): record for record in records}
        except (ValueError, KeyError, AttributeError, TypeError):
            raise UserError(f"{self.path} is damaged. Start again with `--overwrite`.") from None
        if changed:
            raise UserError(
                f"{self.path} logs a tuning with other {', '.join(changed)}. "
                "Give the same, or start again with `--overwrite`."
            )
        os.truncate(self.path, len(whole) + 1)  # A kill can leave half a line.

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise UserError(f"Another tuning is writing {self.path}. Wait for it.") from None
        except OSError as error:
            raise UserError(
                f"Cannot write {self.path} ({error.strerror}). "
                "Free space there, or set AMR_TRT_CACHE to a writable folder."
            ) from None
