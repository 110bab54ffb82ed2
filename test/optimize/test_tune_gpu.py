"""A real tuning, from a kill to the nodes."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest

from amr_trt.model.load import load_model
from amr_trt.pipeline.backends import open_backend
from amr_trt.pipeline.serial import SerialPipeline
from support.models import manifest
from support.networks import CHAIN_SCORE, chain
from support.pipelines import config, eventually, frame
from support.tuning import alive, descendants

pytestmark = pytest.mark.gpu
GREY = np.full((128, 128, 3), 100, np.uint8)
LEVEL = 2  # Level 0 times nothing, and may keep the fragile layers in FP32 unasked.
WINNER = "-precision=fp16 -fp32_layers=fragile*"


def test_tune_rejects_survives_a_kill_resumes_and_the_nodes_use_the_winner(tmp_path, monkeypatch):
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path))
    model = manifest(chain(tmp_path, side=128, channels=128, plain=12, fragile=True))
    (data := tmp_path / "data").mkdir()
    for index in range(24):
        cv2.imwrite(str(data / f"{index}.png"), GREY + index)
    program = [sys.executable, "-m", "amr_trt"]
    flags = ["--model", model, "--optimization-level", str(LEVEL)]
    command = [*program, "tune", *flags, "--precision", "fp32", "--data", str(data)]
    command.append("--routes=-precision=fp16 -fp32_layers=[|fragile*]")

    def logged():
        return "".join(path.read_text() for path in tmp_path.glob("tuned/*.jsonl"))

    def building_the_last():
        assert tuner.poll() is None
        children = descendants(tuner.pid) if '"-precision=fp16"' in logged() else []
        return children if len(children) > 1 else None

    # The second route's plan builds beside the first, only to shorten the test.
    with subprocess.Popen([*program, "build", *flags]), subprocess.Popen(command) as tuner:
        try:
            children = eventually(building_the_last, 900)
        finally:
            tuner.kill()
    eventually(lambda: not any(map(alive, children)))
    before = logged()
    assert '"step": "' + WINNER not in before

    resumed = subprocess.run([*command, "--continue", "--json"], stdout=subprocess.PIPE, check=True)
    report = json.loads(resumed.stdout)
    print(json.dumps(report, indent=1))
    assert [row["verdict"] for row in report["routes"]] == ["accurate", "inaccurate", "accurate"]
    assert logged().startswith(before) and logged().count("\n") == before.count("\n") + 2
    assert report["winner"] == WINNER
    assert report["winner_ms"] + report["noise_ms"] < report["default_ms"]

    settings = replace(config(model, "tensorrt", precision="fp32"), optimization_level=LEVEL)
    with SerialPipeline(settings) as pipeline:
        (result,) = pipeline.process([frame(GREY)])
        assert pipeline.describe()["tuned"] == {"chain": WINNER}
    assert result.detections.rows[:, 4].tolist() == pytest.approx([CHAIN_SCORE], abs=0.02)
    with closing(open_backend(settings)) as gpu:
        retrained = gpu.plan(replace(load_model(model), graph_sha256="0" * 64), "fp32")
    assert not retrained.route and "the model changed" in retrained.warning
