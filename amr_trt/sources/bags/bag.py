"""A bag: the files that make it up, its topics, and the messages of any of them in order."""

import logging
import re
import shutil
import sqlite3
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from amr_trt.core.errors import UserError
from amr_trt.core.files import refuse_lfs_pointer
from amr_trt.core.options import read_yaml
from amr_trt.sources.bags import mcap_file, ros1_file, sqlite_file
from amr_trt.sources.bags.damage import ZSTD_MAGIC, Damage, inflate
from amr_trt.sources.bags.message import Message, Topic
from amr_trt.sources.bags.storage import ALL_TIME, Storage
from amr_trt.sources.files import is_bag_file, natural_order

_SPLIT = re.compile(r"(.*_)(0|[1-9][0-9]{0,3})(\.[a-z3.]+)")
_KINDS: dict[bytes, Callable[[Path], Storage]] = {
    mcap_file.MAGIC: mcap_file.McapFile,
    ros1_file.MAGIC: ros1_file.Ros1File,
    sqlite_file.MAGIC: sqlite_file.open_sqlite,
}

log = logging.getLogger(__name__)


class Bag:
    """`counts` has every topic. `first_ns` and `last_ns` span the messages of them all."""

    def __init__(self, path: Path) -> None:
        self.path, self._copies = path, _Copies()
        with self._reading():
            self._metadata = _read_metadata(path)
            self._files = {file: self._open(file) for file in _files_of(path, self._metadata.files)}
        storages = [storage for storage in self._files.values() if storage]
        if not storages:
            raise UserError(
                f"{path} is empty, or is not a rosbag in MCAP, SQLite or ROS 1's format 2.0. "
                "Copy it again."
            )
        self.counts: Counter[Topic] = Counter()
        for storage in storages:
            self.counts.update(storage.counts)
        times_ns = [time for storage in storages for time in storage.span_ns or ()]
        self.first_ns, self.last_ns = min(times_ns, default=0), max(times_ns, default=0)

    def messages(self, topics: Iterable[Topic], times_ns: range = ALL_TIME) -> Iterator[Message]:
        """File by file, and in each by the time of recording. No other topic is decoded."""
        wanted = frozenset(topics)
        for file, storage in self._files.items():
            if not (storage and storage.span_ns and any(storage.counts[t] for t in wanted)):
                continue
            if storage.span_ns[0] < times_ns.stop and storage.span_ns[1] >= times_ns.start:
                with self._reading():
                    yield from storage.messages(self._copies.readable(file), wanted, times_ns)

    @property
    def cut_off(self) -> str:
        """What is missing, if anything. Damage inside a file shows only once it has been read."""
        faults = [fault for file in self._files if (fault := self._fault(file))]
        more = [f"{len(faults) - 3} more files are not whole."] if len(faults) > 3 else []
        return " ".join(faults[:3] + more) or self._shortfall()

    def _shortfall(self) -> str:
        for name, counted in self._metadata.counts.items():
            if (held := sum(n for topic, n in self.counts.items() if topic.name == name)) < counted:
                return (
                    f"The bag is damaged: it holds {held:,} messages of {name}, and its "
                    f"metadata.yaml counts {counted:,}."
                )
        return ""

    def _open(self, file: Path) -> Storage | None:
        if file != self.path and not file.is_file():
            return None
        readable = self._copies.readable(file)
        with readable.open("rb") as stream:
            start = stream.read(16)
        for magic, kind in _KINDS.items():
            if start.startswith(magic):
                storage = kind(readable)
                storage.unfinished |= bool(_journals_of(file)) or file in self._copies.damaged
                return storage
        refuse_lfs_pointer(file)
        return None

    def _fault(self, file: Path) -> str:
        storage = self._files[file]
        if storage is None:
            return f"{file.name} is {'empty or damaged' if file.exists() else 'missing'}."
        if not storage.unfinished:
            return f"{file.name} is damaged, and some of its messages are lost." * storage.damaged
        if storage.span_ns is None:
            return f"{file.name} was cut off before its first message."
        last_ns = storage.span_ns[1]
        return (
            f"{file.name} was cut off: it ends {(last_ns - self.first_ns) / 1e9:.3f} s into the "
            f"recording, at time {last_ns / 1e9:.3f}."
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"{error.filename or self.path} cannot be read: {error.strerror}. "
                "Check its path and permissions."
            ) from None


