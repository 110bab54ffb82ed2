"""A rosbag2 SQLite file that SQLite itself can read."""

import re
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from amr_trt.core.errors import UserError
from amr_trt.sources.bags.damage import DAMAGE
from amr_trt.sources.bags.message import Message, Topic
from amr_trt.sources.bags.sqlite_pages import SqlitePages
from amr_trt.sources.bags.storage import Storage

MAGIC = b"SQLite format 3\0"
_UNSOUND = (*DAMAGE, sqlite3.DatabaseError, TypeError)  # A damaged row can hold any type.


def open_sqlite(path: Path) -> Storage:
    try:
        return SqliteFile(path)
    except _UNSOUND:
        return SqlitePages(path)


class SqliteFile(Storage):
    def __init__(self, path: Path) -> None:
        super().__init__()
        with closing(_connect(path)) as database:
            ask = database.execute
            tables = {name for (name,) in ask("SELECT name FROM sqlite_master")}
            if path.stat().st_size % ask("PRAGMA page_size").fetchone()[0]:
                raise sqlite3.DatabaseError  # SQLite would make up the rest of the last page.
            if not {"topics", "messages"} <= tables:
                raise UserError(f"{path.name} is a database, but not a bag. Check the path.")
            rows = ask("SELECT id, name, type, serialization_format FROM topics")
            self._topics = {int(number): Topic.of(*map(str, fields)) for number, *fields in rows}
            self.counts.update(dict.fromkeys(self._topics.values(), 0))
            for number, count, *span_ns in ask(
                "SELECT topic_id, count(*), min(timestamp), max(timestamp) FROM messages GROUP BY 1"
            ):
                if number in self._topics:
                    self.counts[self._topics[number]] += count
                    self._include(*map(int, span_ns))
            # This counts by the index of times, which a power cut can leave behind the table.
            if ask("SELECT count(*) FROM messages").fetchone()[0] != self.counts.total():
                raise sqlite3.DatabaseError
            if "metadata" in tables and self.counts.total():
                # Since Iron, the recorder adds a row when it opens a file, and one when it ends.
                notes = [str(note) for (note,) in ask("SELECT metadata FROM metadata")]
                self.unfinished = len(notes) == 1 and _says_empty(notes[0])

    def messages(self, path: Path, topics: frozenset[Topic], times_ns: range) -> Iterator[Message]:
        numbers = ",".join(str(number) for number, t in self._topics.items() if t in topics)
        found: Counter[Topic] = Counter()
        with closing(_connect(path)) as database:
            try:
                # The data is fetched apart, so that a sort never holds it. A damaged index of
                # times would skip or repeat rows with no error, so we sort them ourselves.
                for row, number, logged_ns in database.execute(
                    "SELECT id, topic_id, timestamp FROM messages NOT INDEXED "
                    f"WHERE topic_id IN ({numbers}) ORDER BY timestamp, id"
                ):
                    found[topic := self._topics[number]] += 1
                    if int(logged_ns) not in times_ns:
                        continue
                    if (data := self._data(database, row, number, logged_ns)) is not None:
                        yield Message(topic, int(logged_ns), data)
            except _UNSOUND:
                self.damaged = True
        self._check_count(found, topics)

    def _data(self, database: sqlite3.Connection, *row: int) -> bytes | None:
        """By its id, topic and time, as a damaged id may be another row's."""
        try:
            found = database.execute(
                "SELECT data FROM messages NOT INDEXED "
                "WHERE id = ? AND topic_id = ? AND timestamp = ?",
                row,
            ).fetchone()
            if found and isinstance(found[0], bytes):
                return found[0]
        except _UNSOUND:
            pass
        self.damaged = True
        return None


def _says_empty(metadata: str) -> bool:
    count = re.search(r"\bmessage_count: (\d+)", metadata)
    return count is not None and count[1] == "0"


def _connect(path: Path) -> sqlite3.Connection:
    """As immutable, so that nothing is written beside the user's bag."""
    return sqlite3.connect(
        f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False
    )
