"""Our packing and unpacking, against rclpy's own serializer."""

import numpy as np
import pytest
from rclpy.serialization import deserialize_message
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray

from amr_trt.core.errors import FrameError
from amr_trt.core.results import Detections, Result
from amr_trt.ros.probes.typed import detections_message, serialized
from amr_trt.sensors.camera.messages import unpack_image
from amr_trt.tasks.boxes.messages import pack
from support.pipelines import frame
from support.robot import image_message

PICTURE = np.arange(5 * 7 * 3, dtype=np.uint8).reshape(5, 7, 3)
LABELS = (*("x" * length for length in range(1, 10)), "büßer 猫")


@pytest.mark.parametrize("frame_id", [*("c" * length for length in range(9)), "kamera/ü"])
@pytest.mark.parametrize("count", [0, 1, 30])
@pytest.mark.parametrize("tracked", [False, True])
def test_packed_bytes_are_rclpys(frame_id, count, tracked):
    random = np.random.default_rng(count + len(frame_id))
    rows = np.float32(random.uniform(0, len(LABELS), (count, 6)))
    header = Header(frame_id=frame_id)
    header.stamp.sec, header.stamp.nanosec = -5 if count == 1 else 1_800_000_000, 999_999_999
    sent = frame(PICTURE, header.stamp.sec * 10**9 + 999_999_999, frame_id=frame_id)
    ids = random.choice([-1, *10 ** np.arange(13)], count).tolist() if tracked else []
    ours = pack(Result(sent, "", "", LABELS, Detections(rows)), ids)
    typed = detections_message(header, Detections(rows), LABELS)
    for detection, id in zip(typed.detections, ids, strict=False):
        detection.id = str(id) if id >= 0 else ""
    assert deserialize_message(ours, Detection2DArray) == typed
    # Its padding holds whatever was in memory, where ours is zero.
    size = len(ours) - (3 if count else 0)
    mine, theirs = (np.frombuffer(b, np.uint8)[:size] for b in (ours, serialized(typed)))
    assert (mine == theirs)[mine != 0].all()


@pytest.mark.parametrize("frame_id", ["", "a", "ab", "abc", "ü"])
@pytest.mark.parametrize("encoding", ["bgr8", "mono8", "mono16", "yuv422_yuy2"])
def test_an_image_is_read_in_place(frame_id, encoding):
    message = image_message(PICTURE, encoding, padding=3, big_endian=True)
    message.header.frame_id, message.header.stamp.sec, message.header.stamp.nanosec = frame_id, 7, 9
    raw = serialized(message)
    got = unpack_image(raw, "/image", 0)
    image = got.image
    assert (got.frame_id, got.stamp_ns) == (frame_id, 7_000_000_009)
    assert (image.width, image.height, image.step, image.big_endian) == (7, 5, message.step, True)
    assert image.data.tobytes() == bytes(message.data)
    assert np.shares_memory(image.data, np.frombuffer(raw, np.uint8))


def test_a_cut_message_is_a_frame_error():
    raw = serialized(image_message(PICTURE))
    for length in range(raw.index(PICTURE.tobytes()) + PICTURE.size):
        with pytest.raises(FrameError):
            unpack_image(raw[:length], "/image", 0)
