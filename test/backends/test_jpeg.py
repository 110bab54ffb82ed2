"""JPEGs on the GPU, held to the CPU's pixels and to its refusals."""

from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest

from amr_trt.backends.cuda.compiler import compile_cubin
from amr_trt.backends.cuda.huffman import JPEG_KERNELS
from amr_trt.backends.cuda.nvjpeg import KernelNvjpeg, _names
from amr_trt.core.frame import Frame
from amr_trt.core.image import DeviceImage, Image
from amr_trt.pipeline.backends import open_backend
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.scene.tracking.reuse import sample
from amr_trt.sensors.camera.checks import PictureRepeats, glance
from amr_trt.sensors.camera.compressed import CompressedPicture, decode
from sources.media import encode, picture
from support.jpegs import damaged, on_the_cpu, outcome, plain_kinds, saved
from support.pipelines import config, detect

gpu = pytest.mark.gpu


@pytest.fixture(scope="module", params=["engine", "kernels"])
def decoder(request):
    """Of one way, and for pictures of any size."""
    from amr_trt.backends.cuda import jpeg

    (way,) = (way for way in jpeg._WAYS if way.way == request.param)
    with closing(open_backend(config("", "tensorrt"))) as backend:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jpeg, "_WAYS", (way, KernelNvjpeg))
            (decoder := backend.jpeg_decoder()).decode(encode(".jpg", picture()))
        if way is not KernelNvjpeg and decoder.name.endswith(KernelNvjpeg.way):
            pytest.skip("this GPU has no JPEG engine")
        decoder._nvjpeg.least_pixels = 0
        yield decoder


def assert_close(image, expected):
    difference = cv2.absdiff(image.data, expected.ravel())
    assert difference.mean() < 1 and difference.max() <= 6


def jpeg_frame(bgr, format="jpeg"):
    return Frame(CompressedPicture(encode(".jpg", cv2.resize(bgr, (1280, 720))), format))


def test_the_kernels_compile_for_orin():
    assert b"count_blocks" in compile_cubin(JPEG_KERNELS, "sm_87")


