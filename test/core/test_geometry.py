import numpy as np
import pytest

from amr_trt.core.geometry import RESIZE_MODES, ROTATIONS, place
from amr_trt.core.image import Image
from amr_trt.sensors.camera.input import PictureInput, Preprocess


def network_input(picture, resize, rotation):
    placement = place(picture.shape[1::-1], (96, 64), resize, rotation)
    tensor = np.empty((1, 3, 64, 96), np.float32)
    taken = PictureInput("images", (96, 64), Preprocess(resize, "bgr", pad=0))
    taken.fill(Image.from_array(picture), placement, tensor)
    return tensor[0, 0], placement


@pytest.mark.parametrize("resize", RESIZE_MODES)
@pytest.mark.parametrize("rotation", ROTATIONS)
def test_a_patch_maps_back_to_where_it_was(resize, rotation):
    picture = np.zeros((120, 200, 3), np.uint8)
    picture[10:50, 30:90] = 255
    plane, placement = network_input(picture, resize, rotation)
    y, x = np.nonzero(plane > 127)
    box = placement.to_image(np.float32([[x.min(), y.min(), x.max() + 1, y.max() + 1]]))
    assert box[0] == pytest.approx([30, 10, 90, 50], abs=2)


def test_rotation_is_clockwise():
    picture = np.zeros((60, 60, 3), np.uint8)
    picture[:10, :10] = 255
    assert network_input(picture, "stretch", 90)[0][0, -1] == 255


def test_rows_that_are_not_sampled_do_not_matter():
    random = np.random.default_rng(1)
    for _ in range(60):
        picture = random.integers(0, 256, (*random.integers(1, 700, 2), 3), np.uint8)
        resize, rotation = random.choice(RESIZE_MODES), int(random.choice(ROTATIONS))
        expected, placement = network_input(picture, resize, rotation)
        picture[~placement.sampled_rows()] ^= 255
        assert (network_input(picture, resize, rotation)[0] == expected).all()
    assert place((1920, 1080), (416, 416), "letterbox").sampled_rows().sum() == 468
