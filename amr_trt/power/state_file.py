"""A file in which the watchdog keeps something across a restart. No file means nothing to keep."""

import hashlib
import json
import math
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from amr_trt.core.files import atomic_write, migrated, state_folder, sync_folder

_VERSION = 1
_RETRY_S = 2.0
_STUCK_S = 5.0

Content = dict[str, Any]
T = TypeVar("T")


def state_path(kind: str, owner: str) -> Path:
    name = f"{kind}-{hashlib.sha256(owner.encode()).hexdigest()[:16]}.json"
    return migrated(state_folder() / "watchdog" / name)


class WatchdogFile:
    """`read_problem` and `write_problem` are whole sentences, and empty while all is well."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.read_problem = self.write_problem = ""
        self._kept: Content = {}
        self._began_s = -math.inf
        self._writer = ThreadPoolExecutor(1)  # The heartbeat must not wait for a disk.
        self._writing: Future[None] | None = None

    def load(self, parse: Callable[[Content], T]) -> T | None:
        """It also tries the folder: a file that cannot be written may be out of date."""
        self._write(None)
        try:
            stored = json.loads(self._path.read_bytes())
            if (version := stored.pop("format_version")) == _VERSION:
                parsed, self._kept = parse(stored), stored
                return parsed
            cause = f"its format is {version!r}, and this release reads {_VERSION}"
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            cause = str(error.strerror)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            cause = "it is damaged"
        self.read_problem, self._kept = f"Cannot read {self._path}: {cause}.", {"damaged": True}
        return None

    def keep(self, content: Content, now_s: float) -> None:
        """Call it on every tick. It writes a change, and tries again after a failure."""
        if self._writing and not self._writing.done():
            if now_s - self._began_s > _STUCK_S and not self.write_problem:
                self.write_problem = f"Cannot write {self._path}: the disk does not answer."
        elif content != self._kept or (self.write_problem and now_s - self._began_s > _RETRY_S):
            self._kept, self._began_s = content, now_s
            self._writing = self._writer.submit(self._write, content)

    def close(self, content: Content) -> None:
        self._writer.shutdown()
        if content != self._kept or self.write_problem:
            self._write(content)

    def _write(self, content: Content | None) -> None:
        """Empty content removes the file, and None only tries the folder."""
        folder = self._path.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if content:
                with atomic_write(self._path) as file:
                    file.write(json.dumps({"format_version": _VERSION, **content}).encode())
            else:
                if content is not None:
                    self._path.unlink(missing_ok=True)
                with tempfile.TemporaryFile(dir=folder) as probe:
                    probe.write(b"0")
            sync_folder(folder)
            self.write_problem = ""
        except OSError as error:
            self.write_problem = (
                f"Cannot write {self._path}: {error.strerror}. Set AMR_TRT_STATE to a writable "
                "folder."
            )
            if content:
                # A full disk still takes an empty file, which the next start will not trust.
                with suppress(OSError):
                    self._path.write_bytes(b"")