def test_the_jetson_s_other_libnvjpeg_is_never_asked_for(tmp_path, monkeypatch):
    (folder := tmp_path / "nvidia/nvjpeg/lib").mkdir(parents=True)
    for name in ("libnvjpeg.so", "libnvjpeg.so.12", "libnvjpeg.so.13"):
        (folder / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    names = list(_names(12))
    assert names[0] == str(folder / "libnvjpeg.so.12")
    assert all(name.endswith(".so.12") for name in names)


@gpu
@pytest.mark.parametrize("size", [(32, 32), (33, 47), (161, 97), (642, 481), (1920, 1080)])
def test_every_plain_kind_gives_opencv_s_pixels(decoder, pictures, size):
    for bgr in (cv2.resize(next(iter(pictures.values())), size), picture(*size)):
        for kind, data in plain_kinds(bgr).items():
            image = decoder.decode(data)
            assert image and (image.width, image.height) == size, kind
            assert_close(image, on_the_cpu(data))


@gpu
@pytest.mark.parametrize("level", [0, 128, 255])
def test_a_flat_picture_stays_on_the_gpu(decoder, level):
    for kind, data in plain_kinds(np.full((1080, 1920, 3), level, np.uint8)).items():
        assert (decoder.decode(data).data == on_the_cpu(data).ravel()).all(), kind


@gpu
@pytest.mark.parametrize("kind", ["4:2:0", "grey", "restarts", "optimised", "no tables"])
def test_damage_is_refused_exactly_as_on_the_cpu(decoder, kind):
    bgr = picture(320, 240)
    bgr[-40:] = 90  # An early end would look like this.
    refused, close, held = 0, [], decoder._held
    for data in damaged(plain_kinds(bgr)[kind], 300):
        image, expected = outcome(lambda data: decode(data, "", decoder), data), on_the_cpu(data)
        if isinstance(expected, str):
            refused += 1
            assert image == expected
        elif isinstance(image, DeviceImage):
            close.append(cv2.absdiff(image.data, expected.ravel()).mean() < 1)
    # Where damage that no decoder can see makes a value huge, the two clip it differently.
    assert refused > 60 and len(close) > 20 and np.mean(close) > 0.7
    assert_close(decoder.decode(data := plain_kinds(bgr)[kind]), on_the_cpu(data))
    assert decoder._held - held <= 16 * 2**20, "a refused picture keeps its memory"


@gpu
@pytest.mark.parametrize(
    ("format", "grey"),
    [("jpeg", 0), ("rgb8; jpeg compressed rgb8", 0), ("jpeg", 1), ("bayer_grbg8; jpeg", 1)],
)
def test_health_and_reuse_sample_it_without_a_download(decoder, format, grey):
    data = encode(".jpg", picture(642, 481)[..., 0] if grey else picture(642, 481))
    image, again = (decode(data, format, decoder) for _ in range(2))
    seen, samples, repeats = glance(image), sample(image), PictureRepeats()
    repeated_s = [repeats.add(seen, each, at_s) for at_s, each in enumerate([image, again] * 2)]
    assert repeated_s[-1] == 2 and Frame(image).kept().payload is image
    assert "data" not in vars(image) and image.layout is decode(data, format).layout
    host = Image(image.data, image.width, image.height, image.step, image.layout)
    assert seen.digest == glance(host).digest and np.array_equal(samples, sample(host))


@gpu
def test_a_picture_keeps_its_memory_until_it_is_dropped(decoder):
    first, second = (encode(".jpg", picture(seed=seed)) for seed in range(2))
    held = decoder.decode(first)
    addresses = {decoder.decode(second).pixels.address for _ in range(50)}
    assert len(addresses) == 1 and held.pixels.address not in addresses
    assert_close(held, on_the_cpu(first))


@gpu
def test_a_pipeline_finds_the_same_with_either_decoder(yolox, pictures):
    settings, found = config(yolox, "tensorrt", score=0.5), {}
    for choice, counts in (("auto", [len(pictures), 2]), ("cpu", [0, len(pictures) + 2])):
        frames = [jpeg_frame(bgr) for bgr in pictures.values()]
        for data in (saved(picture(1280, 720), progressive=True), encode(".jpg", picture())):
            frames.append(Frame(CompressedPicture(data, "jpeg")))
        with SerialPipeline(replace(settings, jpeg_decoder=choice)) as pipeline:
            found[choice] = list(pipeline.process(frames))
            assert list(pipeline.sensor.counts.values()) == counts
    assert not any("data" in vars(result.frame.image) for result in found["auto"][:-2])
    for ours, theirs in zip(*found.values(), strict=True):
        # Their pipeline is closed, and they can still be drawn.
        assert np.array_equal(ours.frame.image.to_bgr(), theirs.frame.image.to_bgr())
        for row in (row for row in theirs.detections.rows if row[4] > 0.55):
            near = abs(ours.detections.rows - row) <= (6, 6, 6, 6, 0.04, 0)
            assert near.all(axis=1).any()


@gpu
def test_a_user_s_stage_gets_the_pixels_on_both_sides(yolox):
    import pycuda.driver as cuda

    seen = []

    class Own:
        def enqueue(self, slot, stream):
            cuda.memcpy_dtoh(there := np.empty_like(slot.image.data), slot.image_address)
            seen.append((slot.image, there))
            slot.write_detections(np.zeros((0, 6)))

    detect(config(yolox, "tensorrt"), [frame := jpeg_frame(picture())], {"postprocess": Own()})
    image, there = seen[-1]
    assert (image.width, image.height, image.step, image.layout.name) == (1280, 720, 3840, "BGR")
    assert isinstance(image, DeviceImage) and np.array_equal(image.data, there)
    assert_close(image, on_the_cpu(frame.compressed.data))


@gpu
def test_with_no_library_the_cpu_decodes_and_the_log_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr("amr_trt.backends.cuda.nvjpeg._names", lambda _: ["libm.so.6", "absent"])
    with closing(open_backend(config("", "tensorrt"))) as backend:
        decoder, data = backend.jpeg_decoder(), encode(".jpg", picture())
        for _ in range(2):
            assert np.array_equal(decode(data, "", decoder).data, on_the_cpu(data).ravel())
    assert caplog.text.count("is not installed") == 1
