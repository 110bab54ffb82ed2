import cv2
import numpy as np
import pytest

from amr_trt.core.encodings import ENCODINGS, is_depth
from amr_trt.core.errors import FrameError
from amr_trt.core.image import Image
from support import images


def test_the_tests_know_every_encoding():
    assert {name.lower() for name in images.ALL} == set(ENCODINGS)


@pytest.mark.parametrize("encoding", images.ALL)
@pytest.mark.parametrize(("size", "padding", "big"), [((64, 48), 0, False), ((63, 47), 5, True)])
def test_each_encoding_gives_back_its_picture(encoding, size, padding, big):
    corners = np.uint8([[[220, 40, 30], [30, 200, 60]], [[40, 60, 230], [200, 180, 20]]])
    picture = cv2.resize(corners, size)
    expected = images.grey(picture)[..., None] if encoding in images.GREY else picture
    decoded = images.encode(picture, encoding, padding, big).image().to_bgr()
    assert decoded.shape == picture.shape
    assert np.abs(decoded.astype(int) - expected).max() <= (0 if encoding in images.COLOUR else 20)


@pytest.mark.parametrize(("encoding", "step"), [("nv12", 18), ("nv21", 24), ("nv24", 36)])
def test_a_step_that_counts_both_planes(encoding, step):
    sent = images.encode(np.random.default_rng(0).integers(0, 255, (8, 12, 3)), encoding)
    assert (Image.checked(sent.data, 12, 8, step, encoding).to_bgr() == sent.image().to_bgr()).all()


def test_depth_is_told_by_its_encoding_or_format():
    depth = "16UC1", "32fc1", "64FC1", "16UC1; compressedDepth rvl", "32FC1; png compressed"
    assert all(map(is_depth, (*depth, "mono16; compressedDepth")))
    assert not any(map(is_depth, (*images.ALL, "16UC12", "mono16; png compressed", "jpeg")))


@pytest.mark.parametrize(
    ("size", "fields", "cause"),
    [
        (299, (10, 10, 30, "bgr8"), "needs 300 bytes, but has 299"),
        (400, (10, 10, 30, "bgr8"), "needs 300 bytes, but has 400"),
        (100, (10, 10, 10, "bgr8"), "a row needs 30 bytes"),
        (0, (0, 0, 0, "bgr8"), "empty"),
        (200, (10, 10, 20, "16UC1"), "holds depth"),
        (200, (10, 10, 20, "8UC2"), "does not say what its channels are"),
        (1200, (10, 10, 120, "32FC3"), "which value is white"),
        (300, (10, 10, 30, "rgb16"), "a row needs 60 bytes"),
        (150, (10, 10, 10, "nv24"), "needs 300 bytes"),
        (300, (10, 10, 30, "bgr"), "Did you mean `bgr8`"),
        (9, (60000, 60000, 180000, "bgr8"), "over the limit"),
        (9, (10, 10, 2**31, "bgr8"), "over the limit"),
        (4, (2, 2, 2, "bayer_rggb8"), "too small"),
        (2, (1, 1, 2, "yuyv"), "pixel pair"),
        (100, (10, 10, 10, "nv12"), "needs 150 bytes"),
    ],
)
def test_a_malformed_image_names_its_cause(size, fields, cause):
    with pytest.raises(FrameError, match=cause):
        Image.checked(np.zeros(size, np.uint8), *fields)
