"""What a command writes to `--out`. It appears whole, and replaces nothing unasked.

A folder cannot be swapped for another, as it may be a mount point or hold the user's own files,
and one rename replaces only one file. So for a moment, each result is a link through `.accepted`:

    run.json -> .accepted/run.json        .accepted -> .accepted.partial/old, and then /new

One rename turns `.accepted`, and with it every file, for any program that reads them. The files
that it leads to then take the links' places. After a kill, the next writer does that last step.
"""

import atexit
import fcntl
import logging
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write, remove_abandoned, sync_folder

_ACCEPTED, _WORK = ".accepted", ".accepted.partial"

log = logging.getLogger(__name__)


@contextmanager
def writing_to(place: Path, flag: str = "--out") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to {place}: {error.strerror}. Free space, or choose another `{flag}`."
        ) from None


@contextmanager
def unfailing_print() -> Iterator[None]:
    """A full log, or a reader that has had enough as `head` soon has, must not cost a result."""
    try:
        yield
        print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            with suppress(OSError):
                log.warning("Cannot print any more: %s.", error.strerror)


def check_file(path: Path, overwrite: bool) -> None:
    """For before the work, so that it is not done in vain."""
    if os.path.exists(path) and not os.path.isfile(path):
        kind = "a folder" if os.path.isdir(path) else "not a plain file"
        raise UserError(f"{path} is {kind}. Give `--out` a file's name.")
    if os.path.exists(path) and not overwrite:
        raise _exists(path)
    with writing_to(path):
        tempfile.TemporaryFile(dir=next(filter(Path.exists, _real(path).parents))).close()


def write_file(path: Path, content: bytes, overwrite: bool) -> None:
    """Another run may have taken the name since `check_file`."""
    check_file(path, overwrite)
    with writing_to(path):
        try:
            with atomic_write(_real(path), overwrite) as file:
                file.write(content)
        except FileExistsError:
            raise _exists(path) from None


def default_file(name: str, overwrite: bool) -> Path:
    """Where no `--out` is given: plot.png, or if that is taken, plot-2.png and so on."""
    if overwrite or not os.path.lexists(name):
        return Path(name)
    numbered = (Path(name).with_stem(f"{Path(name).stem}-{number}") for number in count(2))
    return next(path for path in numbered if not os.path.lexists(path))


def current(folder: Path, name: str) -> Path:
    """Where a result is, even if a kill came between two moves that no links covered."""
    pending = folder / _ACCEPTED / name
    return pending if pending.exists() else folder / name


