"""What counts as a picture, held against made-up faults and against every real picture we have."""

from dataclasses import replace
from itertools import cycle, islice, product

import cv2
import numpy as np
import pytest

from amr_trt.core.checks import BLANK, LONGEST_LOOP, Checks, Repeats, judge_age
from amr_trt.core.frame import Frame
from amr_trt.core.health import Fault
from amr_trt.core.image import Image
from amr_trt.scene.tracking.reuse import sample
from amr_trt.sensors.camera.checks import PictureRepeats, glance, judge_picture
from amr_trt.sources.recording import open_recording
from support import images

WIDTH, HEIGHT = 320, 240
COLOURS = [(3, 3, 3), (40, 70, 110), (255, 0, 0), (128, 128, 128), (255, 255, 255)]
Y, X = np.mgrid[-1 : 1 : HEIGHT * 1j, -1 : 1 : WIDTH * 1j][..., None]
SHADINGS = {
    "even": 1 + 0 * X,
    "vignette": 1 / (1 + 0.8 * (X**2 + Y**2)) ** 2,
    "slope": 0.6 + 0.2 * X + 0.2 * Y,
    "glow": np.exp(-2 * ((X - 0.3) ** 2 + Y**2)),
}
ROOM = np.where(Y < -0.35, (200, 205, 205), (120, 125, 130)) + 0 * X


@pytest.fixture
def noisy():
    random = np.random.default_rng(0)

    def noisy(picture, sigma=2):
        noise = sigma * random.standard_normal(picture.shape, np.float32)
        return np.uint8(np.rint(picture + noise).clip(0, 255))

    return noisy


@pytest.fixture(scope="module")
def photos(pictures):
    return [cv2.resize(picture, (640, 480)) for picture in pictures.values()]


def fault_of(image, **checks):
    image = Image.from_array(image) if isinstance(image, np.ndarray) else image
    problem = judge_picture(glance(image), Checks(**checks))
    return problem and problem.fault


def as_jpeg(picture, quality):
    data = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cv2.imdecode(data, cv2.IMREAD_COLOR)


def read_as(data, width, step, encoding, height=480):
    data = np.resize(np.ascontiguousarray(data).ravel(), step * height)
    return Image.checked(data, width, height, step, encoding)


@pytest.mark.parametrize("encoding", images.ALL)
def test_blank_or_dim_in_every_encoding(noisy, encoding):
    def fault(picture):
        return fault_of(images.encode(picture, encoding, padding=13).image())

    for colour, sigma in product(COLOURS, (0, 5)):
        expected = Fault.COVERED if colour == COLOURS[0] else Fault.FEATURELESS
        found = fault(noisy(SHADINGS["even"] * colour, sigma))
        # Pure blue is black to the red and green pixels of a mosaic.
        assert found is expected or (found in BLANK and colour == (255, 0, 0)), (colour, sigma)
    for light, sigma in [(1, 0), (1, 0.5), (1, 2), (0.12, 2)]:
        assert fault(noisy(ROOM * light, sigma)) is None, (light, sigma)


@pytest.mark.parametrize("shading", SHADINGS)
def test_smooth_light_through_tape_is_blank_also_as_jpeg(noisy, shading):
    for colour, sigma in product(COLOURS, (0, 2, 12)):
        picture = noisy(SHADINGS[shading] * colour, sigma)
        for sent in (picture, as_jpeg(picture, 50), as_jpeg(picture, 85)):
            assert fault_of(sent) in BLANK, (colour, sigma)


def test_noise_that_neighbours_share_is_blank(noisy):
    tape = SHADINGS["even"] * (40, 70, 110)
    for sigma in (2, 8, 25):
        mosaic = np.ascontiguousarray(noisy(tape, sigma)[..., 1])
        assert fault_of(cv2.cvtColor(mosaic, cv2.COLOR_BayerBG2BGR)) in BLANK
        assert fault_of(cv2.GaussianBlur(noisy(tape, sigma), (0, 0), 1)) in BLANK
    for lines in (tape[:1], tape[:, :1]):
        assert fault_of(noisy(noisy(lines, 3) + 0 * tape)) in BLANK


def test_a_caption_is_no_shape_and_a_thing_is(noisy):
    for colour, scale, row, sigma in product(COLOURS[:4], (0.4, 1), (30, 125, 235), (0, 2)):
        screen = noisy(SHADINGS["even"] * colour, sigma)
        cv2.putText(screen, "NO SIGNAL", (70, row), cv2.FONT_HERSHEY_SIMPLEX, scale, (255,) * 3, 2)
        assert fault_of(screen) in BLANK and fault_of(as_jpeg(screen, 75)) in BLANK
    floor = SHADINGS["even"] * (120, 125, 130)
    floor[100:135, 50:85] = floor[140:175, 200:235] = 40
    assert fault_of(noisy(floor)) is None


