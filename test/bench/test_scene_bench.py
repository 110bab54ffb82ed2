"""That `bench --scene` runs and counts rightly. Nothing here asserts a speed."""

import json
import subprocess
import sys

from amr_trt.bench.report import SCENE_PATHS
from support.detector import square_detector
from support.models import LEVEL, brightest_channel


def bench(backend, *arguments):
    command = [sys.executable, "-m", "amr_trt", "bench", "--backend", backend, "--frames", 8]
    command += ["--optimization-level", LEVEL, "--size", "640x360", *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def test_image_to_obstacle_and_a_segmentation_model_beside(backend, yolox, shared, tmp_path):
    floor = brightest_channel(tmp_path, heads={"colour": ["wall", "floor", "sky"]})
    models = ["--model", yolox, "--scene", floor, "--beside", floor]
    done = bench(backend, *models, "--images", shared / "coco/images", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "out/bench.json").read_text())
    assert all(title in done.stdout for title in SCENE_PATHS.values())
    for figures in (report["scene"][name] for name in SCENE_PATHS):
        assert figures["frames"] == 8 and 0 < figures["p50_ms"] <= figures["max_ms"]
    assert report["complete"] and "obstacle_less_hop_over_floor" in report["ratios"]
    assert report["beside"]["other_alone_hz"] > 0


def test_a_detector_is_no_floor_model(shared, tmp_path):
    model = square_detector(tmp_path)
    done = bench("cpu", "--model", model, "--scene", model, "--images", shared / "coco/images")
    assert done.returncode == 2 and "gives no masks" in done.stderr
