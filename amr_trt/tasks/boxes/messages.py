"""A result to the bytes of a `vision_msgs/Detection2DArray`.

Building the typed message takes longer than inference. This imports no ROS.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache

from amr_trt.core.cdr import PREAMBLE, STAMP
from amr_trt.core.results import Result

DETECTIONS = "vision_msgs/msg/Detection2DArray"
# The score; a pose that is the identity, with no covariance; the centre, angle and size of the
# box; an empty id. Its last 3 bytes align the next detection to 8.
_NUMBERS = struct.Struct("<d48xd288x2d8x2dI4x")
_EMPTY_ID_BYTES = 8


def pack(result: Result, ids: Sequence[int] = ()) -> bytes:
    """`ids` has each row's track, or a negative number where it has none."""
    frame, rows = result.frame, result.detections.rows.tolist()
    stamp, frame_id = STAMP.pack(*divmod(frame.stamp_ns, 10**9)), _text(frame.frame_id)
    parts = [PREAMBLE, stamp, frame_id, len(rows).to_bytes(4, "little")]
    offset = (len(frame_id) + 4) % 8
    for x1, y1, x2, y2, score, label in rows:
        parts += (
            stamp,
            _names(frame_id, result.labels[int(label)], offset),
            _NUMBERS.pack(score, 1.0, (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, 1),
        )
        offset = 0
    for row, id in enumerate(ids):
        if id >= 0:
            at, text = 6 + 3 * row, str(id).encode() + b"\0"
            tail = len(text).to_bytes(4, "little") + text
            parts[at] = parts[at][:-_EMPTY_ID_BYTES] + tail + bytes(-len(tail) % 4)
            if row + 1 < len(rows):  # The next stamp may no longer start at a multiple of 8.
                label = result.labels[int(rows[row + 1][5])]
                parts[at + 2] = _names(frame_id, label, len(parts[at]) % 8)
    return b"".join(parts)


@lru_cache(maxsize=64)
def _text(text: str) -> bytes:
    """Padded to 4 bytes."""
    encoded = text.encode(errors="surrogateescape") + b"\0"
    return len(encoded).to_bytes(4, "little") + encoded + bytes(-len(encoded) % 4)


@lru_cache(maxsize=4096)
def _names(frame_id: bytes, label: str, offset: int) -> bytes:
    """Between a detection's stamp, which starts `offset` past a multiple of 8, and its score."""
    names = frame_id + (1).to_bytes(4, "little") + _text(label)
    return names + bytes(-(offset + len(names)) % 8)
