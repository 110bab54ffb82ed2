"""That the benchmark runs and counts rightly. Nothing here asserts a speed."""

import json
import subprocess
import sys

import cv2
import pytest

from amr_trt.bench.agreement import Disagreement, check_agreement
from amr_trt.bench.report import PATHS
from amr_trt.bench.timing import Run
from amr_trt.power.sysfs import Rails
from support.models import LEVEL


def test_the_whole_benchmark(backend, yolox, shared, tmp_path):
    command = [sys.executable, "-m", "amr_trt", "bench", "--model", yolox, "--backend", backend]
    command += ["--images", shared / "coco/images", "--size", "640x360", "--out", tmp_path]
    command += ["--optimization-level", LEVEL, "--frames", 8, "--soak", 8, "--cameras", 1]
    done = subprocess.run([*map(str, command), "--beside", yolox], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "bench.json").read_text())
    assert set(report["paths"]) == set(PATHS) and all(t in done.stdout for t in PATHS.values())
    assert all(0 < f["p50_ms"] <= f["p99_ms"] <= f["max_ms"] for f in report["paths"].values())
    assert len(report["ratios"]) == 9 and report["settings"]["detections_per_frame"] > 1
    assert report["hardware"]["backend"] == backend and report["format_version"] == 1
    assert cv2.imread(str(tmp_path / "bench.png")).std() > 10


def test_a_run_that_is_cut_short_keeps_what_it_measured(yolox, shared, tmp_path):
    command = [sys.executable, "-m", "amr_trt", "bench", "--model", yolox, "--backend", "cpu"]
    command += ["--images", shared / "coco/images", "--size", "640x360", "--out", tmp_path]
    command += ["--frames", 8, "--soak", 10**6, "--parts"]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        assert any("for memory" in line for line in process.stderr)
        process.terminate()
    report = json.loads((tmp_path / "bench.json").read_text())
    assert process.returncode == 130 and not report["complete"] and report["paths"]["floor"]


def test_the_demo_prints_and_draws(yolox, tmp_path, monkeypatch):
    pytest.importorskip("skimage")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "amr_trt.bench.demo", "--model", yolox]
    done = subprocess.run([*command, "--out", tmp_path / "a.jpg"], capture_output=True, text=True)
    assert done.returncode == 0 and "person" in done.stdout and "cup" in done.stdout, done.stderr
    assert cv2.imread(str(tmp_path / "a.jpg")).shape[0] == 400


def test_latency_counts_from_when_a_frame_was_due():
    with Run(4, 100).measuring() as run:
        due = [run.due(number) for number in range(4)]
        run.done_ns[:] = due[0] + 1_000_000, 0, due[2] + 25_000_000, due[3] + 3_000_000
    figures = run.figures()
    assert due[3] - due[0] == 30_000_000
    assert (figures.drops, figures.p50_ms, figures.max_ms) == (1, 3, 25)


@pytest.mark.parametrize(
    "other", [[], [("dog", 0.9, [0, 0, 10, 10])], [("cat", 0.9, [5, 0, 15, 10])]]
)
def test_paths_that_differ_are_not_timed(other):
    ours = [("cat", 0.9, [0, 0, 10, 10])]
    check_agreement("it", [ours], [[*ours, ("cat", 0.26, [50, 50, 60, 60])]], 0.25)
    with pytest.raises(Disagreement):
        check_agreement("it", [ours], [other], 0.25)


@pytest.mark.parametrize(
    ("rails", "watts"),
    [
        (["VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC"], 5),
        (["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"], 30),
        (["VDD_GPU_SOC"], None),
    ],
)
def test_a_jetsons_rails_add_up(tmp_path, rails, watts):
    (folder := tmp_path / "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon3").mkdir(parents=True)
    for channel, rail in enumerate(rails, 1):
        (folder / f"in{channel}_label").write_text(f"{rail}\n")
        (folder / f"in{channel}_input").write_text("5000\n")
        (folder / f"curr{channel}_input").write_text(f"{channel}000\n")
    assert Rails(tmp_path).watts() == watts
