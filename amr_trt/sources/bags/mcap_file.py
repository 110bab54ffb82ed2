"""An MCAP file. `mcap` parses the records; we walk them, as it stops at the first damage."""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.records import Channel, Schema

from amr_trt.sources.bags.damage import (
    DAMAGE,
    MAX_RECORD_BYTES,
    Damage,
    inflate_bytes,
    read_exactly,
)
from amr_trt.sources.bags.message import Message, Topic
from amr_trt.sources.bags.storage import Block, BlockStorage

MAGIC = b"\x89MCAP0\r\n"
_RECORD = struct.Struct("<BQ")  # Opcode and length.
_MESSAGE = struct.Struct("<H4xQ8x")  # Channel and log time.
_FOOTER = struct.Struct("<Q8xI8x")  # The summary's start and checksum, to the file's end.
_CHUNK = struct.Struct("<16xQII")  # Size and checksum when unpacked; length of the codec's name.


class McapFile(BlockStorage):
    def __init__(self, path: Path) -> None:
        self._types: dict[int, str] = {}
        self._topics: dict[int, Topic] = {}
        super().__init__(path)

    def _read_index(self, file: BinaryIO) -> bool:
        file.seek(-len(MAGIC), os.SEEK_END)
        self.unfinished = file.tell() == 0 or file.read() != MAGIC
        try:
            sound = not self.unfinished and _summary_is_sound(file)
            summary = SeekingReader(file).get_summary() if sound else None
            if summary and summary.statistics:
                self._declared = summary.statistics.message_count
            if summary and summary.statistics and (summary.chunk_indexes or not self._declared):
                self._types = {number: schema.name for number, schema in summary.schemas.items()}
                for channel in summary.channels.values():
                    self._add(channel)
                for number, count in summary.statistics.channel_message_counts.items():
                    self.counts[self._topics[number]] += count
                for chunk in summary.chunk_indexes:
                    topics = frozenset(self._topics[n] for n in chunk.message_index_offsets)
                    start = chunk.chunk_start_offset
                    span_ns = chunk.message_start_time, chunk.message_end_time
                    self._blocks.append(Block(start, start + 1, *span_ns, topics or None))
                if self.counts.total() == summary.statistics.message_count:
                    return True
        except (*DAMAGE, McapError, MemoryError, OSError):
            pass
        file.seek(len(MAGIC))
        return False

    def _record(self, file: BinaryIO) -> Iterator[Message]:
        opcode, length = _RECORD.unpack(read_exactly(file, _RECORD.size))
        if opcode in (0, Opcode.DATA_END) or length > MAX_RECORD_BYTES:
            file.seek(0, os.SEEK_END)
            if opcode == Opcode.DATA_END:
                return
            raise Damage
        body = file.read(max(min(length, self._size - file.tell()), 0))
        if opcode == Opcode.CHUNK:
            yield from self._chunk(body, whole=len(body) == length)
        elif len(body) == length:
            yield from self._plain(opcode, body)
        else:
            raise Damage

    def _chunk(self, body: bytes, whole: bool) -> Iterator[Message]:
        size, checksum, name_size = _CHUNK.unpack_from(body)
        start = _CHUNK.size + name_size
        (length,) = struct.unpack_from("<Q", body, start)
        codec = body[_CHUNK.size : start].decode()
        data, _ = inflate_bytes(codec, body[start + 8 : start + 8 + length])
        if whole and checksum and zlib.crc32(data) != checksum:
            raise Damage
        records = io.BytesIO(data)
        while records.tell() < size:
            opcode, length = _RECORD.unpack(read_exactly(records, _RECORD.size))
            yield from self._plain(opcode, read_exactly(records, length))

    def _plain(self, opcode: int, body: bytes) -> Iterator[Message]:
        try:
            if opcode == Opcode.MESSAGE:
                channel, logged_ns = _MESSAGE.unpack_from(body)
                yield Message(self._topics[channel], logged_ns, body[_MESSAGE.size :])
            elif opcode == Opcode.SCHEMA:
                schema = Schema.read(ReadDataStream(io.BytesIO(body)))
                self._types[schema.id] = schema.name
            elif opcode == Opcode.CHANNEL:
                self._add(Channel.read(ReadDataStream(io.BytesIO(body))))
            elif not opcode:
                raise Damage
        except McapError:
            raise Damage from None

    def _add(self, channel: Channel) -> None:
        type = self._types[channel.schema_id] if channel.schema_id else ""
        topic = self._topics[channel.id] = Topic.of(channel.topic, type, channel.message_encoding)
        self.counts[topic] += 0


def _summary_is_sound(file: BinaryIO) -> bool:
    """`mcap` does not look at this checksum, which a writer may also leave at 0."""
    end = file.seek(-_FOOTER.size, os.SEEK_END) + 16
    start, checksum = _FOOTER.unpack(file.read())
    if not start:
        return False
    file.seek(start)
    sound = not checksum or zlib.crc32(read_exactly(file, end - start)) == checksum
    file.seek(0)
    return sound
