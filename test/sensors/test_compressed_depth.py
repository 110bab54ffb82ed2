import struct

import cv2
import numpy as np
import pytest

from amr_trt.core.errors import FrameError
from amr_trt.sensors.camera.compressed_depth import decode_depth
from amr_trt.sources.bags.bag import Bag
from amr_trt.sources.bags.message import fields_of


def packed(values, header=b""):
    return np.frombuffer(header + cv2.imencode(".png", values)[1].tobytes(), np.uint8)


def test_a_real_robot_s_depth(shared):
    bag = Bag(shared / "bags/spot_compressedDepth.bag")
    fields = fields_of(next(bag.messages(bag.counts)))
    millimetres = decode_depth(fields.data, fields.format)
    assert millimetres.dtype == np.uint16 and 300 < np.median(millimetres[millimetres > 0]) < 5000


def test_metres_come_back_from_their_inverse():
    scale, offset, metres = 100 * 101, 1 - 100 * 101 / 10, np.array([[0.5, 2, 8]])
    inverse = np.uint16(np.append(scale / metres + offset, [[0]], axis=1))
    data = packed(inverse, struct.pack("<i2f", 0, scale, offset))
    decoded = decode_depth(data, "32FC1; compressedDepth png")
    assert decoded[0] == pytest.approx([0.5, 2, 8, np.nan], rel=0.002, nan_ok=True)


@pytest.mark.parametrize(
    ("data", "format"),
    [
        (np.zeros(40, np.uint8), "16UC1; compressedDepth h264"),
        (packed(np.ones((2, 2), np.uint8)), "16UC1; png compressed"),
        (packed(np.ones((2, 2), np.uint16)), "32FC1; png compressed"),
    ],
)
def test_other_codecs_are_refused(data, format):
    with pytest.raises(FrameError, match="not a 16-bit PNG"):
        decode_depth(data, format)
