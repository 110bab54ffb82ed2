"""Flicker and noise excuse what they cause, and no more."""

from dataclasses import replace

import numpy as np
import pytest

from amr_trt.replay.golden import StoredFrame
from amr_trt.replay.scene.comparison import Moment, SceneCheck
from replay import drives
from support.bags import START_NS, write_bag
from support.scenes import Thing

FAR_BOX = [150, 30, 155, 42]
ON_THE_THRESHOLD = 0.253  # Rounding may take such a box out of every frame.


def faint(label, box):
    def edit(lines):
        for line in lines:
            line["detections"].append({"label": label, "score": ON_THE_THRESHOLD, "box": box})

    return edit


def still(drive, name, *things):
    shot = drives.CAMERA.render(things)
    shots = (replace(shot, stamp_ns=START_NS + n * drives.PERIOD_NS) for n in range(10))
    return write_bag(drive.folder / name, drives.entries(shots))


def rescore(lines, label, score):
    for detection in (d for line in lines for d in line["detections"] if d["label"] == label):
        detection["score"] = score


def test_flicker_elsewhere_does_not_excuse_a_lost_obstacle(drive):
    drive.golden("--obstacles")
    drive.edit_golden(faint("person", FAR_BOX))
    assert drive.against("--obstacles")[0] == 0
    code, figures = drive.against("--obstacles", "--obstacle-classes", "person")
    assert code == 1 and "`obstacles` grew" in figures["reasons"][0]


@pytest.mark.parametrize("range_m", [1.2, 2.5], ids=["cut", "whole"])
def test_a_flickering_person_takes_marks_rays_and_limit_along(drive, range_m):
    flags = "--obstacles", "--speed-limit", "--people-recover-s", 0.2
    drive.golden(*flags, input=still(drive, "with", Thing(range_m, 0.3), drives.PALLET))
    without = still(drive, "without", drives.PALLET)
    reasons = "\n".join(drive.against(*flags, input=without)[1]["reasons"])
    assert "`obstacles` grew" in reasons and "speed limit is higher" in reasons
    assert ("can see changed" in reasons) == (range_m < 2)
    drive.edit_golden(lambda lines: rescore(lines, "person", ON_THE_THRESHOLD))
    assert drive.against(*flags, input=without)[1]["reasons"] == []
    bolder = drive.against(*flags, "--people-min-percent", 90, input=without)[1]
    assert "speed limit is higher" in bolder["reasons"][0]


def test_a_limit_that_falls_a_long_way_fails(drive):
    flags = "--speed-limit", "--people-recover-s", 0.2
    bag = still(drive, "with", Thing(3.5, 0.3), drives.PALLET)
    drive.golden(*flags, input=bag)
    assert drive.against(*flags, "--people-far-m", 4.3, input=bag)[0] == 0
    timid = *flags, "--people-far-m", 20
    code, figures = drive.against(*timid, input=bag)
    assert code == 1 and "speed limit is lower" in figures["reasons"][0]
    assert drive.against(*timid, "--max-speed-fall", 100, input=bag)[0] == 0


def test_a_person_who_flickers_into_view_excuses_a_lower_limit(drive):
    flags = "--speed-limit", "--people-recover-s", 0.2
    drive.golden(*flags, input=still(drive, "without", drives.PALLET))
    bag = still(drive, "with", Thing(2.0, 0.3), drives.PALLET)
    assert "speed limit is lower" in drive.against(*flags, input=bag)[1]["reasons"][-1]
    faint = "--score-margin", 1, "--max-one-way", 100
    assert drive.against(*flags, *faint, input=bag)[1]["reasons"] == []


@pytest.mark.parametrize("twin", [False, True], ids=["far away", "on the same person"])
def test_a_faint_box_does_not_excuse_the_limit_of_a_lost_person(drive, twin):
    flags = "--speed-limit", "--people-recover-s", 0.2
    drive.golden(*flags, input=still(drive, "with", Thing(2.5, 0.3), drives.PALLET))
    box = drive.lines("golden")[0]["detections"][0]["box"]
    drive.edit_golden(faint("person", box if twin else FAR_BOX))
    _, figures = drive.against(*flags, input=still(drive, "without", drives.PALLET))
    assert "speed limit is higher" in figures["reasons"][-1]


def test_a_sure_person_with_another_label_is_missing(drive):
    drive.golden()
    drive.edit_golden(lambda lines: lines[3]["detections"][1].update(label="person"))
    code, figures = drive.against("--max-relabelled", 10)
    assert code == 1 and "such as person (0.95)" in figures["reasons"][0]
    assert drive.against("--max-relabelled", 10, "--sure-score", 1)[0] == 0


def test_an_obstacle_that_vanishes_behind_a_nearer_one(drive):
    low, tall = Thing(2.2, 0, None, 1.5, 0.3, 0.2), Thing(4, 0, None, 0.5, 1.5, 0.3)
    flags = "--obstacles", "--depth", "--classes", "person"
    drive.golden(*flags, input=still(drive, "both", low, tall))
    code, figures = drive.against(*flags, input=still(drive, "one", low))
    assert code == 1 and "`obstacles` grew" in figures["reasons"][0]


@pytest.mark.parametrize(("pattern", "fails"), [([1, 1, 1, 1, 0], True), ([1, 1, 0, 0, 0], False)])
def test_one_good_frame_does_not_end_a_change(pattern, fails):
    check = SceneCheck()
    for number, amount in enumerate(np.r_[pattern * 10, [0] * 2000]):
        frame = StoredFrame.of({"source": "", "stamp_ns": number * 10**8, "detections": []})
        check.add(Moment(number, frame, frame, None), amount)
    assert check.fails(5) == fails
