"""Tracks, masks, free space and 3D against a golden run."""

import json
from dataclasses import replace

import numpy as np
import pytest
import yaml

from amr_trt.core.results import Mask
from amr_trt.replay.scene.measures import IdPair, Switches
from amr_trt.replay.suite import read_jobs
from amr_trt.replay.workers import fingerprint
from amr_trt.tasks.segmentation.comparison import mask_change
from replay.drives import CAMERA, DEPTH, PALLET, PERIOD_NS, entries, floor_model
from support.bags import START_NS, write_bag
from support.scenes import FLAT, Thing, step_down


def said(outcome):
    code, figures = outcome
    assert code == 1, figures
    return "\n".join(figures["reasons"]), figures["causes"]


def depth_changed(change):
    def edit(entry):
        if entry.topic != DEPTH:
            return entry
        values = np.uint16(change(entry.message.data.view(np.uint16)))
        return entry._replace(message=replace(entry.message, data=values.view(np.uint8)))

    return edit


def test_the_same_scene_passes_with_noise_or_another_encoding(drive):
    drive.golden(*drive.all)
    noise = np.random.default_rng(0)
    noisy = drive.bag("noisy", depth_changed(lambda mm: mm * noise.normal(1, 0.005, mm.shape)))
    for bag in (noisy, drive.bag("metres", encoding="32FC1")):
        code, figures = drive.against(*drive.all, input=bag)
        assert (code, figures["reasons"], figures["notes"]) == (0, [], [])
        assert len(figures["scene"]) == 15
        assert all(check["frames"] == 16 for check in figures["scene"].values())


def low_box_drive(drive, name, floor=FLAT):
    """The box passes below the view."""
    things = [Thing(1.9, 0, None, 0.5, 0.2, 0.3), PALLET]
    shots = (
        CAMERA.render(things, (n / 12, 0, 0), START_NS + n * PERIOD_NS, floor) for n in range(20)
    )
    return write_bag(drive.folder / name, entries(shots))


def test_an_obstacle_that_is_no_longer_remembered(drive):
    flags, bag = ("--obstacles", "--depth"), low_box_drive(drive, "box")
    drive.golden(*flags, input=bag)
    reasons, causes = said(drive.against(*flags, "--memory-m", 0, input=bag))
    assert reasons.startswith("Obstacles that the golden run remembered are forgotten")
    assert "`scene.memory_m`" in causes[0]


def test_a_golden_run_from_before_the_memory_opens_and_a_difference_is_laid_to_that(drive):
    def as_before(lines):
        for line in lines:
            del line["obstacles"]["recalls"]

    flags, bag = ("--obstacles", "--depth", "--memory-m"), low_box_drive(drive, "box")
    about = drive.golden(*flags, 0, input=bag) / "run.json"
    run = json.loads(about.read_text())
    del run["scene_rules"], run["scene"]["memory_m"]
    about.write_text(json.dumps(run))
    drive.edit_golden(as_before)
    code, figures = drive.against(*flags, 10, input=bag)
    assert code == 0 and "from before amr_trt remembered obstacles" in figures["notes"][0]
    edge = low_box_drive(drive, "edge", step_down(3, 0.5))
    _, causes = said(drive.against(*flags, 10, input=edge))
    assert "from before amr_trt remembered obstacles" in causes[0]
    drive.golden(*flags, 10, "--overwrite", input=bag)
    assert "from before" not in str(drive.against(input=bag))  # This run has no scene at all.


def test_a_failed_floor_model_costs_only_its_own_outputs(drive):
    broken = floor_model(drive.folder, "broken", blue_is_floor=np.nan)
    code, figures = drive("out", "--obstacles", "--floor-model", broken)
    assert code == 1 and "The floor model gave no result" in figures["reasons"][0]
    assert len(drive.lines("out")) == 16
    assert all("obstacles" in line and "scan" not in line for line in drive.lines("out"))


def test_a_floor_model_that_overlooks_a_pallet(drive):
    drive.golden(*drive.all)
    blind = floor_model(drive.folder, "blind", blue_is_floor=True)
    reasons, causes = said(drive.against(*drive.all, "--floor-model", blind))
    assert "mostly from other to floor" in reasons and "obstacles" not in reasons
    assert "Free space in `scan` grew where the golden run saw an obstacle, in 16 of 16" in reasons
    assert causes[0].startswith("The floor model changed: it was floor")


