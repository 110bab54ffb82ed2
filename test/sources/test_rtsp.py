import pytest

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


def test_frames_that_fall_behind_are_dropped_until_they_catch_up(start, sink):
    with RtspServer(LOGIN, number=3) as server:
        start(f"rtsp://{LOGIN}@127.0.0.1:{server.port}/live")
        sink.more_frames(3)
        server.clock_rate = 0.3
        sink.problem_with("s behind")
        server.clock_rate = 2.0
        sink.more_frames(3)
