"""Instance masks, poses and depth: from their exports to the API, messages, tracks and trials."""

import ctypes
from dataclasses import replace
from itertools import islice
from mmap import mmap
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import amr_trt
from amr_trt.core.cdr import pack_pixels
from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.geometry import RESIZE_MODES, ROTATIONS, place
from amr_trt.core.result_image import ResultImage
from amr_trt.core.results import Result, Selection
from amr_trt.core.trial import TrialFrame
from amr_trt.model.load import load_model
from amr_trt.optimize.quantize.gate import Gate, Judge
from amr_trt.scene.tracking.tracker import Tracker
from amr_trt.sources.bags.writer import output_types
from amr_trt.tasks.boxes.masking import PeopleSearch
from support import tasks
from support.layouts import HEIGHT, WIDTH
from support.models import manifest
from support.pipelines import config, detect, frame
from support.tasks import FIGURE, OBJECTS, depth_model, figures_model, shapes_model

SIZE = WIDTH, HEIGHT
WIDE = np.zeros((3 * HEIGHT - 30, 3 * WIDTH, 3), np.uint8)  # 5 rows of padding lie above it.
PLAIN = place(SIZE, SIZE, "stretch")


def disc(row, scale=1, top=0, shape=SIZE[::-1]):
    y, x = (np.indices(shape) + 0.5) / scale
    return np.hypot(x - tasks.CENTRES[row, 0], y + top - tasks.CENTRES[row, 1]) < tasks.RADIUS


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def decoded(path, outputs, selection=Selection()):  # noqa: B008
    task = load_model(path).task
    return task, task.decode(outputs, PLAIN, selection)


def message(task, found, ids=(), frame_id="front"):
    sent = frame(np.zeros((HEIGHT, WIDTH, 3), np.uint8), 5_000_000_007, frame_id=frame_id)
    topic, result = task.topics[-1], Result(sent, "", "", task.labels, found)
    read = output_types().deserialize_cdr(task.pack(topic, result, ids), topic.type)
    assert (read.header.stamp.nanosec, read.header.frame_id) == (7, frame_id)
    return read


