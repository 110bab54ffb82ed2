"""The libraries that we load report nothing to their makers."""

import os
import subprocess
import sys

import pytest

from support.checkout import ROOT
from support.models import tiny_yolox

OFFLINE = ["unshare", "--map-root-user", "--net"]


def run_offline(code, home):
    """With no network, so that a failure sends nothing."""
    if subprocess.run([*OFFLINE, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    bare = {"HOME": str(home), "PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT)}
    subprocess.run([*OFFLINE, sys.executable, "-c", code], env=bare, check=True)


@pytest.mark.parametrize(
    "run", ["exec(code)", "subprocess.check_call([sys.executable, '-c', code])"]
)
def test_onnx_runtime_stores_nothing_here_or_in_a_child(tmp_path, run):
    (home := tmp_path / "home").mkdir()
    code = f"import onnxruntime; onnxruntime.InferenceSession({tiny_yolox(tmp_path)!r})"
    run_offline(f"import amr_trt, subprocess, sys; code = {code!r}; {run}", home)
    assert not list(home.rglob("*"))


@pytest.mark.parametrize("first", ["", "import huggingface_hub.constants, onnxruntime"])
def test_the_hub_is_told_whichever_loads_first(tmp_path, first):
    check = "from huggingface_hub import constants; assert constants.HF_HUB_DISABLE_TELEMETRY"
    run_offline(f"{first}\nimport amr_trt\n{check}", tmp_path)