@dataclass
class _Metadata:
    """What the recorder says that it wrote: the files' names, and each topic's messages."""

    files: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


def _read_metadata(folder: Path) -> _Metadata:
    """The files hold all that we read, so damaged metadata is as good as none."""
    if not (file := folder / "metadata.yaml").is_file():
        return _Metadata()
    try:
        about = read_yaml(file)["rosbag2_bagfile_information"]
        names = list(dict.fromkeys(Path(name).name for name in about["relative_file_paths"]))
        counts: Counter[str] = Counter()
        for topic in about.get("topics_with_message_count") or ():
            counts[topic["topic_metadata"]["name"]] += int(topic["message_count"])
        return _Metadata(names, counts)
    except (ArithmeticError, LookupError, TypeError, UserError, ValueError) as error:
        cause = error if isinstance(error, UserError) else f"{file} is not as rosbag2 writes it."
        log.warning("%s The bag is read without it.", cause)
        return _Metadata()


def _files_of(path: Path, listed: list[str]) -> list[Path]:
    """A bag's files in the order of recording, with those that are missing."""
    if not path.is_dir():
        return [path]
    found = [file for file in path.iterdir() if file.name[0] != "." and is_bag_file(file)]
    if listed:
        files = [_plainest(path / name) for name in listed]
        if any(file.exists() for file in files):  # Or else they were renamed.
            return files
    names = {file.name.removesuffix(".zstd").removesuffix(".active"): file for file in found}
    if len({re.sub(r"[0-9]", "", name) for name in names}) > 1:
        raise UserError(
            f"{path} holds several bags, such as {min(names)} and {max(names)}. Name one of them."
        )
    ordered = sorted(names, key=lambda name: natural_order(Path(name)))
    return _with_gaps([_plainest(names[name]) for name in ordered])


def _with_gaps(files: list[Path]) -> list[Path]:
    """Recorders number their splits. They may delete the oldest, but none in the middle."""
    whole = files[:1]
    for before, file in pairwise(files):
        first, second = _SPLIT.fullmatch(before.name), _SPLIT.fullmatch(file.name)
        if first and second and int(second[2]) > (number := int(first[2]) + 1):
            whole.append(before.with_name(f"{first[1]}{number}{first[3]}"))
        whole.append(file)
    return whole


def _plainest(file: Path) -> Path:
    """The recorder deletes the plain file only when the compressed one is whole."""
    plain = file.with_name(file.name.removesuffix(".zstd"))
    return plain if plain.exists() else file


class _Copies:
    """Files that cannot be read where they lie get a temporary copy, one at a time."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._original: Path | None = None
        self.damaged: set[Path] = set()

    def readable(self, path: Path) -> Path:
        """Valid until the next call, though a file that is open by then stays readable."""
        with path.open("rb") as file:
            compressed = file.read(len(ZSTD_MAGIC)) == ZSTD_MAGIC
        if not compressed and not _journals_of(path):
            return path
        try:
            if self._folder is None:
                self._folder = Path(tempfile.mkdtemp(prefix="amr_trt_bag_"))
                weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            copy = self._folder / path.name
            if self._original != path:
                self._original = None
                for old in self._folder.iterdir():
                    old.unlink()
                (self._decompress if compressed else _apply_journals)(path, copy)
                self._original = path
        except OSError as error:
            raise UserError(
                f"Cannot unpack {path} in the temporary folder: {error.strerror}. "
                "Set TMPDIR to one with room."
            ) from None
        return copy

    def _decompress(self, path: Path, copy: Path) -> None:
        with path.open("rb") as source, copy.open("wb") as target:
            try:
                target.writelines(inflate("zstd", source))
            except Damage:
                self.damaged.add(path)


def _journals_of(path: Path) -> list[Path]:
    """What SQLite leaves beside a file that was never closed. They hold its newest rows."""
    journals = (path.with_name(path.name + suffix) for suffix in ("-wal", "-journal"))
    return [journal for journal in journals if journal.is_file() and journal.stat().st_size]


def _apply_journals(path: Path, copy: Path) -> None:
    for file in (path, *_journals_of(path)):
        shutil.copyfile(file, copy.with_name(file.name))
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(copy)) as database:
        database.execute("PRAGMA journal_mode = DELETE")
