"""Keypoints as a `Detection2DArray`, in which each hypothesis of a box is one of its keypoints."""

from collections.abc import Sequence

import numpy as np

from amr_trt.core.cdr import CdrWriter
from amr_trt.core.frame import Frame
from amr_trt.core.results import Detections
from amr_trt.tasks.boxes.messages import pack_ready

# From a row of `Detections` to the centre's x and y, the angle and the size.
_TO_BOUNDS = np.zeros((6, 5))
_TO_BOUNDS[:4] = [[0.5, 0, 0, -1, 0], [0, 0.5, 0, 0, -1], [0.5, 0, 0, 1, 0], [0, 0.5, 0, 0, 1]]


class KeypointPacker:
    """One box's hypotheses are laid out once. A frame only puts its numbers into copies of that."""

    def __init__(self, names: Sequence[str]) -> None:
        writer, places = CdrWriter(), list[int]()
        for number, name in enumerate(names):
            if number:  # The first name comes before the block, which so starts with a double.
                writer.text(name).align(8)
            score = len(writer.piece()) // 8
            places += score + 1, score + 2, score
            writer.numbers("7dd288x", *[0] * 7, 1)
        self._names, self._places = names, np.array(places)
        self._block = np.frombuffer(writer.numbers("5d", *[0] * 5).piece(), "<f8")[None]

    def pack(self, frame: Frame, found: Detections, ids: Sequence[int]) -> bytes:
        blocks = self._block.repeat(len(found), axis=0)
        if found.keypoints is not None:  # Tracks that have just been reset stand in with no boxes.
            blocks[:, self._places] = found.keypoints.reshape(len(found), len(self._places))
        blocks[:, -5:] = found.rows @ _TO_BOUNDS
        return pack_ready(frame, self._names, blocks, ids)
