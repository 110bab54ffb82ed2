"""Every format of image_transport's own plugins gives what the raw topic gives."""

import gzip
import io
import struct
import tracemalloc

import numpy as np
import PIL.Image
import pytest
import zstandard

from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.image import Image
from amr_trt.replay.scene.topics import find_topics
from amr_trt.sensors.camera.compressed import decode
from amr_trt.sensors.camera.compressed_depth import decode_depth
from amr_trt.sensors.camera.messages import base_topic, unpack_depth
from amr_trt.sources.recording import open_recording
from sources.media import encode, picture
from support.bags import START_NS, TYPES, Entry, header, image_message, make, write_bag
from support.transports import as_data, rvl, zstd

BGR = picture(40, 24)
MM = np.uint16(BGR[..., 0]) * 20 * (BGR[..., 1] > 90)
METRES = np.float32(MM / 1000)
PACKERS = [gzip.compress, zstandard.compress]
RAW = {
    f"{name}{8 * size}": pixels.astype(f"u{size}") * (1 if size == 1 else 251)
    for size in (1, 2)
    for name, pixels in {
        **dict.fromkeys(("bgr", "rgb"), BGR),
        **dict.fromkeys(("bgra", "rgba"), np.dstack([BGR, BGR[..., 0]])),
        **dict.fromkeys(("mono", "bayer_grbg"), BGR[..., 0]),
    }.items()
}