@pytest.mark.parametrize("rows", [40, 90, 130])
def test_a_strip_of_tiled_floor_is_no_caption_and_signs_are_no_planes(noisy, rows):
    room = np.full((480, 640, 3), 200.0)
    room[-rows:] = (
        120 + 14 * ((np.arange(640) // 90 + np.arange(rows)[:, None] // 30) % 2)[..., None]
    )
    assert fault_of(noisy(room)) is None
    wall = np.full((480, 640, 3), 200.0)
    wall[rows : rows + 60, 100:160] = wall[rows : rows + 60, 313:373] = 60
    wall[rows : rows + 60, 526:586] = 60
    assert fault_of(noisy(wall)) is None


def test_no_picture_or_recording_of_ours_raises_an_alarm(shared):
    paths = [path for path in sorted(shared.rglob("*")) if path.suffix in (".jpg", ".png")]
    paths = [path for path in paths if not {"mask", "dept"} & {path.parent.name[:4], path.name[:4]}]
    pictures = {path: Image.from_array(cv2.imread(str(path))) for path in paths}
    assert len(pictures) > 350
    assert [path for path, image in pictures.items() if fault_of(image)] == []
    spot = [f"/spot/camera/{name}/image" for name in ("frontleft", "hand_color", "hand_mono")]
    arms = [f"/camera/{name}" for name in ("cam_high", "cam_left_wrist", "cam_right_wrist")]
    heads = [f"/ob_camera_0{number}/color/image_raw/compressed" for number in (1, 2)]
    topics = {
        "tracking/vtest.avi": [""],
        "bags/ait_images": [""],
        "bags/spot_raw.bag": spot,
        "bags/spot_compressed.bag": [f"{topic}/compressed" for topic in spot],
        "bags/robocodec_test_0.mcap": [*arms, "/camera/top_right"],
        "bags/robocodec_test_1.mcap": heads,
    }
    for name, topic in [(bag, each) for bag in topics for each in topics[bag]]:
        repeats, recording = PictureRepeats(), open_recording(shared / name, topic, 0, None, 1)
        frames = (frame for frame in recording if isinstance(frame, Frame))
        found = {
            fault_of(frame.image) or (repeats.add(glance(frame.image), frame.image, n) or 0) > 2
            for n, frame in enumerate(frames)
        }
        assert found == {False}, (name, topic)


def test_poor_light_glare_blur_and_a_tilt_raise_no_alarm(photos, noisy):
    glare = 400 * np.exp(-12 * ((X - 0.3) ** 2 + (Y + 0.2) ** 2))
    tilt = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), 30, 1.7)
    for picture in [np.float32(ROOM), *(np.float32(photo[::2, ::2]) for photo in photos)]:
        for sent in (
            noisy(picture * 0.1, 3),
            noisy(picture, 25),
            noisy(picture + glare),
            noisy(picture * 0.15 + glare),
            noisy(cv2.blur(picture, (21, 1))),
            noisy(cv2.warpAffine(picture, tilt, (WIDTH, HEIGHT)), 0),
        ):
            assert fault_of(sent) is None


def test_slanting_lines_are_not_taken_for_a_wrong_width(noisy):
    for slope, sigma in product((0.75, 1.5, 3), (0, 2)):
        along = X - slope * Y
        lines = np.where((abs(along) < 0.6) & (along % 0.4 < 0.08), 220, np.full(3, 120))
        assert fault_of(noisy(lines, sigma)) is None


@pytest.mark.parametrize("encoding", images.ALL)
def test_random_bytes_are_garbled(encoding):
    sent = images.encode(np.uint8(ROOM), encoding)
    sent.data = np.random.default_rng(0).integers(0, 256, sent.data.size, np.uint8)
    assert fault_of(sent.image()) is Fault.GARBLED
    assert fault_of(sent.image(), covered_s=0) is None


