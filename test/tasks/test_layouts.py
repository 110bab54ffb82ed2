from types import SimpleNamespace

import numpy as np
import pytest

from amr_trt.core.errors import FrameError
from amr_trt.core.geometry import place
from amr_trt.core.results import Selection
from amr_trt.tasks.boxes.decode import postprocess
from support.layouts import BY_NAME, HEIGHT, IN_FRACTIONS, IN_PIXELS, LAYOUTS, SIZE, WIDTH, spoiled

every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)
TWICE = place((2 * WIDTH, 2 * HEIGHT), (WIDTH, HEIGHT), "stretch")


@every_layout
def test_one_box_reads_the_same_in_every_layout(tmp_path, layout):
    model = layout.load(tmp_path)
    rows = postprocess(layout.lone_box(), model.task.head, TWICE, Selection()).rows
    assert model.family == layout.family
    assert rows.tolist() == [pytest.approx([40, 20, 88, 52, 0.75, 37], rel=1e-5)]


@every_layout
def test_only_dense_layouts_are_suppressed(tmp_path, layout):
    same = np.tile([32.0, 18, 24, 16], (layout.rows, 1))
    outputs = layout.outputs(same, np.full(layout.rows, 0.5), np.zeros(layout.rows, int))
    rows = postprocess(outputs, layout.load(tmp_path).task.head, TWICE, Selection()).rows
    assert len(rows) == (1 if layout.name.startswith("yolo") else layout.rows)


@every_layout
def test_a_bad_value_is_an_error(tmp_path, layout):
    head = layout.load(tmp_path).task.head
    for bad in spoiled(layout.lone_box(), head):
        with pytest.raises(FrameError, match=r"NaN|whole number below 40"):
            postprocess(bad, head, TWICE, Selection())


@pytest.mark.parametrize("layout", IN_PIXELS, ids=str)
def test_boxes_from_0_to_1_read_as_those_in_pixels(tmp_path, layout):
    head = layout.load(tmp_path).task.head
    crowds = (layout.crowd(np.random.default_rng(2), unit) for unit in (1, 1 / SIZE))
    expected, got = (postprocess(crowd, head, TWICE, Selection()).rows for crowd in crowds)
    assert len(expected) > 10
    np.testing.assert_allclose(got, expected, atol=1e-3)


@pytest.mark.parametrize("layout", IN_PIXELS, ids=str)
def test_a_speck_in_the_corner_stays_one(tmp_path, layout):
    boxes, scores = np.tile([40.0, 30, 8, 8], (layout.rows, 1)), np.zeros(layout.rows)
    boxes[0], scores[0] = (0.5, 0.5, 1, 1), 0.9
    outputs = layout.outputs(boxes, scores, np.zeros(layout.rows, int))
    rows = postprocess(outputs, layout.load(tmp_path).task.head, TWICE, Selection()).rows
    assert rows[:, :4].tolist() == [pytest.approx([0, 0, 2, 2])]


@pytest.mark.parametrize("layout", IN_FRACTIONS, ids=str)
def test_pixels_in_place_of_fractions_are_no_empty_scene(tmp_path, layout):
    outputs = layout.crowd(np.random.default_rng(2), SIZE)
    with pytest.raises(FrameError, match="in pixels, where its family has boxes from 0 to 1"):
        postprocess(outputs, layout.load(tmp_path).task.head, TWICE, Selection())


def test_a_decoded_yolox_is_not_decoded_again(tmp_path):
    head = BY_NAME["yolox"].load(tmp_path).task.head
    with pytest.raises(FrameError, match="`yolox_decoded`"):
        postprocess(BY_NAME["yolox_decoded"].lone_box(), head, TWICE, Selection())


def test_padding_rows_and_inverted_corners_are_no_detections(tmp_path):
    layout = BY_NAME["end_to_end"]
    outputs = layout.lone_box()
    outputs["output0"][0, :2] = [[0, 0, 0, 0, 0, -1], [30, 10, 20, 20, 0.9, 1]]
    assert len(postprocess(outputs, layout.load(tmp_path).task.head, TWICE, Selection()).rows) == 1


@every_layout
def test_the_benchmarks_usual_node_reads_it_too(tmp_path, layout):
    usual = pytest.importorskip("amr_trt.bench.usual", reason="needs ROS")
    model, random = layout.load(tmp_path), np.random.default_rng(1)
    scores = random.permutation(np.linspace(0.1, 0.9, layout.rows))
    boxes, classes = random.uniform(15, 50, (layout.rows, 4)), random.integers(36, 40, layout.rows)
    outputs, selection = layout.outputs(boxes, scores, classes), Selection(0.5)
    expected = postprocess(outputs, model.task.head, TWICE, selection).rows
    engine = SimpleNamespace(input=np.zeros((1, 3, HEIGHT, WIDTH), "f4"), run=lambda: outputs)
    picture = np.zeros((2 * HEIGHT, 2 * WIDTH, 3), np.uint8)
    got = usual.UsualDetector(model, engine, selection).detect(picture).rows
    assert len(expected) > 10
    np.testing.assert_allclose(got, expected, atol=1e-3)
