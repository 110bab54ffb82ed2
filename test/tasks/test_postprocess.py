import numpy as np
import pytest

from amr_trt.core.errors import FrameError
from amr_trt.core.geometry import place
from amr_trt.core.results import MAX_DETECTIONS, Selection
from amr_trt.model.load import load_model
from amr_trt.tasks.boxes.decode import postprocess
from support.models import tiny_detr, tiny_yolox, yolox_output


@pytest.fixture
def run(tmp_path):
    def run(output, side=64, **selection):
        head = load_model(tiny_yolox(tmp_path, side)).task.head
        placement = place((2 * side, side), (side, side), "letterbox")
        return postprocess({"output": output}, head, placement, Selection(**selection))

    return run


def test_a_box_comes_back_in_image_pixels(run):
    assert run(yolox_output()).rows.tolist() == [pytest.approx([24, 16, 56, 32, 0.72, 1])]
    assert not len(run(yolox_output(), score=0.73).rows)
    assert not len(run(yolox_output(), classes=frozenset({0, 2})).rows)


def test_nms_is_by_class_and_a_tie_goes_to_the_earlier_row(run):
    output = yolox_output()
    output[0, 11] = output[0, 12] = output[0, 10]
    output[0, 11, 0] = -0.4
    output[0, 12, [0, 6, 7]] = -1.5, 0, 0.8
    assert run(output).rows[:, [0, 5]].tolist() == [[24, 1], [24, 2]]
    assert len(run(output, iou=0.95).rows) == 3


def test_a_box_in_the_padding_is_no_detection(run):
    output = yolox_output()
    output[0, 10, 1] = 5
    assert not len(run(output).rows)


def test_too_many_keeps_the_best_and_says_so(run):
    output = yolox_output(256)
    output[0, :, 4], output[0, :, 5:] = np.linspace(0.9, 0.3, output.shape[1]), [1, 0, 0]
    detections = run(output, 256)
    assert detections.truncated and len(detections.rows) == MAX_DETECTIONS
    assert (detections.rows[:, 4] == output[0, :MAX_DETECTIONS, 4]).all()


@pytest.mark.parametrize("column", [0, 4, 7])
def test_nan_is_an_error_and_not_an_empty_scene(run, column):
    output = yolox_output()
    output[0, 50, column] = np.nan
    with pytest.raises(FrameError, match="NaN"):
        run(output)


def test_detr_scores_against_the_background(tmp_path):
    logits, boxes = np.full((1, 100, 92), -30, np.float32), np.zeros((1, 100, 4), np.float32)
    logits[..., 91] = 0
    logits[0, 7, 18], boxes[0, 7] = np.log(3), [0.5, 0.25, 0.2, 0.1]
    head, placement = (
        load_model(tiny_detr(tmp_path)).task.head,
        place((200, 100), (80, 48), "stretch"),
    )
    rows = postprocess({"logits": logits, "pred_boxes": boxes}, head, placement, Selection()).rows
    assert rows.tolist() == [pytest.approx([80, 20, 120, 30, 0.75, 18])]
