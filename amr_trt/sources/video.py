"""Open a video file, for replay and for a camera that plays one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2

from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.image import check_size

# FFmpeg makes pictures out of almost anything, text files included, so the name must say video.
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
    | {".wmv", ".flv", ".ogv", ".3gp", ".y4m", ".mjpg", ".mjpeg", ".h264", ".h265", ".hevc"}
)
_USUAL_FPS = 30.0


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


@contextmanager
def opencv_name(path: Path) -> Iterator[str]:
    """A name by which OpenCV's FFmpeg back end can open or create `path`, within the block.

    OpenCV crashes on a name that is not UTF-8, so such a file is reached through a link.
    """
    name = str(path.absolute())  # FFmpeg takes the start of "12:30.mp4" for a protocol.
    if os.fsencode(name) == name.encode(errors="ignore"):
        yield name
        return
    with TemporaryDirectory(dir="/tmp") as folder:  # TMPDIR may be such a name too.
        link = Path(folder, "video" + path.suffix)
        link.symlink_to(name)
        yield str(link)


def open_video(path: Path) -> cv2.VideoCapture:
    """The caller releases it."""
    try:
        if not path.is_file():
            raise UserError(f"{path} does not exist, or is not a file. Check the path.")
        path.open("rb").close()
        with opencv_name(path) as name:
            capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG)
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}. Check its permissions."
        ) from None
    if not cv2.videoio_registry.hasBackend(cv2.CAP_FFMPEG):
        raise UserError(f"{path} needs FFmpeg, which this OpenCV lacks. Install opencv-python.")
    if not capture.isOpened():
        raise UserError(
            f"{path} cannot be opened as a video: it is damaged, unfinished or in an unknown "
            "codec. Copy it again, or convert it to H.264."
        )
    try:
        check_size(*declared_size(capture))
    except FrameError as error:
        capture.release()
        raise UserError(f"{path}: {error}") from None
    # Upright, as players show it. The default differs between OpenCV's versions.
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return capture


def declared_size(capture: cv2.VideoCapture) -> tuple[int, int]:
    return int(capture.get(cv2.CAP_PROP_FRAME_WIDTH)), int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))


def declared_frames(capture: cv2.VideoCapture) -> int | None:
    """For some containers this is an estimate, from the duration."""
    count = capture.get(cv2.CAP_PROP_FRAME_COUNT)
    return int(count) if 0 < count < 2**31 else None


def declared_fps(capture: cv2.VideoCapture) -> float:
    """A stream with no rate reports its clock's instead, which is 1000 or more."""
    fps = capture.get(cv2.CAP_PROP_FPS)
    return fps if 0 < fps < 1000 else _USUAL_FPS
