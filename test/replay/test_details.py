"""A replay stores instance masks, keypoints and depth, and fails when they change."""

import json

import cv2
import numpy as np
import pytest

from support.tasks import FIGURE, depth_model, figures_model, shapes_model

HIDDEN = FIGURE * (1, 1, 0.1)
CASES = {
    "mask": (shapes_model, {"radius": 13.2}, {"radius": 9}, "An instance mask changed"),
    "moved": (figures_model, {"figure": FIGURE + 0.01}, {"figure": FIGURE[:, [1, 0, 2]]}, "by "),
    "hidden": (figures_model, {"layout": "end_to_end"}, {"figure": HIDDEN}, "it came or went"),
    "relative": (depth_model, {"gain": 70}, {"gain": -10}, "The depth map changed"),
    "metric": (
        lambda at, **keys: depth_model(at, metric=True, **keys),
        *({"gain": 10.2}, {"gain": 11}, "The depth map changed"),
    ),
    "unit": (depth_model, {}, {"metric": True}, "relative depth"),
}


@pytest.fixture
def ramps(replays, tmp_path):
    replays.pictures = tmp_path / "ramps"
    replays.pictures.mkdir()
    for number in range(2):
        cv2.imwrite(
            str(replays.pictures / f"{number}.png"), np.uint8(np.indices((128, 192))[number])
        )
    return replays


@pytest.mark.parametrize(("make", "close", "off", "reason"), CASES.values(), ids=CASES)
def test_rounding_passes_and_a_change_fails(ramps, tmp_path, make, close, off, reason):
    ramps.model = make(tmp_path / "old")
    ramps.golden()
    ramps.model = make(tmp_path / "close", **close)
    assert ramps.against()[0] == 0
    ramps.model = make(tmp_path / "off", **off)
    code, figures = ramps.against("--video", "--mcap")
    assert code == 1 and reason in json.dumps(figures)


def test_a_frame_with_no_object_lacks_no_mask_and_damage_is_named(ramps, tmp_path):
    ramps.model = shapes_model(tmp_path)
    ramps.golden()
    assert "instance masks" not in json.dumps(ramps.against("--score", 0.95)[1])
    ramps.edit_golden(lambda lines: lines[1]["detections"][0].update(mask="AAAA"))
    code, error = ramps.against()
    assert code == 2 and "line 2" in error
