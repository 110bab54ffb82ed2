"""Ctrl-C ends a command cleanly, wherever it comes."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from support.checkout import ROOT
from support.models import tiny_yolox


def ended(program, *words):
    command = [sys.executable, "-c", program, *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90)
    assert "Traceback" not in done.stderr, done.stderr
    return done


# The signal comes while ONNX Runtime is imported. Its own start turns any error into this one.
WRAPPED = """
import signal, sys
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
    done = ended(WRAPPED, str(number.value), *words)
    assert done.returncode == (0 if name == "run" else 130), done.stderr
    assert not (tmp_path / "out").exists()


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
    done = ended(AT_A_CALL, *words)
    assert done.returncode == 0, done.stderr


# The first comes once the command has its own handler, and the second as Python exits.
TWICE = """
import functools, os, signal, sys, threading, time
from amr_trt.cli.main import main

def first():
    while getattr(signal.getsignal(signal.SIGINT), "__name__", "") != "stop":
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)

class Second:
    __del__ = staticmethod(functools.partial(os.kill, os.getpid(), signal.SIGINT))

second = Second()
threading.Thread(target=first).start()
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.node
@pytest.mark.parametrize("name", ["run", "watchdog"])
def test_a_second_one_during_the_exit(tmp_path, name):
    flags = ["--model", tiny_yolox(tmp_path), "--backend", "cpu"]
    done = ended(TWICE, name, *(flags if name == "run" else ["--root", tmp_path]))
    assert done.returncode == 0, done.stderr
