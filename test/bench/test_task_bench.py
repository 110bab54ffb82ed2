"""The benchmark of models that give more than boxes, or none."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest

from amr_trt.cli.main import main
from support.tasks import depth_model, shapes_model


@pytest.mark.parametrize(
    ("make", "messages", "objects"),
    [(shapes_model, "detections instances", 2), (depth_model, "depth_map", 0)],
)
def test_any_task_is_timed_against_its_own_engine(tmp_path, capsys, make, messages, objects):
    cv2.imwrite(picture := str(tmp_path / "a.png"), np.full((64, 96, 3), 99, np.uint8))
    words = ["bench", "--model", make(tmp_path), "--backend", "cpu", "--images", picture, "--json"]
    words += "--size", "96x64", "--frames", "8", "--rate", "500"
    assert main([*words, "--parts", "topics"]) == 2
    assert "`--parts topics` times a model that gives boxes" in capsys.readouterr().err
    command = [sys.executable, "-m", "amr_trt", *words, "--parts", "process"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert report["ratios"]["slot_p50_over_floor"] > 0 and "usual" not in report["paths"]
    settings = report["settings"]
    assert (settings["messages"], settings["detections_per_frame"]) == (messages, objects)
