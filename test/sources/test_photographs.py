"""EXIF orientation, against Pillow's reading of it."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from amr_trt.sources.files import read_image
from amr_trt.sources.recording import open_recording
from sources.media import picture

STORED = Image.fromarray(picture(48, 32))


def save(path, tag, order="<", **options):
    exif = Image.Exif()
    exif.endian, exif[0x10F], exif[0x112] = order, "A maker", tag
    STORED.save(path, exif=exif.tobytes(), **options)
    return path


@pytest.mark.parametrize("tag", range(10))
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".jpg", {}),
        (".jpg", {"progressive": True, "order": ">"}),
        (".png", {}),
        (".webp", {"lossless": True}),
        (".tiff", {}),
    ],
)
def test_a_photograph_is_turned_as_its_tag_says(tmp_path, tag, suffix, options):
    path = save(tmp_path / f"a{suffix}", tag, **options)
    stored = read_image(path, exif=False).to_bgr()
    assert np.array_equal(stored, read_image(save(tmp_path / f"b{suffix}", 1, **options)).to_bgr())
    expected = Image.fromarray(stored)
    expected.getexif()[0x112] = tag
    assert np.array_equal(read_image(path).to_bgr(), ImageOps.exif_transpose(expected))


@pytest.mark.parametrize("block", [b"", b"MM\0*\xff\xff\xff\xff", b"II*\0\x08\0\0\0\xff\xff"])
def test_damaged_exif_turns_nothing(tmp_path, block):
    STORED.save(tmp_path / "a.jpg", exif=b"Exif\0\0" + block)
    assert read_image(tmp_path / "a.jpg").width == 48


@pytest.mark.parametrize(("tag", "exif", "width"), [(6, True, 32), (6, False, 48), (1, True, 48)])
def test_a_recording_says_whether_it_turned_any(tmp_path, tag, exif, width):
    for path in (save(tmp_path / "a.jpg", tag), tmp_path):
        recording = open_recording(path, exif=exif)
        assert [frame.image.width for frame in recording] == [width]
        assert recording.turned == (width == 32)


@pytest.mark.parametrize("mode", ["CMYK", "L", "RGB"])
def test_a_progressive_jpeg_has_the_colours_of_a_baseline_one(tmp_path, mode):
    for name, progressive in (("a.jpg", False), ("b.jpg", True)):
        STORED.convert(mode).save(tmp_path / name, progressive=progressive)
    baseline, progressive = (frame.image.to_bgr() for frame in open_recording(tmp_path))
    assert np.abs(baseline.astype(int) - progressive).max() <= 2


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "1"])
def test_a_tiff_file_is_a_picture(tmp_path, mode, compression):
    STORED.convert(mode).save(tmp_path / "a.tif", compression=compression)
    rgb = read_image(tmp_path / "a.tif").to_bgr()[..., ::-1]
    assert np.array_equal(rgb, STORED.convert(mode).convert("RGB"))
