import os
import tempfile
from pathlib import Path

import cv2
import pytest

from amr_trt.backends.cuda.presence import has_gpu
from amr_trt.core.errors import printable

# No test's images or detections may reach a robot on the same network.
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
if os.environ.get("ROS_DISTRO") == "humble":
    os.environ["ROS_LOCALHOST_ONLY"] = "1"
os.environ.pop("ROS_STATIC_PEERS", None)
os.environ.pop("ROS_DISCOVERY_SERVER", None)
os.environ["ROS_DOMAIN_ID"] = str(20 + os.getpid() % 80)
# Nor may a test read this machine's updates and limits, or leave any.
_STATE = tempfile.TemporaryDirectory(prefix="amr_trt_state_")
os.environ["AMR_TRT_STATE"] = _STATE.name

SHARED = Path(os.environ.get("AMR_TRT_TEST_DATA") or Path(__file__).parents[2] / "shared/data")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU"))
            item.add_marker(pytest.mark.timeout(1800))  # The first to need an engine builds it.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A worker can send only UTF-8, and some tests log file names that are not."""
    report = yield
    report.sections = [(name, printable(text)) for name, text in report.sections]
    return report


@pytest.fixture(autouse=True)
def own_state(monkeypatch):
    with tempfile.TemporaryDirectory(dir=_STATE.name) as folder:
        monkeypatch.setenv("AMR_TRT_STATE", folder)
        yield Path(folder)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no test data at {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def yolox(shared):
    return str(shared / "models/yolox_nano.onnx")


@pytest.fixture(scope="session")
def pictures(shared):
    """The first few COCO pictures, by file name."""
    paths = sorted((shared / "coco/images").iterdir())[:12]
    return {path.name: cv2.imread(str(path)) for path in paths}


@pytest.fixture(scope="module", params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def backend(request):
    return request.param
