import shutil
from pathlib import Path

import pytest

from support.detector import square_detector, square_pictures


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A copy of the samples as the working folder, with the graph and pictures that they name."""
    square_detector(tmp_path)
    square_pictures(tmp_path, count=3, squares=2)
    shutil.copytree(Path(__file__).with_name("b5a3676"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path / "cache"))
    return tmp_path
