"""Boxes to the bytes of vision_msgs' arrays of detections.

Building the typed message takes longer than inference. This runs for every frame, so all that
repeats from frame to frame is written once, and kept. It imports no ROS.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, repeat
from math import trunc
from typing import Any

from numpy.typing import NDArray

from amr_trt.core.cdr import CdrWriter, join_pieces, numbers_packer, pack_stamp
from amr_trt.core.frame import Frame
from amr_trt.core.results import Result

DETECTIONS = "vision_msgs/msg/Detection2DArray"
# The score; a pose that is the identity, with no covariance; the box's centre, angle and size.
_pack_2d = numbers_packer("d 48xd288x 2d8x2d")
# The score; a position, no turn and no covariance; the same pose again, and the box's size.
_pack_3d = numbers_packer("d 3d24xd288x 3d24xd3d")

_Triple = Sequence[float]


def pack(result: Result, ids: Sequence[int] = ()) -> bytes:
    """As a `Detection2DArray`. `ids` has each box's track, or a negative number for none."""
    frame_id, labels = result.frame.frame_id, result.labels
    rows = result.detections.rows.tolist()  # Taking columns first would add a fifth to the time.
    stamp, (opening, offset) = pack_stamp(result.frame.stamp_ns), _opening(frame_id, len(rows))
    pieces = [stamp, opening]
    for (x1, y1, x2, y2, score, label), (ending, after) in zip(rows, _endings(ids), strict=False):
        numbers = _pack_2d(score, 1.0, (x1 + x2) * 0.5, (y1 + y2) * 0.5, x2 - x1, y2 - y1)
        pieces += stamp, _names(frame_id, labels[trunc(label)], offset), numbers, ending
        offset = after
    return join_pieces(pieces)


def pack_ready(
    frame: Frame, names: Sequence[str], blocks: NDArray[Any], ids: Sequence[int]
) -> bytes:
    """As a `Detection2DArray` in which every detection has a hypothesis for each of `names`.

    A row of `blocks` holds one detection's bytes, from its first score to the end of its box.
    """
    stamp, (opening, offset) = pack_stamp(frame.stamp_ns), _opening(frame.frame_id, len(blocks))
    pieces: list[Any] = [stamp, opening]
    for block, (ending, after) in zip(blocks, _endings(ids), strict=False):
        pieces += stamp, _names(frame.frame_id, names[0], offset, len(names)), block, ending
        offset = after
    return join_pieces(pieces)


def pack_3d(
    stamp_ns: int, frame_id: str, objects: Sequence[tuple[str, float, int, _Triple, _Triple]]
) -> bytes:
    """As a `Detection3DArray`, from each object's label, score, track, centre and size."""
    stamp, (opening, offset) = pack_stamp(stamp_ns), _opening(frame_id, len(objects))
    pieces = [stamp, opening]
    for label, score, id, centre_m, size_m in objects:
        numbers = _pack_3d(score, *centre_m, 1.0, *centre_m, 1.0, *size_m)
        names, (ending, offset) = _names(frame_id, label, offset), _ending(id)
        pieces += stamp, names, numbers, ending
    return join_pieces(pieces)


@lru_cache(maxsize=1024)
def _opening(frame_id: str, count: int) -> tuple[bytes, int]:
    """What is between the array's stamp and its first detection, and that detection's offset."""
    piece = CdrWriter().text(frame_id).numbers("I", count).piece()
    return piece, len(piece) % 8


@lru_cache(maxsize=4096)
def _names(frame_id: str, label: str, offset: int, count: int = 1) -> bytes:
    """What is between a detection's stamp and the score of its first hypothesis."""
    return CdrWriter(offset).text(frame_id).numbers("I", count).text(label).align(8).piece()


@lru_cache(maxsize=4096)
def _ending(id: int) -> tuple[bytes, int]:
    """A detection's id, and the next detection's offset."""
    piece = CdrWriter().text(str(id) if id >= 0 else "").align(4).piece()
    return piece, len(piece) % 8


_NO_ID = _ending(-1)


def _endings(ids: Sequence[int]) -> Iterator[tuple[bytes, int]]:
    """Without end, as `ids` may stop before the boxes do."""
    return chain(map(_ending, ids), repeat(_NO_ID)) if len(ids) else repeat(_NO_ID)
