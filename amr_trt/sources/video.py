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
_INDEXED_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm"})
_USUAL_FPS = 30.0
_MOST_REORDERED = 32  # Frames are not stored in the order in which they are shown.
_LEAST_LEAP = 32  # OpenCV decodes 16 frames or more to make one.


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


def position_ns(capture: cv2.VideoCapture) -> int:
    """Of the frame last grabbed."""
    return round(float(capture.get(cv2.CAP_PROP_POS_MSEC)) * 1e6)


def leap(path: Path, start_ns: int) -> tuple[cv2.VideoCapture, int] | None:
    """A capture that has grabbed a key frame before `start_ns`, and how many frames precede that.

    None unless its pixels and times will be those of a video that was read from its beginning.
    OpenCV's seek goes by the frame rate and can land anywhere, so its outcome is checked.
    """
    if path.suffix.lower() not in _INDEXED_SUFFIXES or not hasattr(cv2, "CAP_PROP_FRAME_TYPE"):
        return None
    times_ns, key_ns = _stored_before(path, start_ns)
    # A time that repeats shifts the stamps of all later frames.
    if len(set(times_ns)) < len(times_ns) or sum(t < key_ns for t in times_ns) < _LEAST_LEAP:
        return None
    capture = open_video(path)
    capture.set(cv2.CAP_PROP_POS_MSEC, key_ns / 1e6 - 2000 / declared_fps(capture))
    while capture.grab() and (at_ns := position_ns(capture)) < start_ns:
        if capture.get(cv2.CAP_PROP_FRAME_TYPE) == ord("I") and at_ns > 0 and at_ns in times_ns:
            return capture, sum(0 <= time_ns < at_ns for time_ns in times_ns)
    capture.release()
    return None


def _stored_before(path: Path, start_ns: int) -> tuple[list[int], int]:
    """The times of the frames before `start_ns`, and of the last key frame. It decodes none."""
    capture, times_ns, key_ns, later = open_video(path), [], 0, 0
    if capture.set(cv2.CAP_PROP_FORMAT, -1):
        while later < _MOST_REORDERED and capture.grab():
            if (time_ns := position_ns(capture)) >= start_ns:
                later += 1
                continue
            times_ns.append(time_ns)
            if capture.get(cv2.CAP_PROP_LRF_HAS_KEY_FRAME) > 0:
                key_ns = time_ns
    capture.release()
    return times_ns, key_ns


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
