import struct

import cv2
import numpy as np
import pytest

from amr_trt.core.encodings import Layout
from amr_trt.core.errors import FrameError
from amr_trt.core.image import MAX_BYTES
from amr_trt.sensors.camera.compressed import decode
from sources.media import encode, picture

RESTARTS = (cv2.IMWRITE_JPEG_RST_INTERVAL, 10)
PROGRESSIVE = (cv2.IMWRITE_JPEG_PROGRESSIVE, 1)
OPTIMISED = (cv2.IMWRITE_JPEG_OPTIMIZE, 1)
RANDOM = np.random.default_rng(0)


def as_data(raw):
    return np.frombuffer(raw, np.uint8)


def with_segment(jpeg, marker, body):
    segment = struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body
    return as_data(jpeg[:2].tobytes() + segment + jpeg[2:].tobytes())


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("format", ["", "jpeg", "JPG", "png", "rgb8", "rgb8; jpeg compressed bgr8"])
def test_the_bytes_choose_the_codec(suffix, format):
    data = encode(suffix, picture(161, 97))
    assert np.array_equal(decode(data, format).to_bgr(), cv2.imdecode(data, cv2.IMREAD_COLOR))


@pytest.mark.parametrize(
    ("format", "channels", "layout"),
    [
        ("rgb8; jpeg compressed rgb8", 3, Layout.RGB),
        ("BGR8; PNG compressed RGB8", 3, Layout.RGB),
        ("rgb8; jpeg compressed", 3, Layout.RGB),
        ("rgba8; png compressed bgr8", 3, Layout.BGR),
        ("8UC3; png compressed ", 3, Layout.BGR),
        ("rgba8; png compressed rgba8", 4, Layout.RGBA),
        ("png", 4, Layout.BGRA),
        ("jpeg", 1, Layout.MONO8),
        ("bayer_grbg8; png compressed ", 1, Layout.BAYER_GRBG),
        ("bayer_rggb8; jpeg compressed bayer_rggb8", 1, Layout.BAYER_RGGB),
        ("bayer_rggb8; jpeg compressed mono8", 1, Layout.MONO8),
        ("bayer_rggb8; jpeg compressed bgr8", 3, Layout.BGR),
    ],
)
def test_format_says_what_the_channels_hold(format, channels, layout):
    pixels = RANDOM.integers(0, 256, (6, 8, channels), np.uint8)
    image = decode(encode(".png", pixels), format)
    assert image.layout is layout
    assert np.array_equal(image.data, pixels.reshape(-1))


@pytest.mark.parametrize(
    ("format", "channels", "layout"),
    [
        ("mono16; png compressed ", 1, Layout.MONO16),
        ("rgb16; png compressed bgr16", 3, Layout.BGR16),
        ("bayer_bggr16; png compressed ", 1, Layout.BAYER_BGGR16),
    ],
)
def test_sixteen_bits_keep_their_brightness(format, channels, layout):
    image = decode(encode(".png", np.full((6, 8, channels), 0x6401, np.uint16)), format)
    assert image.layout is layout
    assert (image.to_bgr() == 100).all()


@pytest.mark.parametrize(
    "format", ["16UC1; compressedDepth png", "32FC1; compressedDepth", "16UC1; png compressed "]
)
def test_depth_is_refused(format):
    with pytest.raises(FrameError, match="holds depth"):
        decode(encode(".png", np.ones((6, 8), np.uint16)), format)


@pytest.mark.parametrize(("raw", "cause"), [(b"", "no data"), (b"\0\0\0\1gB", "neither JPEG")])
def test_other_data_is_refused(raw, cause):
    with pytest.raises(FrameError, match=cause):
        decode(as_data(raw), "h264")


def test_limits_hold_before_decoding(monkeypatch):
    jpeg, png = encode(".jpg", picture()), encode(".png", picture().astype(np.uint16))
    monkeypatch.delattr(cv2, "imdecode")
    struct.pack_into(">HH", jpeg, jpeg.tobytes().index(b"\xff\xc0") + 5, 30000, 20000)
    with pytest.raises(FrameError, match="20000x30000, over the limit"):
        decode(jpeg)
    for side in (2**31, 8000):
        struct.pack_into(">II", png, 16, side, side)
        with pytest.raises(FrameError, match="over the limit"):
            decode(png)
    with pytest.raises(FrameError, match="over the limit of 256 MiB"):
        decode(np.zeros(MAX_BYTES + 1, np.uint8))


@pytest.mark.parametrize("how", [(".jpg",), (".jpg", *RESTARTS), (".jpg", *PROGRESSIVE), (".png",)])
def test_every_truncation_is_refused(how):
    data = encode(how[0], picture(24, 16), *how[1:])
    decode(data)
    for size in range(data.size):
        with pytest.raises(FrameError):
            decode(data[:size])


