"""Lidars in a replay: choosing them, golden runs, faults, and points over the picture."""

import json
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import yaml

from replay.drives import CAMERA, DEPTH, IMAGE, PALLET, entries, shots, transforms
from support.bags import START_NS, TYPES, Entry, write_bag
from support.lidars import Lidar
from support.scenes import Thing

TOP, LOW = Lidar(columns=360), Lidar((0,), (0.1, 0, 0.2), columns=720, frame_id="laser")
BEHIND, WALL = Thing(-2, 0, None, 0.6, 1, 0.6), Thing(9, 0, None, 30, 6, 1)
ON = "--lidar", "--detections-3d", "--obstacles"


def lidar_bag(
    path, lidars=(("/points", TOP),), more=(BEHIND,), kind="mcap", edit=None, frames=12, gone=()
):
    """The usual drive with no depth. Each sweep is recorded once it has ended."""
    found = [entry for entry in entries(shots(frames)) if entry.topic != DEPTH]
    gone_ns = [START_NS + number * 10**8 for number in gone]
    found = [entry for entry in found if entry.topic != IMAGE or entry.logged_ns not in gone_ns]
    for topic, lidar in lidars:
        found.append(Entry("/tf_static", START_NS, transforms(lidar.mount, 0)))
        for number in sorted({*range(frames - 1)} - {*gone}):
            time_s, stamp_ns = number / 10, START_NS + number * 10**8
            things = [Thing(4.5 - time_s, 0.6), PALLET, WALL, *more]
            turn = lidar.render(things, (time_s / 2, 0, 0), stamp_ns, (0.5, 0))
            message = TYPES.deserialize_cdr(turn.message(), turn.type)
            if message := edit(number, message) if edit else message:
                found.append(Entry(topic, stamp_ns + 10**8, message))
    return write_bag(path, sorted(found, key=lambda entry: entry.logged_ns), kind)


def lidars_of(drive, out):
    return json.loads((drive.folder / out / "run.json").read_text())["lidars"]


def config_of(drive, keys):
    (path := drive.folder / "robot.yaml").write_text(yaml.dump({"/**": {"ros__parameters": keys}}))
    return "--config", path


def person_in(line):
    return next(found for found in line["detections"] if found["label"] == "person")


@pytest.mark.parametrize(("lidar", "kind"), [(TOP, "mcap"), (LOW, "ros1")])
def test_the_only_lidar_places_a_person_though_the_pitch_is_wrong(drive, lidar, kind):
    bag = lidar_bag(
        drive.folder / "bag", [("/sweeps", lidar), ("/lidar/obstacles", TOP)], kind=kind
    )
    pose = "--camera-xyz-m", *CAMERA.xyz_m, "--camera-rpy-deg", 0, CAMERA.rpy_deg[1] + 2, 0
    code, figures = drive("out", *ON, *pose, input=bag)
    assert (code, lidars_of(drive, "out"), figures.get("problems")) == (0, ["/sweeps"], None)
    for number, line in enumerate(drive.lines("out")[:11]):
        assert person_in(line)["placed_by"] == "lidar"
        assert person_in(line)["centre_m"][0] == pytest.approx(4.5 - number / 10, abs=0.2)


def test_each_frame_of_a_thinned_incident_gets_its_own_cloud(drive, monkeypatch):
    setups = [SimpleNamespace(thinned_s=0.7)]
    monkeypatch.setattr("amr_trt.replay.scene.feed.read_setups", lambda path: setups)
    drive("out", *ON, input=lidar_bag(drive.folder / "bag", gone=[*range(2, 9), 10, 11]))
    assert [person_in(line)["placed_by"] for line in drive.lines("out")] == ["lidar"] * 3


def test_a_golden_run_notices_what_only_the_lidar_saw(drive):
    drive.golden(*ON, input=(bag := lidar_bag(drive.folder / "bag")))
    assert drive.against(*ON, input=bag)[0] == 0
    code, figures = drive.against(*ON, input=lidar_bag(drive.folder / "emptier", more=()))
    assert code == 1 and "`lidar` grew where the golden run saw" in figures["reasons"][0]
    assert " m behind and " in figures["reasons"][0]
    code, figures = drive.against(*ON[1:], input=bag)
    assert code == 1 and "the lidar" in " ".join(figures["reasons"])