def seen_raw(pixels, encoding):
    data, (height, width) = as_data(pixels.tobytes()), pixels.shape[:2]
    return Image.checked(data, width, height, data.size // height, encoding).to_bgr()


def sent(data, format):
    return make("sensor_msgs/CompressedImage", header=header(7), format=format, data=data)


@pytest.mark.parametrize("encoding", RAW)
def test_lossless_pictures(encoding):
    pixels = RAW[encoding]
    forms = [(zstd(pixels, encoding, pack), "zstd") for pack in PACKERS]
    forms += [(zstd(pixels.astype(pixels.dtype.newbyteorder(">")), encoding), "zstd")]
    forms += [(encode(".tiff", pixels), f"{encoding}; tiff compressed ")]
    stored, converted = "", pixels
    if pixels.ndim == 3:
        stored = f"bgr{8 * pixels.itemsize}"
        converted = pixels[..., 2::-1] if encoding.startswith("rgb") else pixels[..., :3]
    forms += [
        (encode(f".{codec}", converted), f"{encoding}; {codec} compressed {stored}")
        for codec in ("png", "tiff")
    ]
    for data, format in forms:
        assert np.array_equal(decode(data, format).to_bgr(), seen_raw(pixels, encoding)), format


def test_yuv_in_zstd():
    packed = BGR[..., :2]
    assert np.array_equal(decode(zstd(packed, "uyvy"), "zstd").to_bgr(), seen_raw(packed, "uyvy"))
    planes = np.vstack([BGR[..., 0], BGR[:12, :, 1]])
    image = decode(zstd(planes, "nv21", height=24), "zstd")
    assert (image.height, image.data.tobytes()) == (24, planes.tobytes())


@pytest.mark.parametrize(
    ("data", "format", "expected"),
    [
        (rvl(MM), "16UC1; compressedDepth rvl", MM),
        (rvl(MM), "mono16; compressedDepth rvl", MM),
        (np.r_[as_data(bytes(12)), encode(".png", MM)], "16UC1; compressedDepth", MM),
        (np.r_[as_data(bytes(12)), encode(".png", MM)], "16UC1", MM),
        (encode(".png", MM), "16UC1; png compressed ", MM),
        (encode(".tiff", MM), "16UC1; tiff compressed ", MM),
        (encode(".tiff", METRES), "32FC1; tiff compressed ", METRES),
        (zstd(MM.astype(">u2"), "16UC1"), "zstd", MM),
        (zstd(METRES, "32FC1", zstandard.compress), "zstd", METRES),
        (zstd(np.float64(METRES), "64FC1"), "zstd", METRES),
    ],
)
def test_lossless_depth(data, format, expected):
    message = bytes(TYPES.serialize_cdr(sent(data, format), "sensor_msgs/msg/CompressedImage"))
    values, *head = unpack_depth(message, compressed=True)
    assert np.array_equal(values, expected) and values.dtype.kind == expected.dtype.kind
    assert head == [7, "camera"]
    with pytest.raises(FrameError, match="holds depth"):
        decode(data, format)


def test_rvl_of_any_pattern_of_holes():
    random = np.random.default_rng(0)
    for _ in range(200):
        shape = random.integers(1, 30, 2)
        values = random.integers(1, 2 ** random.integers(1, 17), shape, np.uint16)
        values[random.random(shape) < random.choice([0, 0.1, 0.5, 0.95, 1])] = 0
        assert np.array_equal(decode_depth(rvl(values), "16UC1; compressedDepth rvl"), values)


def test_rvl_in_metres():
    scale, offset = 100 * 101, 1 - 100 * 101 / 10
    inverse = np.uint16([[scale / 0.5 + offset, 0, scale / 8 + offset]])
    decoded = decode_depth(rvl(inverse, (scale, offset)), "32FC1; compressedDepth rvl")
    assert decoded[0] == pytest.approx([0.5, np.nan, 8], rel=0.002, nan_ok=True)


DEPTHS = {
    "rvl": (rvl(MM), "16UC1; compressedDepth rvl"),
    "gzip": (zstd(MM, "16UC1"), "zstd"),
    "zstd": (zstd(MM, "16UC1", zstandard.compress), "zstd"),
    "tiff": (encode(".tiff", MM), "16UC1; tiff compressed "),
}


@pytest.mark.parametrize("name", DEPTHS)
def test_cut_or_mangled_depth_raises_only_frame_errors(name):
    (data, format), random = DEPTHS[name], np.random.default_rng(0)
    for size in range(0, data.size - 4, 4):
        with pytest.raises(FrameError):
            decode_depth(data[:size], format)
    refused = 0
    for _ in range(300):
        mangled = data.copy()
        mangled[random.integers(-150, 40, 2)] = random.choice([0, 1, 0x88, 0xFF], 2)
        try:
            decode_depth(mangled, format)
        except FrameError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_with_a_lost_block_is_refused(dtype):
    data = encode(".tiff", picture().astype(dtype))
    data[5000:6400] = 0
    with pytest.raises(FrameError, match="corrupt"):
        decode(data)


def test_a_tiff_s_later_pages_are_not_dropped():
    page, file = PIL.Image.fromarray(BGR), io.BytesIO()
    page.save(file, "TIFF", save_all=True, append_images=[page])
    with pytest.raises(FrameError, match="several pages"):
        decode(as_data(file.getvalue()))


def test_sizes_are_refused_before_they_are_allocated():
    def resized(data, at, *sides):
        return np.r_[data[:at], as_data(struct.pack("<2I", *sides)), data[at + 8 :]]

    tiff = encode(".tiff", MM).tobytes()
    for tag, side in ((256, 40), (257, 24)):
        entry = struct.pack("<HHI", tag, 3, 1)
        tiff = tiff.replace(entry + struct.pack("<H", side), entry + struct.pack("<H", 30000))
    bombs = [zstd(MM, "16UC1", lambda _, pack=pack: pack(bytes(2**24))) for pack in PACKERS]
    cases = [(bomb, "zstd", "holds more than") for bomb in bombs]
    cases += [
        (resized(zstd(MM, "16UC1"), 0, 2**31, 2**31), "zstd", "over the limit"),
        (resized(rvl(MM), 12, 8000, 8000), "16UC1; compressedDepth rvl", "over the limit"),
        (resized(rvl(MM), 12, 4000, 4000), "16UC1; compressedDepth rvl", "corrupt"),
        (as_data(tiff), "16UC1; tiff compressed ", "over the limit"),
    ]
    tracemalloc.start()
    try:
        for data, format, cause in cases:
            with pytest.raises(FrameError, match=cause):
                decode_depth(data, format)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def bag_of(folder, topics):
    return write_bag(folder / "bag", [Entry(name, START_NS, m) for name, m in topics.items()])


@pytest.mark.parametrize(
    "depth",
    [
        sent(zstd(MM, "16UC1"), "zstd"),
        sent(zstd(MM, "mono16"), "zstd"),
        sent(encode(".png", MM), "mono16; png compressed "),
        image_message(MM, encoding="mono16"),
        image_message(np.float64(METRES), encoding="64FC1"),
    ],
)
def test_what_is_depth_is_no_picture(tmp_path, depth):
    topics = {"/cam/image/zstd": sent(zstd(BGR, "bgr8"), "zstd"), "/cam/depth/image": depth}
    recording = open_recording(bag_of(tmp_path, topics))
    assert np.array_equal(next(iter(recording)).image.to_bgr(), BGR)
    assert find_topics(recording, None, "").depth.name == "/cam/depth/image"


def test_mono16_is_what_the_user_chooses_it_for(tmp_path):
    names = "/cam/depth/image", "/cam/range", "/depth_cam/ir/image"
    bag = bag_of(tmp_path, dict.fromkeys(names, image_message(MM, encoding="mono16")))
    with pytest.raises(UserError, match=r"one of: /cam/range .*, /depth_cam/ir/image"):
        open_recording(bag)
    recording = open_recording(bag, "/cam/depth/image")
    assert find_topics(recording, None, "/cam/range").depth.name == "/cam/range"
    assert find_topics(recording, None, "").depth is None


def test_of_one_depth_in_every_transport_the_best_is_taken(tmp_path):
    twins = {
        "/depth/compressed": sent(encode(".jpg", BGR[..., 0]), "16UC1; jpeg compressed mono8"),
        "/depth/compressedDepth": sent(rvl(MM), "16UC1; compressedDepth rvl"),
        "/depth/zstd": sent(zstd(MM, "16UC1"), "zstd"),
    }
    assert {base_topic(name) for name in (*twins, "/depth")} == {"/depth"}
    recording = open_recording(bag_of(tmp_path, {"/image": image_message(BGR), **twins}))
    assert find_topics(recording, None, "").depth.name == "/depth/zstd"
