import json

import cv2
import numpy as np
import pytest

from amr_trt.cli.main import main
from amr_trt.optimize.quantize.samples import split
from support.bags import cut, image_entries, write_bag
from support.cpu_trials import OnCpu
from support.detector import square_detector, square_pictures
from support.pipelines import config


@pytest.fixture
def bag(tmp_path):
    """Two cameras, without stamps."""
    folder, _ = square_pictures(tmp_path)
    pictures = [cv2.imread(str(folder / f"{number}.png")) for number in range(40)]
    front = image_entries(pictures, "/front", stamps_ns=[0] * 40)
    return write_bag(tmp_path / "bag", [*front, *image_entries(pictures[:2], "/rear")])


def test_quantize_and_compare_take_a_bag(bag, tmp_path, capsys):
    def run(*words):
        code = main([*map(str, words), "--json"])
        printed, errors = capsys.readouterr()
        return json.loads(printed) if code != 2 else errors

    model, data = square_detector(tmp_path), ("--data", bag, "--topic", "/front")
    usual = "quantize", "--model", model, "--overwrite", "--out", tmp_path / "int8"
    assert "--topic" in run(*usual, "--data", bag)
    assert "--coco" in run(*usual, *data, "--coco", tmp_path / "labels.json")
    from_folder, from_bag = run(*usual, "--data", tmp_path / "pictures"), run(*usual, *data)
    assert from_bag["accuracy"] == from_folder["accuracy"] and from_bag["topic"] == "/front"
    usual = "compare", "--model", tmp_path / "int8/model.yaml", "--reference", model
    assert run(*usual, "--backend", "cpu", *data)["detections"]["same"] == 160
    cut(bag)
    assert main([*map(str, (*usual, "--backend", "cpu", "--data", bag))]) == 0
    assert "was cut off" in capsys.readouterr().err


def test_tune_judges_by_the_same_frames_as_from_a_folder(bag, tmp_path):
    settings = config(square_detector(tmp_path))
    found = OnCpu(settings, bag, 5, "/front").measure({})["found"]
    assert len(found) == 5
    assert found == OnCpu(settings, tmp_path / "pictures", 5).measure({})["found"]


@pytest.mark.parametrize("jump_s", [-1000, 10**9])
def test_a_clock_jump_does_not_bring_the_halves_together(jump_s):
    stamps_ns = [n * 10**8 + (n > 99) * jump_s * 10**9 for n in range(400)]
    assert "20 frames apart" in split(np.zeros((400, 256), np.float32), stamps_ns, 400).method
