"""What the package imports is what it declares: in setup.py for pip, in package.xml for ROS."""

import ast
import runpy
import sys
from xml.etree import ElementTree

import pytest
import setuptools
from packaging.requirements import Requirement

from support.checkout import ROOT

# The distributions whose modules have another name.
MODULES = {
    "cuda-bindings": "cuda",
    "nvidia-ml-py": "pynvml",
    "opencv-python-headless": "cv2",
    "pillow": "PIL",
    "pyyaml": "yaml",
    "scikit-image": "skimage",
    "tensorrt-cu12": "tensorrt",
    "tensorrt-cu13": "tensorrt",
}


def modules_of(requirements):
    names = (Requirement(each).name for each in requirements)
    return {MODULES.get(name, name.replace("-", "_")) for name in names}


@pytest.fixture(scope="module")
def imported():
    """Those inside functions too."""
    names = set()
    for path in [*ROOT.glob("amr_trt/**/*.py"), *ROOT.glob("launch/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    libraries = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"amr_trt"}
    assert {"numpy", "lz4", "rclpy", "distributed"} <= libraries
    return libraries


@pytest.fixture
def setup(monkeypatch):
    declared = {}
    monkeypatch.setattr(setuptools, "setup", declared.update)
    monkeypatch.chdir(ROOT)
    runpy.run_path("setup.py")
    return declared


def test_every_imported_library_is_declared(imported, setup):
    declared = {key.text for key in ElementTree.parse(ROOT / "package.xml").iter("exec_depend")}
    declared |= modules_of(setup["install_requires"])
    for extra, requirements in setup["extras_require"].items():
        if extra != "test":
            declared |= modules_of(requirements)
    assert not imported - declared


def test_pip_installs_nothing_that_is_never_imported(imported, setup):
    assert not modules_of(setup["install_requires"]) - imported
