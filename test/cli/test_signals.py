"""Ctrl-C ends a command cleanly, wherever it comes."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from support.checkout import ROOT
from support.models import tiny_yolox

# The signal comes while ONNX Runtime is imported. Its own start turns any error into this one.
WRAPPED = """
import signal, sys, time
from amr_trt.cli.main import main

class Finder:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            try:
                signal.raise_signal(int(sys.argv[1]))
            except BaseException as error:
                raise ImportError("initialization failed") from error

sys.meta_path.insert(0, Finder())
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("name", ["replay", pytest.param("run", marks=pytest.mark.node)])
def test_during_an_import(tmp_path, name, number):
    words = [name, "--model", tiny_yolox(tmp_path), "--backend", "cpu"]
    if name == "replay":
        (pictures := tmp_path / "in").mkdir()
        for n in range(200):
            Image.fromarray(np.full((8, 8, 3), n, np.uint8)).save(pictures / f"{n}.png")
        words += [pictures, "--out", tmp_path / "out"]
    command = [sys.executable, "-c", WRAPPED, str(number.value), *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90)
    assert done.returncode == (0 if name == "run" else 130), done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "out").exists()


# The signal comes as the main thread is about to start a thread, or to fetch the model.
AT_A_CALL = """
import signal, sys, time
from amr_trt.cli.main import main
from amr_trt.model import load

def watch(frame, event, _):
    if event == "call" and frame.f_code.co_name == "start" and "threading" in repr(frame):
        if frame.f_locals["self"].name == sys.argv[1]:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

def never(*_):
    signal.raise_signal(signal.SIGINT)
    while True:
        time.sleep(1)

if sys.argv[1] == "download":
    load.locate = never
sys.setprofile(watch)
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.node
@pytest.mark.parametrize("where", ["lane", "/image", "download"])
def test_while_the_nodes_start(tmp_path, where):
    words = [where, "run", "--model", tiny_yolox(tmp_path), "--backend", "cpu"]
    command = [sys.executable, "-c", AT_A_CALL, *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
