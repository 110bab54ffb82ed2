import os
import subprocess
import sys

import pytest

from sources.media import write_video
from sources.rtsp_server import RtspServer

LOGIN = "me:hunter2"


@pytest.fixture(autouse=True)
def no_password_shows(sink, capfd):
    yield
    assert "hunter2" not in str((capfd.readouterr(), sink.problems, sink.frames))


def test_it_reconnects_to_a_server_that_dies_and_returns(start, sink):
    with RtspServer(LOGIN, number=3) as server:
        start(f"rtsp://{LOGIN}@127.0.0.1:{server.port}/live")
        sink.more_frames(3)
    sink.problem_with("cannot be opened")
    assert set(sink.numbers()) == {3}
    with RtspServer(LOGIN, number=9, port=server.port):
        sink.more_frames(3)
    assert sink.numbers()[-1] == 9


def test_a_wrong_login_is_reported(start, sink):
    with RtspServer("me:other", number=3) as server:
        start(f"rtsp://{LOGIN}@127.0.0.1:{server.port}/live")
        sink.problem_with("the login")
    assert not sink.frames


def test_ffmpeg_is_silent_about_an_address_with_hidden_parts(start, sink, capfd):
    with RtspServer("me:other", number=3) as server:
        start(f"rtsp://{LOGIN}@127.0.0.1:{server.port}/live")
        sink.problem_with("the login")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("level", [None, "16"])
def test_ffmpeg_is_silenced_after_it_played_a_video_unless_the_user_set_its_level(tmp_path, level):
    """In a new process, as OpenCV sets FFmpeg up only once."""
    program = """
import sys, time
from amr_trt.sources.camera import Camera
from sources.media import Recorder
for source in sys.argv[1:]:
    camera = Camera(source, sink := Recorder(), "front", time.time_ns)
    camera.start()
    sink.problem_with("the login") if "://" in source else sink.more_frames(1)
    camera.stop()
"""
    environment = {key: value for key, value in os.environ.items() if "OPENCV_" not in key}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    if level:
        environment["OPENCV_FFMPEG_LOGLEVEL"] = level
    with RtspServer("me:other", number=3) as server:
        sources = write_video(tmp_path / "a.avi", 3), f"rtsp://{LOGIN}@127.0.0.1:{server.port}/live"
        command = [sys.executable, "-c", program, *sources]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    printed = done.stdout + done.stderr
    assert "401" in printed if level else printed == ""


def test_frames_that_fall_behind_are_dropped_until_they_catch_up(start, sink):
    with RtspServer(LOGIN, number=3) as server:
        start(f"rtsp://{LOGIN}@127.0.0.1:{server.port}/live")
        sink.more_frames(3)
        server.clock_rate = 0.3
        sink.problem_with("s behind")
        server.clock_rate = 2.0
        sink.more_frames(3)
