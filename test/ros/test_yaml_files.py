"""Each YAML file that users edit, as other editors save it: the same result, or the cause."""

import re
from dataclasses import replace

import pytest

from amr_trt.core.errors import UserError
from amr_trt.model.manifest import read_manifest
from amr_trt.power.config import load_config
from amr_trt.replay.suite import read_jobs
from amr_trt.ros.config_file import read_config
from amr_trt.scene.lens import read_calibration
from support.checkout import ROOT

SUITE = """version: 1
defaults:
  min_iou: 0.8
bags:
  - bag: allée 1
    golden: golden
    classes: [traffic light]
"""
CALIBRATION = """image_width: 1280
image_height: 720
camera_matrix:
  data: [900.5, 0., 640.2,
         0., 901.1, 360.9, 0., 0., 1.]
distortion_coefficients:
  data: [-0.1, 1e-05]
"""


def manifest_values(path):
    return replace(read_manifest(path), own_sha256="")  # That one is of the file's very bytes.


def shipped(name):
    return (ROOT / name).read_text("utf-8")


FILES = {
    "manifest": (shipped("models/detr-resnet-50.yaml"), manifest_values),
    "parameters": (shipped("config/perception.yaml"), lambda path: read_config(path, "/yaml", {})),
    "watchdog": (shipped("config/watchdog.yaml"), load_config),
    "suite": (SUITE, lambda path: read_jobs(path, {})),
    "calibration": (CALIBRATION, lambda path: read_calibration(path, False)),
}
SAME = {
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "marker and spaces": lambda text: ("---\n" + text.replace("\n", "  \n").rstrip()).encode(),
}
REFUSED = {
    "no-break space": lambda text: text.replace(": ", ":\xa0").encode(),
    "a tab": lambda text: text.replace("\n  ", "\n\t").encode(),
    "Markdown fence": lambda text: f"```yaml\n{text}```\n".encode(),
    "Save it as UTF-8": lambda text: f"# Caméra\n{text}".encode("cp1252", "replace"),
    "unquoted": lambda text: re.sub(r"(?<!version): ([0-9.]+)(?=\s)", r': "\1"', text).encode(),
    "holds no keys": lambda text: b"",
}


@pytest.mark.parametrize("name", FILES)
def test_the_same_result_or_the_cause(name, tmp_path):
    (text, read), path = FILES[name], tmp_path / "a copy (2).YAML"
    path.write_text(text, "utf-8")
    expected = repr(read(path))
    for change, saved in SAME.items():
        path.write_bytes(saved(text))
        assert repr(read(path)) == expected, change
    for cause, saved in REFUSED.items():
        path.write_bytes(saved(text))
        with pytest.raises(UserError, match=cause):
            read(path)
