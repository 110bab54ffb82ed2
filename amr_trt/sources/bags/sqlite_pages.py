"""A rosbag2 SQLite file that SQLite refuses, read page by page.

The tree that leads to the first rows can lie anywhere in the file, and so be lost with its end.
The rows themselves are still there, but SQLite reaches them only through that tree, even with
`writable_schema` on, and Python has no `.recover`. SQLite also makes up the rest of a row that the
cut runs through. See https://www.sqlite.org/fileformat2.html.
"""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from amr_trt.sources.bags.damage import DAMAGE, MAX_RECORD_BYTES, Damage, read_exactly
from amr_trt.sources.bags.message import Message, Topic
from amr_trt.sources.bags.storage import BlockStorage

_TABLE_LEAF = b"\x0d"
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8, 7: 8}

Value = int | bytes | str | None


class SqlitePages(BlockStorage):
    def __init__(self, path: Path) -> None:
        self._topics: dict[int, Topic] = {}
        super().__init__(path)

    def _read_index(self, file: BinaryIO) -> bool:
        """There is none. But a topic's row may come after its messages, so find those first."""
        self.unfinished = True
        file.seek(16)
        size = int.from_bytes(file.read(2), "big")
        self._page_bytes = 65536 if size == 1 else max(size, 512)
        file.seek(self._page_bytes)
        while file.tell() < self._size:
            for number, row in self._rows(file, max_bytes=2**16):
                match row:
                    case [None, str(name), str(type), "cdr", *_]:
                        self._topics[number] = Topic.of(name, type, "cdr")
        file.seek(self._page_bytes)
        return False

    def _record(self, file: BinaryIO) -> Iterator[Message]:
        for _, row in self._rows(file, MAX_RECORD_BYTES):
            match row:
                case [None, int(topic), int(logged_ns), bytes(data), *_] if topic in self._topics:
                    yield Message(self._topics[topic], logged_ns, data)

    def _rows(self, file: BinaryIO, max_bytes: int) -> Iterator[tuple[int, list[Value]]]:
        """The whole rows of the next page."""
        start = file.tell()
        page = self._page(file, start)
        cells = int.from_bytes(page[3:5], "big") if page.startswith(_TABLE_LEAF) else 0
        for place in range(8, min(8 + 2 * cells, len(page)), 2):
            cell = io.BytesIO(page)
            cell.seek(int.from_bytes(page[place : place + 2], "big"))
            try:
                size, number = _varint(cell), _varint(cell)
                if size <= max_bytes:
                    yield number, _values(self._payload(file, cell, size))
            except DAMAGE:
                continue
        file.seek(start + self._page_bytes)

    def _page(self, file: BinaryIO, start: int) -> bytes:
        file.seek(start)
        return file.read(max(min(self._page_bytes, self._size - start), 0))

    def _payload(self, file: BinaryIO, cell: BinaryIO, size: int) -> bytes:
        """What does not fit in the cell is in a chain of other pages."""
        room = self._page_bytes - 4
        most, least = self._page_bytes - 35, (self._page_bytes - 12) * 32 // 255 - 23
        local = size if size <= most else least + (size - least) % room
        data = bytearray(read_exactly(cell, local if local <= most else least))
        link = cell.read(4)
        while len(data) < size:
            (number,) = struct.unpack(">I", link)
            if not number:
                raise Damage
            page = io.BytesIO(self._page(file, (number - 1) * self._page_bytes))
            link = page.read(4)
            data += read_exactly(page, min(room, size - len(data)))
        return bytes(data)


def _varint(data: BinaryIO) -> int:
    value = 0
    for _ in range(8):
        (byte,) = read_exactly(data, 1)
        value = value << 7 | byte & 0x7F
        if byte < 0x80:
            return value
    return value << 8 | read_exactly(data, 1)[0]


def _values(payload: bytes) -> list[Value]:
    data, kinds = io.BytesIO(payload), []
    header_bytes = _varint(data)
    while data.tell() < header_bytes:
        kinds.append(_varint(data))
    return [_value(data, kind) for kind in kinds]


def _value(data: BinaryIO, kind: int) -> Value:
    if kind >= 12:
        content = read_exactly(data, (kind - 12) // 2)
        return content.decode(errors="replace") if kind % 2 else content
    if kind in _INTEGER_BYTES:
        return int.from_bytes(read_exactly(data, _INTEGER_BYTES[kind]), "big", signed=True)
    return {0: None, 8: 0, 9: 1}[kind]
