import atexit
import os
import shutil
import signal
import tempfile
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import cv2
import pytest

from amr_trt.backends.cuda.presence import has_gpu
from amr_trt.core.errors import printable
from support.isolation import isolate, worker_count

SHARED = Path(os.environ.get("AMR_TRT_TEST_DATA") or Path(__file__).parents[2] / "shared/data")
_NODE_FOLDERS = {Path(__file__).with_name(name) for name in ("bench", "doctor", "nav2", "ros")}
_NOT_QUICK = {"gpu", "node", "slow"}
_MOST_WORKERS = 8
_ROS_LOGS = pytest.StashKey[Path]()

_held = ExitStack()
atexit.register(_held.close)
_OWN_FOLDER = isolate(_held)
_test_numbers = count()


# A shell starts a background job with Ctrl-C ignored. Python and its children would leave it so.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out gpu, node and slow tests")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    if has_gpu() and not config.option.quick:
        return 0
    # The spare worker uses the time that the others spend waiting. More would starve the nodes.
    return min(len(os.sched_getaffinity(0)) + 1, _MOST_WORKERS)


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _NODE_FOLDERS.intersection(item.path.parents):
            item.add_marker(pytest.mark.node)
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU"))
            item.add_marker(pytest.mark.timeout(1800))  # The first to need an engine builds it.
    if config.option.quick:
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    return _NOT_QUICK.isdisjoint(mark.name for mark in item.iter_markers())


def pytest_runtest_setup(item):
    """It runs before the test's fixtures, even those that a whole module shares."""
    if item.get_closest_marker("gpu") and worker_count() > 1:
        pytest.fail("GPU tests must not run side by side. Give `-n 0`.", pytrace=False)
    item.stash[_ROS_LOGS] = _OWN_FOLDER / f"ros_logs_{next(_test_numbers)}"
    os.environ["ROS_LOG_DIR"] = str(item.stash[_ROS_LOGS])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """ROS makes its folder of logs as it starts, whether in this process or in a child."""
    outcome = yield
    if item.stash[_ROS_LOGS].exists() and not item.get_closest_marker("node"):
        pytest.fail("This test starts ROS. Mark it with `@pytest.mark.node`.", pytrace=False)
    return outcome


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A worker can send only UTF-8, and some tests log file names that are not."""
    report = yield
    report.sections = [(name, printable(text)) for name, text in report.sections]
    return report


@pytest.fixture(autouse=True)
def usual_signals():
    """Commands that run until a signal keep their handlers to the end of the process."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def own_state(monkeypatch):
    with tempfile.TemporaryDirectory(dir=_OWN_FOLDER) as folder:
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


@pytest.fixture
def page():
    """A tab of Chromium."""
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs `chromium` on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        quiet = "background-networking", "component-update", "sync", "quic", "gpu"
        flags = [f"--disable-{name}" for name in quiet]
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        yield browser.new_page(viewport={"width": 1100, "height": 800})
        browser.close()
