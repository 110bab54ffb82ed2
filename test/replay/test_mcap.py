import numpy as np
import pytest
from rosbags.highlevel import AnyReader

from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Image
from amr_trt.core.results import Detections, Result
from amr_trt.core.task import ResultTopic
from amr_trt.model.load import load_model
from amr_trt.replay.exports import results_mcap
from replay import drives
from sources.media import picture
from support.models import tiny_yolox
from support.toy import Nearest


@pytest.fixture
def task(tmp_path_factory):
    return load_model(tiny_yolox(tmp_path_factory.mktemp("model"))).task


def result(stamp_ns):
    frame = Frame(Image.from_array(picture()), stamp_ns, "front")
    rows = np.float32([[10, 20, 30, 60, 0.5, 1], [0, 0, 2, 2, 0.25, 0]])
    return Result(frame, "", "", ("person", "pallet ü"), Detections(rows))


def test_another_reader_decodes_it_by_its_own_definitions(tmp_path, task):
    with results_mcap(tmp_path / "a.mcap", task) as mcap:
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


def test_a_failure_leaves_no_file(tmp_path, task):
    with pytest.raises(KeyboardInterrupt), results_mcap(tmp_path / "a.mcap", task) as mcap:
        mcap.add(result(1))
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with (
        pytest.raises(UserError, match="Cannot write"),
        results_mcap(tmp_path / "file/a.mcap", task),
    ):
        pass


def test_a_type_with_no_known_definition_is_refused(tmp_path):
    class Custom(Nearest):
        topics = (ResultTopic("nearest", "sonar_msgs/msg/Nearest"),)

    refusal = pytest.raises(UserError, match=r"sonar_msgs/msg/Nearest.*Leave `--mcap` out")
    with refusal, results_mcap(tmp_path / "a.mcap", Custom()):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("measured", [False, True])
def test_a_segmentation_model_gives_its_masks_and_no_empty_boxes(drive, measured):
    drive.model = drive.floor
    out = drive.golden("--mcap", *["--floor-model", drive.floor] * measured)
    with AnyReader([out / "detections.mcap"]) as reader:
        assert list(reader.topics) == ["/output/mask"]
        masks = [reader.deserialize(data, one.msgtype) for one, _, data in reader.messages()]
    for mask, shot in zip(masks, drives.shots(), strict=True):
        assert (mask.data == shot.floor().detections.masks[0].classes.ravel()).all()