@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize("layout", tasks.LAYOUTS)
def test_each_box_has_its_own_mask_in_the_picture_as_it_was_sent(tmp_path, layout, rotation):
    with amr_trt.load(shapes_model(tmp_path, layout), backend="cpu", rotation=rotation) as model:
        found = model(np.rot90(WIDE, rotation // 90))
    assert found.labels == ["person", "pallet"]
    for row, mask in enumerate(found.instances):
        assert iou(np.rot90(mask, -rotation // 90), disc(row, 3, 5, WIDE.shape[:2])) > 0.97
    assert found.instances.all(axis=0).any(), "masks may overlap"
    assert found.draw()[found.instances[1]].any(axis=1).mean() > 0.8


@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize("layout", tasks.LAYOUTS)
def test_each_box_has_its_own_keypoints(tmp_path, layout, rotation):
    with amr_trt.load(figures_model(tmp_path, layout), backend="cpu", rotation=rotation) as model:
        found = model(np.rot90(WIDE, rotation // 90))
        assert model.keypoint_names[:2] == ("nose", "left_eye")
    x, y, sure = np.moveaxis((tasks.figures()[:2] - (0, 5, 0)) * (3, 3, 1), 2, 0)
    height, width = WIDE.shape[:2]
    for _ in range(rotation // 90):
        x, y, height, width = y, width - x, width, height
    np.testing.assert_allclose(found.keypoints, np.dstack([x, y, sure]), atol=1e-3)
    assert found.draw()[round(y[0, 7]), round(x[0, 7])].any()
    with pytest.raises(UserError, match="no instance masks"):
        found.instances  # noqa: B018


def test_keypoints_may_be_named_lack_a_confidence_or_be_fractions(tmp_path):
    figure, names = FIGURE[:2, :2], "{0: ['hook', 'tête'], 1: ['hook', 'tête']}"
    outputs = tasks.figures_outputs(figure=figure)
    outputs["output0"][0, [0, 1, 2, 3, 6, 7, 8, 9]] /= np.tile(SIZE, 4)[:, None]
    task, found = decoded(figures_model(tmp_path, figure=figure, kpt_names=names), outputs)
    assert task.keypoint_names == ("hook", "tête")
    np.testing.assert_allclose(found.keypoints[0], [[8, 8, 1], [24, 10, 1]], atol=1e-3)


@pytest.mark.parametrize("resize", RESIZE_MODES)
@pytest.mark.parametrize("rotation", ROTATIONS)
def test_depth_lies_on_its_pixels_and_no_padding_gets_in(tmp_path, resize, rotation):
    y, x = np.indices((128, 256))
    grey = (60 + x // 2 + y // 3).astype(np.uint8)
    grey = grey if rotation in (0, 180) else grey.T
    path = depth_model(tmp_path, metric=True, preprocess={"resize": resize, "pad": 255})
    with amr_trt.load(path, backend="cpu", rotation=rotation) as model:
        found = model(grey)
    assert model.depth_is_metric and repr(found) == "<Prediction: metric depth>"
    np.testing.assert_allclose(found.depth, grey / 25.5, atol=0.12)
    assert np.abs(found.depth - grey / 25.5).mean() < 0.015
    with pytest.raises(UserError, match="Read `depth`"):
        found.boxes  # noqa: B018


@pytest.mark.parametrize("metric", [None, True])
def test_only_metres_of_zero_mean_no_depth(tmp_path, metric):
    cells = np.full((1, 1, HEIGHT // 2, WIDTH // 2), 4, np.float32)
    cells[..., :10] = 0
    task, found = decoded(depth_model(tmp_path, metric=metric), {"out": cells})
    image = message(task, found)
    assert (image.encoding, image.width, image.step) == ("32FC1", WIDTH, 4 * WIDTH)
    values = np.unique(image.data.view("<f4"))
    np.testing.assert_array_equal(values, [4, np.nan] if metric else [0, 1, 3, 4])


def test_a_real_depth_model_gives_what_its_authors_resize_gives(tmp_path, shared, pictures):
    (tmp_path / "mono.onnx").symlink_to(shared / "models/tcmonodepth.onnx")
    path = manifest(str(tmp_path / "mono.onnx"), family="depth", preprocess={"scale": 1})
    raw, bgr = [], cv2.imread(str(min((shared / "road").glob("*.jpg"))))
    with amr_trt.load(path, backend="cpu") as model:
        depth, slot = model(bgr).depth, model._pipeline.lanes[""].runner.slots
        raw = [each.read(name).squeeze() for each in slot for name in model._pipeline.model.outputs]
    resized = cv2.resize(max(raw, key=np.ptp), bgr.shape[1::-1])
    np.testing.assert_allclose(depth, resized, atol=1e-4 * depth.max())
    assert not model.depth_is_metric and depth[-50:].mean() > 2 * depth[:50].mean()


def test_the_numbers_in_the_image_are_rows_of_the_message_after_any_selection(tmp_path):
    search, task = PeopleSearch(), load_model(shapes_model(tmp_path)).task
    for selection, rows in [(Selection(), (0, 1)), (Selection(classes=frozenset([1])), (1,))]:
        wide = task.decode(tasks.shapes_outputs(), PLAIN, search.widened(task, selection))
        # As the GPU leaves it.
        wide.instances.painted, wide.instances.painted_count = (
            wide.instances.numbered(wide.boxes),
            3,
        )
        image = message(task, search.split(wide, task, selection)[0])
        numbers, taken = image.data.reshape(HEIGHT, WIDTH), np.zeros((HEIGHT, WIDTH), bool)
        assert image.encoding == "mono8" and numbers.max() == len(rows) < len(wide)
        for number, row in enumerate(rows, 1):
            assert iou(numbers == number, disc(row) & ~taken) > 0.95
            taken |= disc(row)


@pytest.mark.parametrize("frame_id", ["", "a", "front", "camera_optical"])
def test_keypoints_are_the_hypotheses_of_their_box(tmp_path, frame_id):
    task, found = decoded(figures_model(tmp_path), tasks.figures_outputs())
    assert not message(task, found[:0]).detections
    read = message(task, found[::-1], [1234, -1], frame_id).detections
    assert [one.id for one in read] == ["1234", ""]
    assert (read[0].bbox.center.position.x, read[0].bbox.size_y) == pytest.approx((40, 32))
    for one, points in zip(read, tasks.figures()[1::-1], strict=True):
        assert tuple(r.hypothesis.class_id for r in one.results) == task.keypoint_names
        places = [(r.pose.pose.position, r.hypothesis.score) for r in one.results]
        np.testing.assert_allclose([(p.x, p.y, score) for p, score in places], points, atol=1e-4)


@pytest.mark.parametrize("lends", [True, False])
def test_memory_that_a_result_or_its_message_holds_is_never_written_again(lends):
    def mapped(size):
        return (host := np.zeros(size, np.uint8)), host.ctypes.data

    def lasting(size):
        return lends and (host := mmap(-1, size), np.frombuffer(host, np.uint8).ctypes.data)

    memory = SimpleNamespace(mapped=mapped, lasting=lasting)
    image, held = ResultImage(memory, np.uint8, lambda at: at.map_axes(SIZE, SIZE)), []
    block, copied = b"", []
    for number in range(1, 8):
        at = place((3, 2) if number < 7 else (300, 200), SIZE, "stretch")
        block = image.prepare(sent := frame(WIDE, number), at) or block
        image.rehearse()
        ctypes.memset(int.from_bytes(block[:8], "little"), number, at.image_width * at.image_height)
        packed = pack_pixels(sent, pixels := image.take())
        copied.append(not np.shares_memory(np.asarray(packed), pixels))
        for header, view in [(replace(sent, stamp_ns=0), pixels), (sent, pixels.T), (sent, pixels)]:
            assert pack_pixels(header, view) == pack_pixels(header, view.copy())
        held += [(number, packed if number % 2 else pixels[-1])] * (number > 2)
        del packed, pixels, view
    assert all(set(bytes(kept[-3:])) == {number} for number, kept in held)
    assert copied == [not lends or number in (5, 6) for number in range(1, 8)]


def test_predicted_boxes_take_their_masks_and_keypoints_along(tmp_path):
    _, found = decoded(shapes_model(tmp_path), tasks.shapes_outputs())
    found.keypoints, tracker = tasks.figures()[:2].astype(np.float32), Tracker()
    tracker.update(found, 0)
    shift = np.array([[1.0, 0, -20], [0, 1, 0], [0, 0, 1]])  # The first box is cut by the edge.
    moved, _ = tracker.predict(1, SIZE, shift)
    expected = np.pad(disc(0)[:, 20:], ((0, 0), (0, 20)))
    assert iou(moved.instances.numbered(moved.boxes) == 1, expected) > 0.95
    np.testing.assert_allclose(moved.keypoints[1], found.keypoints[1] - (20, 0, 0), atol=0.01)
    assert moved.keypoints[0, 0].tolist() == pytest.approx([0, 8, 0], abs=0.01)


def test_more_objects_than_numbers_are_reported_as_truncated(tmp_path):
    crowd = np.tile(OBJECTS[:1], (280, 1))
    outputs = tasks.shapes_outputs() | {"output0": tasks.table("end_to_end", crowd[:, :4], crowd)}
    _, found = decoded(shapes_model(tmp_path, "end_to_end"), outputs)
    assert len(found) == len(found.instances.patches) == 255 and found.truncated


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_spoils_the_frame(tmp_path, value):
    shapes, figures = tasks.shapes_outputs(), tasks.figures_outputs()
    shapes["output1"][0, 3, 5, 5] = figures["output0"][0, -3, 3] = value
    depth = {"out": np.full((1, 1, HEIGHT // 2, WIDTH // 2), value, np.float32)}
    for make, outputs in (shapes_model, shapes), (figures_model, figures), (depth_model, depth):
        with pytest.raises(FrameError, match="NaN or infinity"):
            decoded(make(tmp_path), outputs)


def test_a_users_stage_for_boxes_takes_no_masks_away(tmp_path):
    stage = SimpleNamespace(enqueue=lambda slot, stream: slot.write_detections([]))
    (result,) = detect(config(shapes_model(tmp_path)), [frame(WIDE)], {"postprocess": stage})
    assert len(result.detections.instances.patches) == 2


@pytest.mark.parametrize(
    ("make", "keys", "error"),
    [
        (shapes_model, {"family": "yolov8"}, "Write `family: yolo_seg`"),
        (shapes_model, {"family": "yolo_pose"}, "`output1` 1x4x16x24. Expected"),
        (shapes_model, {"family": "yolo_seg", "labels": ["one"]}, "has 1 names"),
        (shapes_model, {"family": "yolo_seg", "metric": True}, "only for `family: depth`"),
        (figures_model, {"family": "depth"}, "Expected: one plane"),
        (figures_model, {"family": "depth", "labels": ["one"]}, "no `labels`. Remove it"),
        (lambda at: figures_model(at, kpt_shape="[17, 2]"), {"family": "yolo_pose"}, "kpt_shape"),
        (lambda at: figures_model(at, kpt_shape="many"), {"family": "yolo_pose"}, "kpt_shape"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(tmp_path, make, keys, error):
    with pytest.raises(UserError, match=error):
        load_model(manifest(make(tmp_path), **keys))


def test_an_export_that_states_depth_needs_no_manifest_and_is_relative(tmp_path):
    model = load_model(tasks.exported(tmp_path, "depth", {"output0": np.ones((1, 1, 64, 96))}))
    assert model.family == "depth" and not model.task.has_metric_depth


def wrong_ones(folder):
    """Each model, its outputs, and outputs whose boxes are right while the rest is wrong."""
    shapes, ramp = tasks.shapes_outputs(), np.float32(1 + np.indices((1, 1, 32, 48))[3])
    yield shapes_model(folder), shapes, shapes | {"output1": -shapes["output1"]}
    yield figures_model(folder), tasks.figures_outputs(), tasks.figures_outputs(figure=1 - FIGURE)
    yield depth_model(folder), {"out": ramp}, {"out": 1 / ramp}
    yield depth_model(folder, metric=True), {"out": ramp}, {"out": 1.5 * ramp}


def test_an_engine_or_an_update_that_is_wrong_beyond_its_boxes_is_found_out(tmp_path):
    for path, right, wrong in wrong_ones(tmp_path):
        task = (model := load_model(path)).task
        rounded = {name: np.float32(np.float16(v * 1.001)) for name, v in right.items()}
        assert not task.mismatch([(right, rounded)], False)
        # Rows that only pad these outputs are alike on both sides, and must not outvote the rest.
        assert "differ" in task.mismatch([(right, wrong)], False)
        old, close, off = (
            task.trial.kept(task.decode(outputs, PLAIN, Selection()))
            for outputs in (right, rounded, wrong)
        )
        samples = [TrialFrame(frame(WIDE), (), task.labels, old), TrialFrame(frame(WIDE), ())]
        task.trial.judge(model, Selection(), samples, [close] * 2)
        with pytest.raises(UserError, match="If the old model errs"):
            task.trial.judge(model, Selection(), samples, [off] * 2)


def test_the_int8_gate_judges_masks_and_keypoints_too(tmp_path):
    for path, *sides in islice(wrong_ones(tmp_path), 2):
        right, wrong = ([decoded(path, outputs)[1]] * 30 for outputs in sides)
        judge = Judge(Gate(0.25, 0.65, ()), range(30), right, None)
        assert [check.passed for check in judge.checks(right)] == [True, True]
        assert [check.passed for check in judge.checks(wrong)] == [True, False]
