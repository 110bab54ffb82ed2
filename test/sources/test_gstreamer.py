import cv2
import numpy as np
import pytest

from amr_trt.sources import camera

pytestmark = pytest.mark.skipif(
    not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER),
    reason="this OpenCV has no GStreamer; the system's python3-opencv has",
)
ORANGE = "videotestsrc is-live=true pattern=solid-color foreground-color=0xffc86432"


@pytest.mark.parametrize("format", ["BGRx", "RGB", "NV12", "YUY2"])
@pytest.mark.parametrize("tail", ["", " ! appsink"])
def test_any_format_arrives_in_colour(start, sink, format, tail):
    start(f"gst://{ORANGE} ! video/x-raw,format={format},width=66,height=48{tail}")
    sink.more_frames(3)
    pixels = sink.frames[-1].image.to_bgr()
    assert pixels.shape == (48, 66, 3)
    assert np.allclose(pixels, (50, 100, 200), atol=4)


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
