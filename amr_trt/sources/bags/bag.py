"""A bag's topics, and the messages of any of them in order."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from amr_trt.frames.errors import UserError
from amr_trt.sources.bags import mcap_file, ros1_file, sqlite_file
from amr_trt.sources.bags.copies import Copies, journals_of
from amr_trt.sources.bags.folder import files_of, read_metadata
from amr_trt.sources.bags.message import Message, Topic
from amr_trt.sources.bags.storage import ALL_TIME, Storage

_KINDS: dict[bytes, Callable[[Path], Storage]] = {
    mcap_file.MAGIC: mcap_file.McapFile,
    ros1_file.MAGIC: ros1_file.Ros1File,
    sqlite_file.MAGIC: sqlite_file.open_sqlite,
}


class Bag:
    """`counts` has every topic. `first_ns` and `last_ns` span the messages of them all."""

    def __init__(self, path: Path) -> None:
        self.path, self._copies = path, Copies()
        with self._reading():
            self._metadata = read_metadata(path)
            self._files = {file: self._open(file) for file in files_of(path, self._metadata.files)}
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
                storage.unfinished |= bool(journals_of(file)) or file in self._copies.damaged
                return storage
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