def test_several_are_named_by_a_flag_or_by_the_robots_config(drive):
    bag = lidar_bag(drive.folder / "bag", [("/points", TOP), ("/scan", LOW)])
    code, said = drive("out", *ON, input=bag)
    assert code == 2 and "/points, /scan" in said
    assert drive("a", *ON, "--lidar-topic", "scan,/points", input=bag)[0] == 0
    own = {"lidars": ["low", "top"], "top": {"lidar_topic": "/points"}, "obstacles": True}
    flags = *config_of(drive, own), "--remap", "low/lidar:=/scan", "--detections-3d"
    assert drive("b", *flags, input=bag)[0] == 0
    assert lidars_of(drive, "a") == lidars_of(drive, "b") == ["/scan", "/points"]
    assert drive.lines("a") == drive.lines("b")


def test_a_lidar_that_is_chosen_keeps_its_own_settings(drive):
    bag = lidar_bag(drive.folder / "bag", [("/points", TOP), ("/scan", LOW)], frames=8)
    own = {"lidars": ["low", "top"], "low.lidar_topic": "/scan", "top.lidar_topic": "/points"}
    own |= {"low.lidar_xyz_m": [*LOW.xyz_m], "top.lidar_xyz_m": [*TOP.xyz_m], "obstacles": True}
    drive.golden(*(config := config_of(drive, own)), input=bag)
    code, figures = drive.against(*config, "--lidar-topic", "points,", input=bag)
    assert figures["differences"]["lidars"] == {"golden": ["/scan", "/points"], "now": ["/points"]}
    poses = figures["differences"]["scene.lidar_xyz_m"]
    assert poses["now"] == [*TOP.xyz_m] and len(poses["golden"]) == 2
    code, said = drive.against(*config, "--lidar-topic", "/other", input=bag)
    assert code == 2 and "--remap ITS_TOPIC:=/other" in said


def test_a_camera_that_only_tracks_needs_no_pose_and_our_outputs_are_no_sensors(drive):
    _, image, *_ = entries(shots(1))
    found = [image._replace(topic=topic) for topic in (IMAGE, "/overlay", "/instances")]
    scan = TYPES.deserialize_cdr(
        (turn := LOW.render([WALL], stamp_ns=START_NS)).message(), turn.type
    )
    found[:0] = [Entry(topic, START_NS, scan) for topic in ("/scan", "/front/floor_scan")]
    own = {"track": True, "lidar": True, "lidar_xyz_m": [*LOW.xyz_m]}
    code, figures = drive(
        "out", *config_of(drive, own), input=write_bag(drive.folder / "bag", found)
    )
    assert (code, figures.get("problems"), lidars_of(drive, "out")) == (0, None, ["/scan"])


def test_a_note_counts_the_frames_that_had_no_sweep(drive):
    bag = lidar_bag(drive.folder / "bag", edit=lambda n, cloud: cloud if n < 5 else None, frames=8)
    (note,) = drive("out", *ON, input=bag)[1]["notes"]
    ranged = [person_in(line)["placed_by"] == "lidar" for line in drive.lines("out")]
    assert note.startswith(f"In {ranged.count(False)} frames: No lidar has a usable sweep")


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda n, cloud: replace(cloud, data=cloud.data[:-9]) if n == 5 else cloud, "On /points"),
        (lambda n, cloud: cloud if n < 3 else None, "No sweep of /points"),
        (lambda n, cloud: replace(cloud, header=replace(cloud.header, frame_id="x")), "no pose"),
    ],
)
def test_a_lidar_that_fails_is_a_problem_of_the_run(drive, edit, said):
    bag = lidar_bag(drive.folder / "bag", edit=edit)
    figures = drive("out", *ON, "--lidar-timeout-s", 0.3, input=bag)[1]
    assert said in figures["problems"]["causes"][0]["reason"]


def test_points_are_drawn_on_what_they_hit(drive):
    bag = lidar_bag(drive.folder / "bag", [("/points", replace(TOP, reach_m=8))])
    assert drive("out", "--lidar", "--draw-lidar", "--video", "--score", 1, input=bag)[0] == 0
    video, shot = cv2.VideoCapture(str(drive.folder / "out/annotated.mp4")), [*shots(6)][-1]
    drawn = [video.read()[1] for _ in range(6)][-1]
    dotted = cv2.absdiff(drawn, shot.picture).max(2) > 110
    things = cv2.dilate(np.uint8(shot.shown >= 0), np.ones((7, 7), np.uint8))
    assert dotted[shot.shown == 0].mean() > 0.2 and things[dotted].mean() > 0.95


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (ON, "holds no PointCloud2 or LaserScan"),
        (["--lidar"], "nothing uses it"),
        (["--draw-lidar"], "`lidar` is off"),
        (["--lidar", "--draw-lidar", "--mask-people"], "Keep one"),
    ],
)
def test_what_cannot_work_is_refused(drive, flags, said):
    code, error = drive("out", *flags)
    assert code == 2 and said in error