@pytest.mark.parametrize("settings", [(), RESTARTS, OPTIMISED])
@pytest.mark.parametrize("grey", [False, True])
def test_a_jpeg_with_a_piece_lost_is_refused(settings, grey):
    data = encode(".jpg", picture()[..., 0] if grey else picture(), *settings)
    for at in range(1000, data.size - 1000, 397):
        blanked = data.copy()
        blanked[at : at + 512] = 0
        for damaged in (np.r_[data[:at], data[-2:]], blanked):
            with pytest.raises(FrameError, match="corrupt"):
                decode(damaged)


@pytest.mark.parametrize("settings", [PROGRESSIVE, PROGRESSIVE + RESTARTS])
@pytest.mark.parametrize("grey", [False, True])
def test_a_progressive_jpeg_is_read_only_if_whole(settings, grey):
    data = encode(".jpg", picture()[..., 0] if grey else picture(), *settings)
    expected = cv2.imdecode(data, cv2.IMREAD_COLOR).astype(int)
    for whole in (data, np.r_[data, np.zeros(100, np.uint8)]):
        assert np.abs(decode(whole).to_bgr() - expected).max() <= 1
    for at in range(400, data.size - 600, 211):
        blanked = data.copy()
        blanked[at : at + 512] = 0
        for damaged in (np.r_[data[:at], data[at + 512 :]], blanked):
            with pytest.raises(FrameError, match="corrupt"):
                decode(damaged)


@pytest.mark.parametrize("settings", [(), RESTARTS])
def test_a_gap_in_a_jpeg_never_gives_grey(settings):
    """What follows a gap can by chance decode to enough blocks, and then nothing shows it."""
    data, refused = encode(".jpg", picture(), *settings), 0
    for at in range(1000, 11000, 200):
        try:
            pixels = decode(np.r_[data[:at], data[at + 512 :]]).to_bgr()
        except FrameError:
            refused += 1
        else:
            assert (pixels == 128).all(axis=2).sum() < 16 * 16
    assert refused > 25


def test_a_png_chunk_cannot_claim_more_than_there_is(monkeypatch):
    data = encode(".png", picture())
    struct.pack_into(">I", data, data.tobytes().index(b"IDAT") - 4, 2**31 - 1)
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(FrameError, match="corrupt"):
        decode(data)


def test_a_png_with_one_changed_bit_is_refused():
    data = encode(".png", picture())
    data[data.size // 2] ^= 1
    with pytest.raises(FrameError, match="corrupt"):
        decode(data)


@pytest.mark.parametrize("settings", [(), RESTARTS, OPTIMISED, PROGRESSIVE])
@pytest.mark.parametrize("level", [0, 128])
def test_a_flat_picture_is_not_taken_for_damage(settings, level):
    pixels = np.full((481, 641, 3), level, np.uint8)
    pixels[-48:-32, :16] = 255
    assert decode(encode(".jpg", pixels, *settings)).to_bgr()[-1, -1, 0] == level


def test_what_webcams_add_is_accepted():
    data = encode(".jpg", picture())
    padding = np.zeros(1000, np.uint8)
    for padded in (np.r_[data, padding], np.r_[data[:-2], padding, data[-2:]], np.r_[data, data]):
        assert np.array_equal(decode(padded).data, decode(data).data)


def test_a_thumbnail_gives_neither_the_size_nor_the_end():
    data = with_segment(encode(".jpg", picture()), 0xE2, encode(".jpg", picture(8, 8)).tobytes())
    assert decode(data).width == 160
    with pytest.raises(FrameError, match="cut short"):
        decode(data[:-500])


def test_exif_does_not_turn_a_camera_s_frame():
    """Its calibration and its depth are of the pixels as they were sent."""
    data = encode(".jpg", picture())
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x112, 3, 1, 6, 0, 0)
    turned = with_segment(data, 0xE1, exif)
    assert cv2.imdecode(turned, cv2.IMREAD_COLOR).shape == (160, 120, 3)
    assert np.array_equal(decode(turned).data, decode(data).data)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_mangled_header_raises_only_frame_errors(suffix):
    random, refused = np.random.default_rng(1), 0
    for _ in range(500):
        data = encode(suffix, picture(24, 16))
        data[random.integers(0, min(data.size, 640), 3)] = random.choice([0, 1, 0xC0, 0xFF], 3)
        try:
            decode(data)
        except FrameError:
            refused += 1
    assert refused > 50


def test_the_decoded_pixels_are_not_copied(monkeypatch):
    pixels = picture()
    data = encode(".jpg", pixels)
    monkeypatch.setattr(cv2, "imdecode", lambda *_: pixels)
    assert np.shares_memory(decode(data, "rgb8; jpeg compressed rgb8").data, pixels)