class OutFolder:
    """The one writer of a folder: write into `staging()`, and then `commit`.

    `names` are the results that it may write, and that only `overwrite` lets it replace.
    """

    def __init__(
        self, path: Path, names: Iterable[str], overwrite: bool, flag: str = "--out"
    ) -> None:
        self.path, self._names, self._overwrite, self._flag = path, list(names), overwrite, flag
        self._folder = _real(path)
        self._accepted, self._work = self._folder / _ACCEPTED, self._folder / _WORK
        self._made: list[Path] = []
        self._handle: int | None = None
        self._busy = threading.Lock()

    def __enter__(self) -> "OutFolder":
        atexit.register(self.close)  # Ctrl-C unwinds only the main thread.
        try:
            with writing_to(self.path, self._flag):
                self._lock()
                self._settle()
                tempfile.TemporaryFile(dir=self._folder).close()
                for name in self._names:
                    remove_abandoned(self._folder / name)
                self._check(self._names)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def staging(self) -> Path:
        with writing_to(self.path, self._flag):
            (folder := self._work / "new").mkdir(parents=True, exist_ok=True)
        return folder

    def write(self, name: str, content: bytes) -> None:
        with writing_to(self.path, self._flag):
            (self.staging() / name).write_bytes(content)

    def copy(self, source: Path, name: str | Path) -> None:
        with writing_to(self.path, self._flag):
            (target := self.staging() / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)

    def commit(self, outdated: Iterable[str] = ()) -> None:
        """What was staged comes as `outdated` goes. A UserError means that neither happened."""
        with self._busy:
            if self._handle is None:
                raise UserError(f"Writing to {self.path} was interrupted. Run it again.")
            with writing_to(self.path, self._flag):
                new = _files_in(self._work / "new")
                self._check(new)
                gone = [name for name in outdated if (self._folder / name).is_file()]
                if new or gone:
                    self._switch(new, [name for name in gone if name not in new])
            try:
                self._settle()
            except OSError as error:
                log.warning("%s is written, and the next run will tidy it: %s", self.path, error)

    def close(self) -> None:
        with self._busy:
            if self._handle is not None:
                with suppress(OSError):
                    self._settle()
                    for folder in self._made:  # Those that are still empty.
                        folder.rmdir()
                os.close(self._handle)
                self._handle = None
        atexit.unregister(self.close)

    def _lock(self) -> None:
        """The folder itself, as a lock file would end up in the user's repository."""
        places = [self._folder, *self._folder.parents]
        self._made = list(takewhile(lambda place: not place.exists(), places))
        if not (nearest := places[len(self._made)]).is_dir():
            raise UserError(f"{nearest} is a file. Give `{self._flag}` a folder.")
        self._folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A writer that made the folder, and then failed, removes it as it leaves.
            taken = not os.path.samestat(os.fstat(handle), self._folder.stat())
        except OSError as error:  # Any other means a file system that cannot lock a folder.
            taken = isinstance(error, BlockingIOError | FileNotFoundError)
        if taken:
            os.close(handle)
            raise UserError(
                f"Another run is writing to {self.path}. "
                f"Wait for it, or choose another `{self._flag}`."
            )
        self._handle = handle

    def _check(self, names: Iterable[str]) -> None:
        for path in (self.path / name for name in names):
            if path.exists() and not path.is_file():
                raise UserError(f"{path} is not a file. Move it, or choose another `{self._flag}`.")
            if path.exists() and not self._overwrite:
                raise UserError(
                    f"{self.path} holds results already, such as {path.name}. "
                    f"Add `--overwrite` to replace them, or choose another `{self._flag}`."
                )

    def _switch(self, new: list[str], gone: list[str]) -> None:
        """Its last step is the one that takes effect."""
        for name in new:
            with (self._work / "new" / name).open("rb") as file:
                os.fsync(file.fileno())  # Robots lose power.
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        sync_folder(self._work / "new")
        try:
            self._make_links(names := new + gone)
        except OSError:  # FAT has no links. Until the files are moved, `current` finds them.
            for name in gone:
                (self._folder / name).unlink()
            (self._work / "new").rename(self._accepted)
            return
        for number, name in enumerate(names):
            (self._work / str(number)).replace(self._folder / name)
        sync_folder(self._folder)
        (self._work / "switch").replace(self._accepted)

    def _make_links(self, names: list[str]) -> None:
        for number, name in enumerate(names):
            (kept := self._work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            if (path := self._folder / name).exists():
                os.link(_real(path), kept)
            (self._work / str(number)).symlink_to(self._link(name))
        (self._work / "switch").symlink_to(f"{_WORK}/new")
        sync_folder(self._work / "old")
        self._accepted.symlink_to(f"{_WORK}/old")

    def _link(self, name: str) -> str:
        return os.path.relpath(self._accepted / name, _real((self._folder / name).parent))

    def _settle(self) -> None:
        """Leaves plain files only: those that `.accepted` leads to, whether old or new."""
        if self._accepted.is_dir():
            for name in _files_in(self._work / "old") + _files_in(self._work / "new"):
                path = self._folder / name
                if path.is_symlink() and not path.exists():
                    path.unlink()
            sync_folder(self._folder)
            for name in _files_in(self._accepted):
                source, path = self._accepted / name, self._folder / name
                if not (path.exists() and os.path.samestat(source.stat(), path.lstat())):
                    source.replace(path)
            sync_folder(self._folder)
        for path in (self._accepted, self._work):
            if path.is_symlink():
                path.unlink()
            elif path.exists():
                shutil.rmtree(path)


def tidy(folder: Path) -> None:
    """Removes what a killed run left, unless the folder is in use."""
    if os.path.lexists(folder / _WORK):
        with suppress(UserError), OutFolder(folder, (), overwrite=False):
            pass


def _files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _exists(path: Path) -> UserError:
    return UserError(f"{path} exists already. Choose another `--out`, or add `--overwrite`.")
