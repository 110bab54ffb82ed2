"""Files that appear whole or not at all, and the folders that we keep ours in."""

import fcntl
import glob
import hashlib
import logging
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from amr_trt.core.errors import UserError

log = logging.getLogger(__name__)


@contextmanager
def atomic_write(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """`path` keeps its old content unless the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path)
    partial, file = _locked_partial(path)
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # Robots lose power.
            if not overwrite:
                try:
                    os.link(partial, path)  # Unlike a rename, it refuses a name that is taken.
                    return
                except OSError:
                    if path.exists():  # Otherwise, this file system has no links.
                        raise
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _locked_partial(path: Path) -> tuple[Path, BinaryIO]:
    """The lock tells a file that is being written from one whose writer was killed."""
    while True:
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
        file = partial.open("xb")
        with suppress(OSError):  # Not every file system offers it.
            fcntl.flock(file, fcntl.LOCK_EX)
        if partial.exists():  # Another writer may have found it just before the lock.
            return partial, file
        file.close()


def remove_abandoned(path: Path) -> None:
    """What killed writers of `path` left beside it."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()


def sync_folder(folder: Path) -> None:
    """Until then, a loss of power can bring back the file that `atomic_write` replaced."""
    with suppress(OSError):  # Not every file system offers it.
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def checked_root(given: Path | None) -> Path:
    """The folder that `--root` puts in place of /."""
    if not os.path.isdir(root := (given or Path("/")).expanduser()):
        raise UserError(f"`--root` is {root}, which is no folder. Give the one that holds sys/.")
    return root.resolve()


def refuse_lfs_pointer(path: Path) -> None:
    """A clone that was made without Git LFS has a few lines of text for each large file."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs."):
            raise UserError(
                f"{path} is only a Git LFS pointer. Run `git lfs pull`, or check out with LFS."
            )


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def cache_folder() -> Path:
    if chosen := os.environ.get("AMR_TRT_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "amr_trt"


def state_folder() -> Path:
    """What must outlast a cleared cache."""
    if chosen := os.environ.get("AMR_TRT_STATE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "amr_trt"


def shipped_folder(name: str) -> Path:
    """`models` or `config`: beside the package in a checkout, else where it was installed."""
    package = Path(__file__).resolve().parents[1]
    places = [package.parent / name] if (package.parent / "package.xml").exists() else []
    places += [root / "share/amr_trt" / name for root in (*package.parents, Path(sys.prefix))]
    return next((place for place in places if place.is_dir()), places[-1])


def migrated(path: Path) -> Path:
    """A state file, moved here from the cache, where b5a3676 kept it. If that fails, the old one.

    Call it before each first read. A kill at any step leaves a whole copy, and the next call goes
    on from there. Of two copies, the one in the state folder is the later.
    """
    if not path.is_relative_to(state_folder()):
        return path
    old = cache_folder() / path.relative_to(state_folder())
    moved = path.with_name(f".{path.name}.moved")
    if not os.path.isfile(old) or os.path.lexists(moved) or old.resolve() == path.resolve():
        return path
    if not os.path.lexists(path):
        try:
            with atomic_write(path) as file:
                file.write(old.read_bytes())
        except OSError as error:
            if os.path.lexists(path):  # Another process was quicker.
                return path
            log.warning(
                "Cannot move %s to %s: %s. It stays in use, so do not clear the cache. Set "
                "AMR_TRT_STATE to a writable folder.",
                *(old, path.parent, error.strerror),
            )
            return old
        for folder in path.parents:  # Each may be new, and must outlast a power cut.
            sync_folder(folder)
        log.info("Moved %s to %s.", old, path)
    try:
        old.unlink(missing_ok=True)
        sync_folder(old.parent)
    except OSError:
        # No file is a state too, so a copy in a read-only cache must not come back.
        with suppress(OSError), atomic_write(moved):
            pass
        sync_folder(path.parent)
    return path
