"""Files that appear whole or not at all, and the folders that we keep ours in."""

import hashlib
import os
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from amr_trt.frames.errors import UserError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """`path` keeps its old content unless the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # Robots lose power.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Until then, a loss of power can bring back the file that `atomic_write` replaced."""
    with suppress(OSError):  # Not every file system offers it.
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def check_unused(folder: Path, names: Iterable[str], overwrite: bool) -> None:
    """For before the work, so that it is not done in vain."""
    try:
        nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
        if not nearest.is_dir():
            raise UserError(f"{nearest} is a file. Give `--out` a folder.")
        tempfile.TemporaryFile(dir=nearest).close()
        used = any((folder / name).exists() for name in names)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Change `--out`.") from None
    if used and not overwrite:
        raise UserError(f"{folder} holds results already. Choose another, or add `--overwrite`.")


def checked_root(given: Path | None) -> Path:
    """The folder that `--root` puts in place of /."""
    if not os.path.isdir(root := (given or Path("/")).expanduser()):
        raise UserError(f"`--root` is {root}, which is no folder. Give the one that holds sys/.")
    return root.resolve()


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