MISTAKES = {
    "yuyv as uyvy": lambda p: read_as(images.encode(p, "yuyv").data, 640, 1280, "uyvy"),
    "uyvy as yuyv": lambda p: read_as(images.encode(p, "uyvy").data, 640, 1280, "yuyv"),
    "yuyv as mono16": lambda p: read_as(images.encode(p, "yuyv").data, 640, 1280, "mono16"),
    "yuyv as mono8": lambda p: read_as(images.encode(p, "yuyv").data, 640, 1280, "mono8"),
    "bgra as bgr": lambda p: read_as(images.encode(p, "bgra8").data, 640, 2560, "bgr8"),
    "bgr as yuyv": lambda p: read_as(p, 640, 1920, "yuyv"),
    "byte order": lambda p: replace(images.in_bits(p, 12).image(), big_endian=True),
    "planes": lambda p: read_as(p.transpose(2, 0, 1), 640, 1920, "bgr8"),
    "jpeg": lambda p: read_as(cv2.imencode(".jpg", p)[1], 640, 1920, "bgr8"),
    "one column more": lambda p: read_as(p, 641, 1923, "bgr8"),
    "padding": lambda p: read_as(images.encode(p, "bgr8", 64).data, 640, 1920, "bgr8"),
    "sides swapped": lambda p: read_as(p, 480, 1440, "bgr8", 640),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_drivers_mistake_is_garbled(photos, noisy, mistake):
    found = [fault_of(MISTAKES[mistake](noisy(photo, 1))) for photo in photos]
    missed = {"one column more": 4, "padding": 2}.get(mistake, 0)  # A shift needs sharp edges.
    assert found.count(Fault.GARBLED) >= len(photos) - missed


@pytest.mark.parametrize("big_endian", [False, True])
def test_few_bits_are_suspected_until_they_are_stated(noisy, big_endian):
    def sent(picture, bits, stated=0):
        return replace(images.in_bits(picture, bits, big_endian).image(), bit_depth=stated)

    room = noisy(ROOM)
    for bits in (8, 10, 12):
        assert fault_of(sent(room, bits)) is fault_of(sent(room, bits), covered_s=0)
        assert fault_of(sent(room, bits)) is Fault.BIT_DEPTH
        assert fault_of(stated := sent(room, bits, bits)) is None
        assert (stated.to_bgr()[..., 0] == images.grey(room)).all()
        assert (sample(stated) == sample(images.encode(room, "mono8").image())).all()
    assert fault_of(sent(room, 12, 10)) is fault_of(sent(room, 16, 12)) is Fault.BIT_DEPTH
    assert sent(room, 12, 10).to_bgr().min() == 255
    assert fault_of(sent(room, 16)) is fault_of(sent(room, 12, 16), covered_s=0) is None
    assert fault_of(sent(noisy(ROOM * 0.06, 1), 16)) is None
    assert fault_of(sent(noisy(ROOM * 0 + 20), 10)) is Fault.COVERED


@pytest.mark.parametrize("encoding", images.WIDE)
def test_every_encoding_of_two_bytes_has_a_bit_depth(noisy, encoding):
    room = noisy(ROOM)
    image = images.in_bits(room, 12, encoding=encoding).image()
    assert fault_of(image) is Fault.BIT_DEPTH
    image.bit_depth = 12
    narrow = images.encode(room, encoding.replace("16", "8")).image()
    assert fault_of(image) is None and fault_of(replace(image, big_endian=True))
    assert (image.to_bgr() == narrow.to_bgr()).all() and (sample(image) == sample(narrow)).all()


@pytest.mark.parametrize("encoding", images.ALL)
def test_any_size_can_be_judged_and_the_pixels_may_then_go(encoding):
    random = np.random.default_rng(0)
    for width, height in [(3, 3), (4, 700), (701, 3), (23, 25), (24, 24), (47, 49), (385, 97)]:
        picture = np.uint8(random.integers(0, 256, (height, width, 3)))
        image = images.encode(picture, encoding, padding=width % 5).image()
        early, late = glance(image), glance(image)
        expected = judge_picture(early, Checks()), early.digest
        image.data[:] = 0
        assert (judge_picture(late, Checks()), late.digest) == expected
        assert fault_of(image) is Fault.COVERED


def test_stamps_may_be_off_by_max_age_either_way():
    found = [judge_age(age_s, Checks(max_age_s=2)) for age_s in (-2.1, -1.9, 1.9, 2.1)]
    assert [p and p.fault for p in found] == [Fault.FUTURE_STAMPS, None, None, Fault.OLD_STAMPS]
    assert judge_age(1e9, Checks(max_age_s=0)) is judge_age(-1e9, Checks(max_age_s=0)) is None


@pytest.mark.parametrize("length", [1, 2, 7, LONGEST_LOOP])
def test_a_loop_repeats_from_its_second_lap_until_something_is_new(length):
    repeats = Repeats()
    found = [repeats.add(d, now) for now, d in enumerate(islice(cycle(range(length)), 200))]
    assert found == [None] * length + list(range(1, 201 - length))
    assert repeats.add(0, -5) == 0 and repeats.add(-1, 200) is None


def test_only_so_many_digests_are_kept():
    repeats = Repeats()
    assert {repeats.add(d % (LONGEST_LOOP + 1), d) for d in range(500)} == {None}


def test_one_byte_that_changes_anywhere_shows_that_a_camera_lives(noisy):
    repeats, picture, digests = PictureRepeats(), noisy(ROOM), set()

    def add(now_s):
        digests.add((seen := glance(image := Image.from_array(picture))).digest)
        return repeats.add(seen, image, now_s)

    for now_s in range(20):
        picture[4, 0, 0] = now_s
        assert add(now_s) is None
    assert len(digests) == 1 and add(20) == 1
    picture[:] = 255
    assert [add(now_s) for now_s in range(21, 25)] == [None] * 4
