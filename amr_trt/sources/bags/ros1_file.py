"""A ROS 1 bag. The reader in `rosbags` needs the index, and keeps a row for every message."""

import io
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rosbags.rosbag1.reader import Header, ReaderError, RecordType

from amr_trt.core.errors import UserError
from amr_trt.sources.bags.damage import (
    DAMAGE,
    MAX_RECORD_BYTES,
    Damage,
    inflate_bytes,
    read_exactly,
)
from amr_trt.sources.bags.message import Message, Topic
from amr_trt.sources.bags.storage import Block, BlockStorage

MAGIC = b"#ROSBAG V2.0\n"


class Ros1File(BlockStorage):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._topics: dict[int, Topic] = {}
        super().__init__(path)

    def _read_index(self, file: BinaryIO) -> bool:
        first = file.seek(len(MAGIC))
        try:
            header, _ = _whole_record(file)
            first = file.tell()
            if header.get("encryptor", b"rosbag/NoEncryptor") not in (b"", b"rosbag/NoEncryptor"):
                raise UserError(f"{self._path} is encrypted. Run `rosbag decrypt` on it.")
            if file.seek(header.get_uint64("index_pos")):
                for _ in range(header.get_uint32("conn_count")):
                    self._add(*_whole_record(file))
                for _ in range(header.get_uint32("chunk_count")):
                    self._add_block(*_whole_record(file))
                return True
        except (*DAMAGE, OSError, ReaderError):
            pass
        self.unfinished = True
        file.seek(first)
        return False

    def _record(self, file: BinaryIO) -> Iterator[Message]:
        try:
            header, length = _record_start(file)
            kind = RecordType(header.get_uint8("op"))
        except (*DAMAGE, ReaderError):
            file.seek(0, os.SEEK_END)  # Nothing says where the next record starts.
            raise Damage from None
        try:
            if kind != RecordType.CHUNK:
                file.seek(length, os.SEEK_CUR)
                return
            # The recorder fills in a chunk's sizes when it has finished the chunk.
            size = header.get_uint32("size")
            left = max(self._size - file.tell(), 0)
            stored = file.read(min(length or left, left, MAX_RECORD_BYTES))
            data, _ = inflate_bytes(header.get_string("compression"), stored)
            records = io.BytesIO(data)
            while records.tell() < (size or len(data)):
                header, body = _whole_record(records)
                if header.get_uint8("op") == RecordType.CONNECTION:
                    self._add(header, body)
                else:
                    topic = self._topics[header.get_uint32("conn")]
                    yield Message(topic, header.get_time("time"), body)
        except ReaderError:
            raise Damage from None

    def _add(self, header: Any, body: bytes) -> None:
        type = _fields(body).get_string("type")
        topic = Topic.of(header.get_string("topic"), type, "ros1")
        self._topics[header.get_uint32("conn")] = topic
        self.counts[topic] += 0

    def _add_block(self, header: Any, body: bytes) -> None:
        counts = [(self._topics[number], n) for number, n in struct.iter_unpack("<II", body)]
        for topic, count in counts:
            self.counts[topic] += count
        if counts:
            start = header.get_uint64("chunk_pos")
            span_ns = header.get_time("start_time"), header.get_time("end_time")
            self._blocks.append(Block(start, start + 1, *span_ns, frozenset(dict(counts))))


def _length(file: BinaryIO) -> int:
    return int.from_bytes(read_exactly(file, 4), "little")


def _fields(data: bytes) -> Any:
    return Header.read(io.BytesIO(len(data).to_bytes(4, "little") + data))


def _record_start(file: BinaryIO) -> tuple[Any, int]:
    return _fields(read_exactly(file, _length(file))), _length(file)


def _whole_record(file: BinaryIO) -> tuple[Any, bytes]:
    header, length = _record_start(file)
    return header, read_exactly(file, length)
