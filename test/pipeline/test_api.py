"""`amr_trt.load`."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import amr_trt
from support import images
from support.detector import square_detector, square_pictures
from support.models import LEVEL, brightest_channel, sonar_model, tiny_yolox
from support.pipelines import config, detect, found, frame


@pytest.fixture
def load(backend):
    return lambda model, **more: amr_trt.load(
        model, backend=backend, optimization_level=LEVEL, **more
    )


def test_it_finds_what_the_pipeline_finds(backend, load, yolox, shared, pictures):
    name, bgr = next(iter(pictures.items()))
    (expected,) = map(found, detect(config(yolox, backend, score=0.3), [frame(bgr)]))
    with load(yolox, score=np.float64(0.3)) as model:
        for result in (
            model(bgr),
            model(shared / "coco/images" / name),
            model(bgr[..., ::-1], encoding="rgb8"),
        ):
            assert (
                list(zip(result.labels, result.scores, result.boxes.tolist(), strict=True))
                == expected
            )
    assert expected and result.masks == {} and not result.truncated
    x, y = result.boxes[0, :2].round().astype(int)
    assert result.draw().shape == bgr.shape and (result.draw() != bgr)[y : y + 9, x].any()


def test_masks_have_the_picture_s_size_and_there_are_no_boxes(load, tmp_path):
    picture = np.zeros((50, 120, 3), np.uint8)
    picture[:, :60, 0] = picture[:, 60:, 1] = 200
    with load(brightest_channel(tmp_path)) as model:
        result = model(picture)
    drawn, picture[:] = result.draw(), 0
    assert model.mask_labels["colour"] == ("red", "green", "blue")
    assert result.masks["colour"].shape == (50, 120)
    assert result.masks["colour"][25, [10, 110]].tolist() == [2, 1]
    assert (result.draw() == drawn).all()  # The caller has reused its array.
    with pytest.raises(amr_trt.UserError, match="gives no boxes"):
        len(result.boxes)


def test_threads_each_get_their_own_answer(load, tmp_path):
    pictures = [cv2.imread(str(path)) for path in sorted(square_pictures(tmp_path, 8)[0].iterdir())]
    with load(square_detector(tmp_path)) as model, ThreadPoolExecutor(4) as threads:
        alone = [model(picture).boxes.tolist() for picture in pictures]
        together = [result.boxes.tolist() for result in threads.map(model, pictures * 10)]
    assert together == alone * 10 and len(set(map(str, alone))) == 8


@pytest.mark.parametrize(
    "encoding", ["mono8", "bgra8", "rgb16", "yuyv", "nv12", "nv24", "bayer_rggb8"]
)
def test_arrays_of_other_encodings_are_read(tmp_path, encoding):
    sent = images.encode(np.random.default_rng(0).integers(0, 200, (24, 32, 3), np.uint8), encoding)
    pixels = sent.data.view("<u2" if "16" in encoding else np.uint8)
    pixels = pixels.reshape(-1, 32) if encoding.startswith("nv") else pixels.reshape(24, 32, -1)
    with amr_trt.load(tiny_yolox(tmp_path), backend="cpu", score=0.99) as model:
        np.testing.assert_array_equal(model(pixels, encoding).draw(), sent.image().to_bgr())


@pytest.mark.parametrize(
    ("picture", "encoding", "cause"),
    [
        (None, "", "is NoneType"),  # As from `cv2.imread` of a missing file.
        (np.zeros((8, 8, 3), np.float32), "", "holds float32"),
        (np.zeros((3, 8, 8), np.uint8), "", "channels last"),
        (np.zeros((1, 8, 8, 3), np.uint8), "", "shape"),
        (np.zeros((8, 8, 4), np.uint8), "rgb8", "which rgb8 is not"),
        (np.zeros((8, 8), np.uint16), "yuyv", "which yuyv is not"),
        (np.zeros((0, 8, 3), np.uint8), "", "empty"),
        (np.zeros((8, 8), np.uint16), "16UC1", "holds depth"),
        (np.full((8, 8, 3), 255, np.uint8), "", "NaN"),
        ("missing.jpg", "", "missing.jpg"),
    ],
)
def test_a_bad_picture_is_named_and_the_next_one_works(tmp_path, picture, encoding, cause):
    with amr_trt.load(tiny_yolox(tmp_path), backend="cpu") as model:
        with pytest.raises(amr_trt.UserError, match=cause):
            model(picture, encoding)
        assert model(np.zeros((64, 64, 3), np.uint8)).labels == ["1"]


def test_bad_settings_are_named(tmp_path):
    for settings, cause in (({"scor": 0.5}, "Did you mean `score`"), ({"score": 50}, "0 to 1")):
        with pytest.raises(amr_trt.UserError, match=cause):
            amr_trt.load(tiny_yolox(tmp_path), **settings)


def test_a_model_that_takes_no_pictures_is_refused(tmp_path):
    with pytest.raises(amr_trt.UserError, match="reads sonar ranges"):
        amr_trt.load(sonar_model(tmp_path))


def test_after_a_fault_every_call_raises_it(tmp_path):
    with amr_trt.load(tiny_yolox(tmp_path), backend="cpu") as model:
        model._pipeline.scheduler.fail(amr_trt.GpuFault("the GPU is lost"))
        for _ in range(2):
            with pytest.raises(amr_trt.GpuFault, match="is lost"):
                model(np.zeros((8, 8, 3), np.uint8))


def test_closing_or_dropping_it_frees_it(tmp_path):
    before = set(threading.enumerate())
    closed, dropped = (amr_trt.load(tiny_yolox(tmp_path), backend="cpu") for _ in range(2))
    pipeline = weakref.ref(dropped._pipeline)
    closed.close()
    closed.close()
    del dropped
    gc.collect()
    assert pipeline() is None and set(threading.enumerate()) <= before
    with pytest.raises(amr_trt.UserError, match="is closed"):
        closed(np.zeros((8, 8, 3), np.uint8))


def test_without_ros_it_works_and_perception_says_what_to_install(tmp_path):
    script = f"""
import sys
sys.modules["rclpy"] = None  # As where it is not installed.
import amr_trt, numpy
print(amr_trt.load({tiny_yolox(tmp_path)!r}, backend="cpu")(numpy.zeros((9, 9, 3), "u1")).labels)
from amr_trt import Perception
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "['1']\n" and "Install ROS 2" in done.stderr.splitlines()[-1]
