"""What ROS's tools look for in the installed package."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from ament_index_python import PackageNotFoundError, get_package_prefix

import amr_trt
from support.checkout import ROOT


@pytest.fixture
def prefix() -> Path:
    try:
        return Path(get_package_prefix("amr_trt"))
    except PackageNotFoundError:
        if Path(sys.prefix).resolve() == (ROOT / ".venv").resolve():
            raise
        pytest.skip("amr_trt is not installed; ./dev test installs it")


def test_ros2_run_finds_the_command(prefix: Path) -> None:
    assert os.access(prefix / "lib/amr_trt/amr-trt", os.X_OK)
    assert os.access(prefix / "bin/amr-trt", os.X_OK)


@pytest.mark.parametrize("folder", ["launch", "config", "models"])
def test_data_files_are_installed(prefix: Path, folder: str) -> None:
    sources = [p for p in ROOT.glob(f"{folder}/*") if p.suffix in {".py", ".yaml", ".xml", ".rviz"}]
    assert sources
    for source in sources:
        installed = prefix / "share/amr_trt" / folder / source.name
        assert installed.read_bytes() == source.read_bytes()


@pytest.mark.usefixtures("prefix")
def test_manifest_and_code_agree_on_the_version() -> None:
    assert version("amr_trt") == amr_trt.__version__


def test_a_failed_step_of_the_set_up_is_shown_and_logged(tmp_path: Path) -> None:
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    settings = {**os.environ, "DEV_PYTHON": "false"}
    done = subprocess.run([tmp_path / "tools/setup-env"], env=settings, capture_output=True)
    *_, failed, last = done.stderr.decode().splitlines()
    assert done.returncode == 2 and "setup.log" in failed and "found no Python" in last
    assert last in (tmp_path / ".venv/setup.log").read_text()
