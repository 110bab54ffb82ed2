"""Each kernel against the CPU reference, on mapped and on copied memory. No engine is involved."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from amr_trt.core.backend import SMALLEST_BUFFER
from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.geometry import RESIZE_MODES, ROTATIONS
from amr_trt.core.results import Selection
from amr_trt.core.sensor import CameraConfig
from amr_trt.engines.recipe import BuildSettings
from amr_trt.model.load import load_model
from amr_trt.pipeline.buffers import BufferPool, SharedFrame
from amr_trt.sensors.camera.input import PictureInput, Preprocess
from amr_trt.sensors.camera.sensor import CameraSensor
from amr_trt.tasks.boxes.decode import postprocess
from support import images, tasks
from support.layouts import BY_NAME, IN_FRACTIONS, IN_PIXELS, LAYOUTS, SIZE, spoiled
from support.models import brightest_channel, tiny_detr, tiny_yolox

pytestmark = pytest.mark.gpu


class Bench:
    def __init__(self, model, gpu, arena, memory):
        from amr_trt.backends.cuda.kernels import Launcher, StageMemory
        from amr_trt.backends.cuda.slot import GpuSlot

        self.model, self.stream, self.pool = (
            model,
            arena.stream(),
            BufferPool(gpu.allocate, 1),
        )
        self.slot = slot = GpuSlot(model, arena, self.stream)
        before, after = (StageMemory(gpu.device, arena, slot, memory == "copy") for _ in range(2))
        slot.decoder = model.task.kernels(after)
        slot.kernels = [model.input.kernels(before), slot.decoder]
        launcher = Launcher(gpu.device, arena)
        self._preprocess, self._postprocess = (launcher.load(each.work) for each in slot.kernels)

    def preprocess(self, image, rotation=0, selection=Selection(), start=None):  # noqa: B008
        slot, model, buffer, sent = self.slot, self.model, None, image
        if start is not None:  # As after a message's header.
            buffer = self.pool.borrow(start + image.data.size)
            sent = image.stored_in(buffer.array[start:])
            sent.data[:] = image.data
        staging = CameraSensor(CameraConfig(rotation=rotation)).staging(image, [model.input], False)
        SharedFrame(Frame(sent), buffer, staging).put_in(slot, 0, self.pool)
        slot.selection = selection
        if slot.buffer.uploaded:
            self.stream.after(slot.buffer.uploaded)
        slot.describe_frame(self.stream)
        self._preprocess(self.stream)
        on_gpu = slot.read(model.input.name)
        self.pool.give_back(slot.buffer)
        on_cpu = np.empty_like(on_gpu)
        model.input.fill(image, slot.placement, on_cpu)
        return np.abs(on_gpu - on_cpu)[0] / model.picture.preprocess.gain[:, None, None]

    def postprocess(self, outputs):
        for name, values in outputs.items():
            self.slot.write(name, values)
        self._postprocess(self.stream)
        self.stream.wait()
        return self.slot.detections()


@pytest.fixture(scope="module", params=["mapped", "copy"])
def bench_for(request):
    from amr_trt.backends.cuda.backend import GpuBackend
    from amr_trt.backends.cuda.memory import Arena

    gpu = GpuBackend(request.param, 0, BuildSettings())

    @contextmanager
    def bench_for(model):
        with gpu.device.current(), Arena() as arena:
            yield Bench(model, gpu, arena, request.param)

    yield bench_for
    gpu.close()


def noise(random, width, height):
    return random.integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("encoding", images.ALL)
def test_preprocess_on_every_encoding(bench_for, tmp_path, encoding):
    random = np.random.default_rng(2)
    with bench_for(load_model(tiny_yolox(tmp_path))) as bench:
        for size in [(64, 64), (63, 63), (640, 480), (333, 501), (3, 3), (17, 5), (2001, 3)]:
            for rotation, padding, big in zip(ROTATIONS, (0, 0, 7, 32), (0, 1, 1, 0), strict=True):
                sent = images.encode(noise(random, *size), encoding, padding, bool(big))
                levels = bench.preprocess(sent.image(), rotation)
                assert levels.max() <= (2 if encoding in images.YUV else 1), (size, rotation)
                assert levels.mean() < 0.3


@pytest.mark.parametrize("encoding", ["mono16", "rgb16", "bgra16", "bayer_grbg16"])
@pytest.mark.parametrize("big_endian", [False, True])
def test_preprocess_at_every_bit_depth(bench_for, tmp_path, big_endian, encoding):
    """From one frame to the next only the depth changes, which the kernel must be told."""
    picture = noise(np.random.default_rng(5), 64, 64)  # The model's size, so nothing is blended.
    with bench_for(load_model(tiny_yolox(tmp_path))) as bench:
        for sent, stated in [(10, 10), (12, 12), (12, 10), (8, 8), (14, 14), (16, 16), (12, 0)]:
            image = images.in_bits(picture, sent, big_endian, encoding).image()
            image.bit_depth = stated
            assert bench.preprocess(image).max() < 0.01, (sent, stated)


@pytest.mark.parametrize("resize", RESIZE_MODES)
def test_preprocess_normalises_and_survives_a_change_of_size(bench_for, tmp_path, resize):
    settings = Preprocess(resize, "rgb", 1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 9)
    random = np.random.default_rng(3)
    model = load_model(tiny_detr(tmp_path))
    with bench_for(
        replace(model, input=PictureInput("images", model.picture.size, settings))
    ) as bench:
        for size in [(1920, 1080), (1, 1), (3840, 2160), (101, 977)]:
            image = images.encode(noise(random, *size), "bgr8").image()
            assert all(bench.preprocess(image, rotation).max() < 1.01 for rotation in ROTATIONS)


def test_preprocess_reads_pixels_anywhere_in_their_buffer(bench_for, tmp_path):
    random = np.random.default_rng(4)
    with bench_for(load_model(tiny_yolox(tmp_path))) as bench:
        for size in [(64, 64), (1920, 1080)]:
            for start in (0, 44, 1092, SMALLEST_BUFFER - 3 * size[0] * size[1]):
                image = images.encode(noise(random, *size), "bgr8").image()
                assert bench.preprocess(image, start=start).max() <= 1, (size, start)
        with pytest.raises(ValueError, match="not in the buffer"):
            bench.slot.buffer.commit(image.data, False)


def yolox_outputs(random, shapes):
    output = random.uniform(0, 1, shapes["output"]).round(1)  # Coarse, so that scores tie.
    output[..., :4] = random.uniform(-1, 2.5, (*output.shape[:2], 4))
    return {"output": np.float32(output)}


def detr_outputs(random, shapes):
    logits, boxes = (
        random.normal(0, 4, shapes["logits"]),
        random.uniform(0, 1, shapes["pred_boxes"]),
    )
    return {"logits": np.float32(logits), "pred_boxes": np.float32(boxes)}


@pytest.mark.parametrize(
    ("make", "outputs_of", "can_overflow"),
    [
        (lambda folder: tiny_yolox(folder, 416, 80), yolox_outputs, True),
        (lambda folder: tiny_yolox(folder, 64, 3), yolox_outputs, False),
        (tiny_detr, detr_outputs, False),
    ],
)
def test_postprocess_matches_in_order(bench_for, tmp_path, make, outputs_of, can_overflow):
    model, random, seen = load_model(make(tmp_path)), np.random.default_rng(4), set()
    image = images.encode(noise(random, 300, 170), "bgr8").image()
    selections = [Selection(0.0), Selection(0.95, 0.3), Selection(0.3, 0.1, frozenset({0, 2}))]
    with bench_for(model) as bench:
        for rotation in ROTATIONS:
            for selection in [*selections, Selection(1.0)]:
                bench.preprocess(image, rotation, selection)
                outputs = outputs_of(random, model.outputs)
                got = bench.postprocess(outputs)
                expected = postprocess(outputs, model.task.head, bench.slot.placement, selection)
                np.testing.assert_allclose(got.rows, expected.rows, rtol=1e-5, atol=1e-3)
                assert got.truncated == expected.truncated
                assert (bench.postprocess(outputs).rows == got.rows).all()
                seen.add((bool(len(got.rows)), got.truncated))
    assert seen >= {(False, False), (True, False), (True, can_overflow)}


def test_over_the_candidate_limit_keeps_the_best(bench_for, tmp_path):
    model, random = load_model(tiny_yolox(tmp_path, 416, 3)), np.random.default_rng(5)
    outputs, selection = yolox_outputs(random, model.outputs), Selection(0.0, 0.01)
    outputs["output"][..., 2:4] = 3  # Large, so that NMS leaves far fewer than its own limit.
    with bench_for(model) as bench:
        bench.preprocess(images.encode(noise(random, 99, 99), "bgr8").image(), 0, selection)
        got = bench.postprocess(outputs)
        expected = postprocess(outputs, model.task.head, bench.slot.placement, selection)
    assert got.truncated and 0 < len(got.rows) < 300
    np.testing.assert_allclose(got.rows, expected.rows, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(("column", "value"), [(1, np.nan), (4, np.inf), (5, np.nan), (84, np.nan)])
def test_nan_is_an_error_and_the_next_frame_works(bench_for, tmp_path, column, value):
    model, random = load_model(tiny_yolox(tmp_path, 64, 80)), np.random.default_rng(6)
    good = yolox_outputs(random, model.outputs)
    bad = good["output"].copy()
    bad[0, -1, column] = value
    with bench_for(model) as bench:
        bench.preprocess(images.encode(noise(random, 99, 99), "bgr8").image())
        expected = bench.postprocess(good).rows
        with pytest.raises(FrameError, match="NaN"):
            bench.postprocess({"output": bad})
        assert len(expected) and (bench.postprocess(good).rows == expected).all()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_layout_matches_in_order(bench_for, tmp_path, layout):
    model, random = layout.load(tmp_path), np.random.default_rng(7)
    image = images.encode(noise(random, 300, 170), "bgr8").image()
    with bench_for(model) as bench:
        for rotation in ROTATIONS:
            for selection in (Selection(0.01), Selection(0.45, 0.2, frozenset(range(0, 40, 3)))):
                bench.preprocess(image, rotation, selection)
                outputs = layout.crowd(random)
                got = bench.postprocess(outputs)
                expected = postprocess(outputs, model.task.head, bench.slot.placement, selection)
                assert len(expected.rows) and got.truncated == expected.truncated
                np.testing.assert_allclose(got.rows, expected.rows, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_layout_fails_on_a_bad_value_and_recovers(bench_for, tmp_path, layout):
    model, random = layout.load(tmp_path), np.random.default_rng(8)
    good = layout.crowd(random)
    with bench_for(model) as bench:
        bench.preprocess(images.encode(noise(random, 99, 99), "bgr8").image())
        expected = bench.postprocess(good).rows
        for bad in spoiled(good, model.task.head):
            with pytest.raises(FrameError):
                bench.postprocess(bad)
            assert len(expected) and (bench.postprocess(good).rows == expected).all()


@pytest.mark.parametrize("layout", IN_PIXELS, ids=str)
def test_boxes_from_0_to_1_match(bench_for, tmp_path, layout):
    model, random = layout.load(tmp_path), np.random.default_rng(9)
    with bench_for(model) as bench:
        bench.preprocess(images.encode(noise(random, 300, 170), "bgr8").image())
        # In the second, only some boxes are small enough to pass for fractions.
        for unit in (1 / SIZE, 4 / SIZE):
            outputs = layout.crowd(random, unit)
            expected = postprocess(outputs, model.task.head, bench.slot.placement, Selection()).rows
            assert len(expected) or unit[0] > 1 / SIZE[0]
            got = bench.postprocess(outputs).rows
            np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("layout", [*IN_FRACTIONS, BY_NAME["yolox"]], ids=str)
def test_boxes_that_are_scaled_already_spoil_one_frame(bench_for, tmp_path, layout):
    model, random = layout.load(tmp_path), np.random.default_rng(9)
    decoded = BY_NAME["yolox_decoded"].lone_box()
    scaled = layout.crowd(random, SIZE) if layout in IN_FRACTIONS else decoded
    with bench_for(model) as bench:
        bench.preprocess(images.encode(noise(random, 99, 99), "bgr8").image())
        with pytest.raises(FrameError, match="from 0 to 1"):
            bench.postprocess(scaled)
        assert len(bench.postprocess(layout.crowd(random)).rows)


@pytest.mark.parametrize("resize", RESIZE_MODES)
def test_masks_equal_the_reference(bench_for, tmp_path, resize):
    model = load_model(brightest_channel(tmp_path, preprocess={"resize": resize}))
    random = np.random.default_rng(5)
    with bench_for(model) as bench:
        for size in [(1920, 1080), (1, 1), (333, 501), (3841, 2161), (16384, 3)]:
            for rotation in ROTATIONS:
                bench.preprocess(images.encode(noise(random, *size), "bgr8").image(), rotation)
                # Few distinct values, so that ties are common.
                outputs = {
                    k: np.float32(random.integers(0, 4, v)) for k, v in model.outputs.items()
                }
                expected = model.task.decode(outputs, bench.slot.placement, Selection()).masks
                assert len(expected) == len(model.outputs)
                for got, wanted in zip(bench.postprocess(outputs).masks, expected, strict=True):
                    assert np.array_equal(got.classes, wanted.classes), (size, rotation)


def same_details(got, expected):
    np.testing.assert_allclose(got.rows, expected.rows, rtol=1e-5, atol=1e-3)
    assert got.truncated == expected.truncated
    if expected.keypoints is not None:
        np.testing.assert_allclose(got.keypoints, expected.keypoints, rtol=1e-5, atol=1e-3)
    if expected.depth:
        # A pixel whose centre is a cell's centre may or may not touch that cell's neighbour.
        close = np.isclose(got.depth.values, expected.depth.values, 0, 1e-2, equal_nan=True)
        assert close.mean() > 0.995
    if expected.instances is not None:
        wanted = expected.instances.numbered(expected.boxes)
        for found in (got, got.with_boxes(got.boxes)):  # As painted, and anew from the logits.
            assert (found.instances.numbered(found.boxes) != wanted).mean() < 0.001


@pytest.mark.parametrize("layout", [*tasks.LAYOUTS, "relative", "metric"])
def test_instance_masks_poses_and_depth_match(bench_for, tmp_path, layout):
    random = np.random.default_rng(3)
    paths = [tasks.depth_model(tmp_path, metric=layout == "metric")]
    if layout in tasks.LAYOUTS:
        paths = [make(tmp_path, layout) for make in (tasks.shapes_model, tasks.figures_model)]
    kept = []  # Some borrow the GPU's memory, and later ones find none to borrow.
    for model in map(load_model, paths):
        with bench_for(model) as bench:
            for size, rotation, count in zip(
                [(640, 480), (1, 1), (333, 501), (2501, 1001), (301, 97)],
                (*ROTATIONS, 0),
                (10, 3, 0, 4, 280 if layout == "end_to_end" else 100),
                strict=True,
            ):
                bench.preprocess(images.encode(noise(random, *size), "bgr8").image(), rotation)
                outputs = tasks.crowd(model, layout, random, count)
                expected = model.task.decode(outputs, bench.slot.placement, Selection())
                kept.append((bench.postprocess(outputs), expected))
            spoilt = {name: values.copy() for name, values in outputs.items()}
            if model.task.keypoint_names:
                model.task.poses.columns.of(spoilt)[:, 1] = np.nan
            else:
                [*spoilt.values()][-1][0, -1] = np.nan
            bench.preprocess(image := images.encode(noise(random, *size), "bgr8").image())
            with pytest.raises(FrameError, match="NaN"):
                bench.postprocess(spoilt)
            bench.preprocess(image)
            same_details(bench.postprocess(outputs), expected)
    for got, expected in kept:  # After all later frames, and after the slot has gone.
        same_details(got, expected)
