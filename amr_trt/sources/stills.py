"""Read one picture file, of a format whose size we can learn before decoding it."""

import re
import struct
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.errors import FrameError
from amr_trt.core.image import Bytes, Image
from amr_trt.sensors.camera import compressed, jpeg, tiff
from amr_trt.sensors.camera.jpeg import EXIF_NAME, read_header
from amr_trt.sensors.camera.pixels import check_bytes, decode_pixels, to_image

FORMATS = "JPEG, PNG, TIFF, BMP, WebP, PGM or PPM"
# These are TIFFs by their first bytes, and their first page is a thumbnail.
_CAMERA_RAW = frozenset({".dng", ".cr2", ".nef", ".arw"})
# Pictures that we cannot read are listed too, so that a folder's are reported and not skipped.
PICTURE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".pgm", ".ppm", ".pnm"}
    | {".tif", ".tiff", ".gif", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".j2k", ".exr", ".hdr"}
    | {".pbm", ".pam", ".pfm", ".tga", ".qoi", ".psd", ".cr3", *_CAMERA_RAW}
)
# For each EXIF orientation but 1: whether to transpose, and then the code for `cv2.flip`, if any.
_TURNS = {
    2: (False, 1),
    3: (False, -1),
    4: (False, 0),
    5: (True, None),
    6: (True, 1),
    7: (True, -1),
    8: (True, 0),
}
_HEADER_BYTES = 1024
_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
_PNM = re.compile(rb"P[2356]" + (_GAP + rb"(\d{1,9})") * 3 + rb"\s")


def is_picture(path: Path) -> bool:
    """By its name, or else by its first bytes, as some recorders give files no suffix."""
    if path.suffix.lower() in PICTURE_SUFFIXES:
        return True
    if path.suffix.lower() in (".mjpg", ".mjpeg") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(8).startswith((jpeg.MAGIC, compressed.PNG_MAGIC))
    except OSError:
        return False


def read_still(path: Path, exif: bool = True) -> tuple[Image, bool]:
    """The picture, and whether its EXIF tag turned it. A FrameError does not name the file."""
    data = _load(path)
    start = data[:_HEADER_BYTES].tobytes()
    if start.startswith(compressed.MAGICS) and path.suffix.lower() not in _CAMERA_RAW:
        pixels = compressed.decode_picture(data)
    else:
        pixels = decode_pixels(data, *_measure(start))
    turn = _TURNS.get(_orientation(data)) if exif else None
    return to_image(_turned(pixels, *turn) if turn else pixels), turn is not None


def _turned(pixels: NDArray[Any], transpose: bool, flip: int | None) -> NDArray[Any]:
    pixels = cv2.transpose(pixels) if transpose else pixels
    return pixels if flip is None else cv2.flip(pixels, flip)


def _orientation(data: Bytes) -> int:
    """Viewers show a picture whose EXIF is damaged as it is stored, and so do we."""
    block = _exif_block(data)
    block = block[len(EXIF_NAME) :] if block[: len(EXIF_NAME)] == EXIF_NAME else block
    try:
        return tiff.Tags(block).get(tiff.ORIENTATION, 1)
    except FrameError:
        return 1


def _exif_block(data: Bytes) -> memoryview:
    """Of a picture that decodes. OpenCV finds it only in some formats and versions."""
    view, start = data.data, data[:12].tobytes()
    if start.startswith(jpeg.MAGIC):
        return read_header(data).exif
    if start.startswith(compressed.PNG_MAGIC):
        return next((c for name, c in compressed.png_chunks(view) if name == b"eXIf"), view[:0])
    if start[8:] == b"WEBP":
        at = len(start)
        while at + 8 <= len(view):
            name, length = struct.unpack_from("<4sI", view, at)
            if name == b"EXIF":
                return view[at + 8 : at + 8 + length]
            at += 8 + length + length % 2
    return view if start.startswith(tiff.MAGICS) else view[:0]


def _load(path: Path) -> Bytes:
    try:
        size = path.stat().st_size
        if not path.is_file() or not size:
            raise FrameError("the file is empty, or not an ordinary file. Copy it again.")
        check_bytes(size, "the file")
        with path.open("rb") as file:
            return np.frombuffer(file.read(size), np.uint8)
    except OSError as error:
        raise FrameError(
            f"the file cannot be read: {error.strerror}. Check its path and permissions."
        ) from None


def _measure(start: bytes) -> tuple[str, int, int]:
    """The format's name, the width and the height."""
    if pnm := _PNM.match(start):
        width, height, white = map(int, pnm.groups())
        if white not in (255, 65535):  # OpenCV would not scale it, and the picture would be dark.
            raise FrameError(f"the PNM's white is {white}, not 255 or 65535. Convert it to PNG.")
        return "PNM", width, height
    if len(start) >= 30:
        if start[:2] == b"BM" and start[14] >= 40:
            width, height = struct.unpack_from("<ii", start, 18)
            return "BMP", width, abs(height)
        if start[:4] == b"RIFF" and start[8:12] == b"WEBP":
            return "WebP", *_webp_size(start)
    raise FrameError(f"the file is not {FORMATS}. Convert it to one of them.")


def _webp_size(start: bytes) -> tuple[int, int]:
    chunk = start[12:16]
    if chunk == b"VP8L":
        (packed,) = struct.unpack_from("<I", start, 21)
        return (packed & 0x3FFF) + 1, (packed >> 14 & 0x3FFF) + 1
    if chunk == b"VP8X":
        if start[20] & 0x02:
            raise FrameError("the WebP is an animation. Convert it to a video.")
        width, height = (int.from_bytes(start[at : at + 3], "little") for at in (24, 27))
        return width + 1, height + 1
    width, height = struct.unpack_from("<HH", start, 26)
    return width & 0x3FFF, height & 0x3FFF
