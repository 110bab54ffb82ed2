import numpy as np
import pytest
from rosbags.highlevel import AnyReader

from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Image
from amr_trt.core.results import Detections, Result
from amr_trt.sources.bags.writer import detections_mcap
from sources.media import picture


def result(stamp_ns):
    frame = Frame(Image.from_array(picture()), stamp_ns, "front")
    rows = np.float32([[10, 20, 30, 60, 0.5, 1], [0, 0, 2, 2, 0.25, 0]])
    return Result(frame, "", "", ("person", "pallet ü"), Detections(rows))


def test_another_reader_decodes_it_by_its_own_definitions(tmp_path):
    with detections_mcap(tmp_path / "a.mcap") as mcap:
        for stamp_ns in (0, 0, 5 * 10**9):
            mcap.add(result(stamp_ns))
    with AnyReader([tmp_path / "a.mcap"]) as reader:
        connections, times_ns, data = zip(*reader.messages(), strict=True)
        message = reader.deserialize(data[-1], connections[-1].msgtype)
        digest = reader.typestore.hash_rihs01(connections[-1].msgtype)
    assert times_ns == (0, 10**8, 5 * 10**9) and connections[0].topic == "/detections"
    # That of vision_msgs 4.1.1.
    assert digest == "RIHS01_214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968"
    first, second = message.detections
    assert (message.header.stamp.sec, first.header.frame_id) == (5, "front")
    assert (first.bbox.center.position.y, first.bbox.size_x) == (40, 20)
    assert first.results[0].hypothesis.class_id == "pallet ü"
    assert second.results[0].hypothesis.score == 0.25


def test_a_failure_leaves_no_file(tmp_path):
    with pytest.raises(KeyboardInterrupt), detections_mcap(tmp_path / "a.mcap") as mcap:
        mcap.add(result(1))
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write"), detections_mcap(tmp_path / "file/a.mcap"):
        pass
