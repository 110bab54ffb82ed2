"""Our camera models against OpenCV's, and CameraInfo that cannot be right."""

from dataclasses import replace

import numpy as np
import pytest

from amr_trt.core.errors import FrameError, UserError
from amr_trt.scene.lens import lens_for, read_calibration
from support.scenes import LENSES, Camera

INFO = Camera("plumb_bob").info
FILE = """image_width: 640
image_height: 480
camera_name: front
camera_matrix: {rows: 3, cols: 3, data: [400, 0, 320.5, 0, 401, 240, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [-0.2, 5e-2, 0, 0, 0.]}
"""


@pytest.mark.parametrize("name", LENSES)
def test_rays_are_opencvs_and_lead_back_to_their_pixels(name):
    camera = Camera(name, 160, 120)
    lens = lens_for(camera.info, 160, 120, False)
    pixels = np.stack(np.meshgrid(np.arange(160), np.arange(120)), -1) + 0.5
    theirs = camera.rays.T.reshape(120, 160, 3)
    rays = lens.rays(pixels)
    np.testing.assert_allclose(rays / rays[..., 2:], theirs, atol=2e-3)
    np.testing.assert_allclose(lens.depth_rays(pixels), theirs, atol=1e-3, rtol=0.005)
    np.testing.assert_allclose(lens.pixels(theirs), pixels, atol=0.03)


def test_what_is_beside_or_behind_the_camera_is_not_folded_into_view():
    lens = lens_for(replace(INFO, d=(-0.3, 0, 0, 0, 0)), 640, 480, False)
    assert np.isnan(lens.pixels(np.array([[1.8, 0, 1], [0.1, 0, -1]]))).all()


def test_binning_a_region_and_rectification_change_the_lens():
    ray = np.array([[0.2, -0.1, 1]])
    whole = lens_for(INFO, 640, 480, False).pixels(ray)
    part = lens_for(replace(INFO, binning=(2, 2), roi=(40, 20, 400, 300)), 200, 150, False)
    np.testing.assert_allclose(part.pixels(ray), (whole - (40, 20)) / 2, atol=0.3)
    flat = lens_for(replace(INFO, p=(300, 0, 320, 0, 0, 300, 240, 0, 0, 0, 1, 0)), 640, 480, True)
    np.testing.assert_allclose(flat.pixels(ray), [[380.5, 210.5]], atol=0.01)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"k": (0.0,) * 9}, "Calibrate the camera"),
        ({"d": (float("nan"),)}, "Calibrate the camera"),
        ({"width": 1280, "height": 720}, "for 1280x720, but the image is 640x480"),
        ({"k": (900, 0, 960, 0, 900, 540, 0, 0, 1)}, "centre at 960, 540"),
        ({"distortion_model": "double_sphere"}, "'double_sphere' with 5"),
        ({"d": (0.1,) * 12}, "with 12 coefficients"),
    ],
)
def test_camera_info_that_does_not_fit_is_refused(change, words):
    with pytest.raises(FrameError, match=words):
        lens_for(replace(INFO, **change), 640, 480, False)


def test_a_calibration_file_is_read_and_checked(tmp_path):
    path = tmp_path / "front.yaml"
    path.write_text(FILE)
    info = read_calibration(path, False)
    assert (info.width, info.k[2], info.d[:2]) == (640, 320.5, (-0.2, 0.05))
    path.write_text(FILE.replace("400, 0,", "400,"))
    with pytest.raises(UserError, match=r"front\.yaml: .* no usable K"):
        read_calibration(path, False)
    path.write_text(FILE.replace("camera_matrix", "matrix"))
    with pytest.raises(UserError, match=r"`camera_matrix\.data` is empty"):
        read_calibration(path, False)
