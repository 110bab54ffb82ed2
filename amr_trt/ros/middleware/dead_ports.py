"""Tells senders that a dead process's port in Fast DDS's shared memory is closed.

They find that out themselves only if its reader died waiting for a message, or handling one. If it
died between the two, they write to its memory for as long as they run. The next process gets the
same port number with new memory, so it sees the camera's topic and never a frame.
"""

import fcntl
import mmap
import re
import struct
from contextlib import suppress
from pathlib import Path

_LOCK = re.compile(r"(fastrtps_port(\d+))_el")  # Its reader holds it while it lives.
_LAYOUT = b"port_node_abi5"  # That of Fast DDS 2.6 and 2.14, which Humble and Jazzy have.
_READER = struct.Struct("=II")  # The port's number, and how many read it.
_REST = struct.Struct("=II8xB")  # Two timeouts, of which one is a third of the other, and flags.
_OPEN = 1


def close_dead_ports(folder: Path = Path("/dev/shm")) -> None:
    """Call it before a context's first node, which takes a port and so hides the dead one."""
    for path in folder.glob("fastrtps_port*_el"):
        if name := _LOCK.fullmatch(path.name):
            # It may be alive, gone, empty, or another user's.
            with suppress(OSError, ValueError, struct.error), path.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with (folder / name[1]).open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
                    _close(memory, int(name[2]))


def _close(memory: mmap.mmap, number: int) -> None:
    """It clears the flag that Fast DDS does for a dead reader, and leaves another layout alone."""
    found = memory.find(_READER.pack(number, 1))
    if found >= 0 and memory.find(_LAYOUT) >= 0:
        start = found + _READER.size
        check_ms, wait_ms, flags = _REST.unpack_from(memory, start)
        if wait_ms == check_ms // 3:
            memory[start + _REST.size - 1] = flags & ~_OPEN
