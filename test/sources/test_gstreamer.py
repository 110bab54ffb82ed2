import cv2
import numpy as np
import pytest

from amr_trt.core.encodings import Layout
from amr_trt.sources import camera
from amr_trt.sources.connection import Filler
from sources.media import encode, picture

pytestmark = pytest.mark.skipif(
    not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER),
    reason="this OpenCV has no GStreamer; the system's python3-opencv has",
)
ORANGE = "videotestsrc is-live=true pattern=solid-color foreground-color=0xffc86432"
JPEG = "image/jpeg,width=160,height=120,framerate=30/1"


@pytest.mark.parametrize("format", ["BGRx", "RGB", "NV12", "YUY2"])
@pytest.mark.parametrize("tail", ["", " ! appsink"])
def test_any_format_arrives_in_colour(start, sink, format, tail):
    start(f"gst://{ORANGE} ! video/x-raw,format={format},width=66,height=48{tail}")
    sink.more_frames(3)
    pixels = sink.frames[-1].image.to_bgr()
    assert pixels.shape == (48, 66, 3)
    assert np.allclose(pixels, (50, 100, 200), atol=4)


@pytest.mark.parametrize(
    ("caps", "layout"),
    [
        ("format=BGRx,width=65,height=47", Layout.BGRA),
        ("format=(string)BGR,width=65,height=47", Layout.BGR),
        ("format=YUY2,width=322,height=48", Layout.YUYV),
        ("format=YUY2,width=322,height=48,colorimetry=2:4:7:1", Layout.YUYV),  # A webcam's.
        ("format=NV12,width=322,height=50", Layout.NV12),  # Its rows are padded.
        ("format=NV12,width=1280,height=720,colorimetry=bt601", Layout.NV12),
        # As they come, these would be read with the wrong colours or the wrong size.
        ("format=NV12,width=1280,height=720,colorimetry=bt709", Layout.BGRA),
        ("format=NV12,width=66,height=48,colorimetry=1:4:0:0", Layout.BGRA),
        ("format=NV12,width=65,height=47", Layout.BGRA),
        ("format=NV21,width=66,height=48", Layout.BGRA),
        ("format=UYVY,width=66,height=48", Layout.BGRA),
        ("format=GRAY8,width=66,height=48", Layout.BGRA),
    ],
)
def test_what_the_kernel_reads_comes_unconverted(start, sink, monkeypatch, caps, layout):
    bars = f"videotestsrc is-live=true pattern=smpte75 ! video/x-raw,{caps}"
    converted = cv2.VideoCapture(
        f"{bars} ! videoconvert ! video/x-raw,format=BGR ! appsink", cv2.CAP_GSTREAMER
    )
    expected = converted.read()[1]
    converted.release()
    in_place, retrieve = [], Filler._retrieve

    def spy(*arguments):
        in_place.append((result := retrieve(*arguments))[1])
        return result

    monkeypatch.setattr(Filler, "_retrieve", spy)
    start(f"gst://{bars}")
    sink.more_frames(3)
    image = sink.frames[-1].image
    assert image.layout is layout and in_place[:3] == [False, True, True]
    assert image.to_bgr().shape == expected.shape
    # The two interpolate colour differently at the edges of the bars.
    assert np.percentile(cv2.absdiff(image.to_bgr(), expected), 80) <= 4


def test_jpeg_is_taken_as_it_comes(start, sink, tmp_path):
    (path := tmp_path / "whole.jpg").write_bytes(encode(".jpg", picture()).tobytes())
    start(f"gst://multifilesrc location={path} num-buffers=5 ! {JPEG}")
    sink.more_frames(3)
    assert np.allclose(sink.frames[-1].image.to_bgr(), cv2.imread(str(path)), atol=2)


def test_a_jpeg_that_is_cut_short_is_refused(start, sink, tmp_path):
    (path := tmp_path / "cut.jpg").write_bytes(encode(".jpg", picture())[:-2000].tobytes())
    start(f"gst://multifilesrc location={path} num-buffers=5 ! {JPEG}")
    sink.problem_with("cut short")
    assert not sink.frames


def test_a_pipeline_that_ends_starts_again(start, sink):
    start(f"gst://{ORANGE} num-buffers=3")
    sink.problem_with("stopped sending")
    sink.more_frames(4)


@pytest.mark.parametrize("pipeline", ["nosuchelement", "videotestsrc ! audio/x-raw"])
def test_a_bad_pipeline_is_reported(start, sink, monkeypatch, pipeline):
    monkeypatch.setattr(camera, "SILENCE_S", 1.0)  # Older OpenCV hangs on these.
    start(f"gst://{pipeline}")
    sink.problem_with("gst-launch-1.0")


def test_opencv_quotes_no_setting_of_a_pipeline(start, sink, capfd):
    start("gst://uridecodebin uri=hunter2")
    sink.problem_with("gst-launch-1.0")
    assert "hunter2" not in str((capfd.readouterr(), sink.problems))