def test_a_camera_that_tf_has_tilted(drive):
    drive.golden(*drive.all)
    tilted = drive.bag("tilted", camera=replace(CAMERA, rpy_deg=(0, 19, 0)))
    reasons, causes = said(drive.against(*drive.all, input=tilted))
    assert "Free space in `scan` shrank" in reasons and "3D positions moved" in reasons
    assert causes == [
        "The camera's pose changed: `camera.rpy_deg` was [0.0, 15.0, 0.0], and is [0.0, 19.0, 0.0]."
    ]


def test_depth_that_reads_too_far(drive):
    drive.golden(*drive.all)
    reasons, _ = said(
        drive.against(*drive.all, input=drive.bag("all", depth_changed(lambda mm: mm * 1.4)))
    )
    assert "The floor in depth is 1.4 times as far" in reasons
    floor = CAMERA.render([]).depth().values.ravel()
    far = drive.bag("far", depth_changed(lambda mm: np.where(mm == floor, mm, mm * 1.4)))
    reasons, causes = said(drive.against(*drive.all, input=far))
    for words in ("3D positions moved", "Velocities changed", "The speed limit is higher"):
        assert words in reasons
    assert "`obstacles` grew" in reasons and "scan" not in reasons
    assert "look at the recording" in causes[0]


@pytest.mark.parametrize(("more_m", "code"), [(0.3, 0), (0.7, 1)])
def test_a_box_that_shrank_about_its_centre(drive, more_m, code):
    def widen(lines):
        for detection in (d for line in lines for d in line["detections"]):
            detection["size_m"][1] += more_m

    drive.golden("--detections-3d")
    drive.edit_golden(widen)
    found, figures = drive.against("--detections-3d")
    assert found == code and len(figures["reasons"]) == code
    assert all(reason.startswith("3D sizes changed") for reason in figures["reasons"])


def test_velocities_that_became_unknown(drive):
    def every_other(entry):
        """A velocity starts again whenever depth and foot points change places."""
        if entry.topic == DEPTH and entry.logged_ns // PERIOD_NS % 2:
            return depth_changed(np.zeros_like)(entry)
        return entry

    drive.golden(*(flags := ("--track", "--depth", "--detections-3d", "--max-shift-m", 1)))
    reasons, _ = said(drive.against(*flags, input=drive.bag("holes", every_other)))
    assert "boxes that had a velocity have none now" in reasons


def test_a_scan_that_was_unknown_and_is_now_free(drive):
    flags = "--floor-model", drive.floor, "--end", 0.3
    drive.golden(*flags, "--ignore-polygons", "0,0.3 0.15,0.3 0.15,1 0,1")
    reasons, causes = said(drive.against(*flags))
    assert "What `scan` can see changed" in reasons and " 0° became unknown" in reasons
    assert "`scene.ignore_polygons`" in causes[0]


def test_a_higher_speed_limit_fails_and_a_somewhat_lower_one_passes(drive):
    drive.golden(*drive.all)
    assert drive.against(*drive.all, "--people-far-m", 6)[0] == 0
    bolder = *drive.all, "--people-far-m", 2.5
    reasons, causes = said(drive.against(*bolder))
    assert reasons.startswith("The speed limit is higher") and "with a person at" in reasons
    assert causes == ["A setting of the scene changed: `scene.people_far_m` was 4.0, and is 2.5."]
    assert drive.against(*bolder, "--max-speed-rise", 60)[0] == 0
    assert "is higher" in said(drive.against(*drive.all, "--people-min-percent", 22))[0]


def test_a_run_with_tracks_never_lacks_them_for_want_of_boxes(drive):
    drive.golden("--track", "--score", 1)
    assert "track IDs" not in str(drive.against("--track", "--score", 1)[1]["notes"])
    drive.golden("--track", "--overwrite")
    assert "track IDs" not in str(drive.against("--track", "--score", 1)[1]["notes"])
    drive.golden("--overwrite")
    assert "lacks them: track IDs" in str(drive.against("--track")[1]["notes"])


def test_outputs_that_only_one_run_has(drive):
    drive.golden(*drive.all)
    reasons, causes = said(drive.against())
    for words in ("3D boxes (16 frames)", "obstacles", "the scan", "the speed limit", "track IDs"):
        assert words in reasons
    assert "`scene.track` was true, and is false" in " ".join(causes)
    drive.golden("--overwrite")
    code, figures = drive.against(*drive.all)
    assert code == 0 and figures["notes"][0].startswith("Not checked where the golden run lacks")


