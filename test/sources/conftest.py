import time

import pytest

from amr_trt.sources import camera
from sources.media import Recorder


@pytest.fixture
def sink():
    return Recorder()


@pytest.fixture
def start(sink, monkeypatch):
    """Starts a camera. At the end it is stopped, and every lease must be accounted for."""
    monkeypatch.setattr(camera, "FIRST_RETRY_S", 0.01)
    monkeypatch.setattr(camera, "LAST_RETRY_S", 0.05)
    cameras = []

    def start(source, now_ns=time.time_ns, **mode):
        cameras.append(camera.Camera(str(source), sink, "front", now_ns, **mode))
        cameras[-1].start()
        return cameras[-1]

    yield start
    for started in cameras:
        started.stop()
    assert not sink.out and not sink.misplaced