def test_predicted_frames_lack_nothing(drive):
    drive.golden(*drive.all)
    code, figures = drive.against(*drive.all, "--infer-every", 2, "--min-iou", 0.6)
    assert (code, figures["reasons"]) == (0, [])
    assert figures["scene"]["3D positions moved"]["frames"] == 8
    _, causes = said(drive.against(*drive.all, "--infer-every", 2, "--min-iou", 0.99))
    assert causes[0].startswith("Temporal reuse changed")


def test_masks_alone_are_something_to_compare(drive):
    drive.golden("--model", drive.floor)
    assert drive.against("--model", drive.floor)[0] == 0
    blind = floor_model(drive.folder, "blind", blue_is_floor=True)
    assert "The mask `output` changed" in said(drive.against("--model", blind))[0]


def test_a_thin_class_may_waver_but_not_vanish():
    lane, labels = np.zeros((100, 100), np.uint8), ("road", "lane")
    lane[50] = 1
    shorter = lane * (np.arange(100) < 70).astype(np.uint8)

    def change(classes, names):
        return mask_change(Mask("", labels, lane), Mask("", names, classes), 2)

    assert change(shorter, labels) == (0, "")
    assert change(1 - lane, labels[::-1]) == (0, "")
    assert change(lane * 0, labels) == (1, "100% of lane became road")


def test_ids_may_be_other_numbers_but_may_not_switch(drive):
    drive.golden("--track")

    def renumber(lines):
        for detection in (d for line in lines for d in line["detections"]):
            detection["id"] += 40

    drive.edit_golden(renumber)
    assert drive.against("--track")[0] == 0

    def slower(entry):
        stamp = getattr(entry.message, "header", None) and entry.message.header.stamp
        if stamp and stamp.sec % 2:
            stamp.sec += 1
        return entry

    bag = drive.bag("paused", slower)
    drive.golden("--track", "--overwrite", input=bag)
    reasons, causes = said(drive.against("--track", "--track-keep-s", 0.5, input=bag))
    assert reasons.startswith("More ID switches: 2 that the golden run lacks, against 0")
    assert "`scene.track_keep_s`" in causes[0]


@pytest.mark.parametrize("side", [0, 1])
def test_a_swap_is_blamed_on_the_run_whose_tracks_jump(side):
    switches, boxes = Switches(), ([0, 0, 9, 9], [50, 0, 59, 9])
    for swapped in (False, True, True):
        ids = [[n, n] for n in (1, 2)]
        ids[0][side], ids[1][side] = (2, 1) if swapped else (1, 2)
        switches.add([IdPair(tuple(i), box) for i, box in zip(ids, boxes, strict=True)])
    assert (switches.counts[side], switches.counts[1 - side]) == (2, 0)


@pytest.mark.parametrize(
    "damage",
    [{"masks": {"output": "AAAA"}}, {"masks": 3}, {"scan": {"ranges_cm": "é"}}, {"grid": None}],
)
def test_a_damaged_golden_scene_is_named(drive, damage):
    drive.golden("--floor-model", drive.floor, "--end", 0.3)
    drive.edit_golden(lambda lines: lines[1].update(damage))
    code, error = drive.against("--floor-model", drive.floor, "--end", 0.3)
    assert code == 2 and "line 2" in error


def test_a_suite_takes_the_settings_and_minds_their_files(drive):
    file, out = drive.folder / "suite.yaml", drive.folder / "results"
    bag = {"bag": "drive", "golden": "golden", "floor_model": "floor.yaml", "end": 0.5}
    defaults = {"model": "colours.yaml", "backend": "cpu", "track": True, "obstacles": True}
    file.write_text(yaml.safe_dump({"version": 1, "defaults": defaults, "bags": [bag]}))
    drive.golden("--track", "--obstacles", "--floor-model", drive.floor, "--end", 0.5)
    assert drive.command("suite", file, "--out", out)[0] == 0
    resume = "suite", file, "--out", out, "--resume", "--json"
    assert json.loads(drive.command(*resume)[1])["bags"]["drive"]["skipped"]

    (job,), run = read_jobs(file, {}), json.loads((out / "drive/run.json").read_text())
    untuned = fingerprint(job, out / "drive", run)
    run["floor_model"]["tuned"] = "-aux_streams=0"
    assert fingerprint(job, out / "drive", run) != untuned

    floor_model(drive.folder, blue_is_floor=True)
    code, printed, _ = drive.command(*resume)
    assert code == 1 and "floor model" in json.loads(printed)["bags"]["drive"]["causes"][0]

    file.write_text(yaml.safe_dump({"version": 1, "bags": [{**bag, "infer_every": 2}]}))
    code, _, error = drive.command("suite", file)
    assert code == 2 and "bag 1: Temporal reuse" in error
