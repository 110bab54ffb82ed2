"""Tracks, masks, free space and 3D in a replay's results."""

import json
import struct
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml
from mcap.reader import make_reader

from amr_trt.replay.scene.stored import StoredScene
from amr_trt.sources.bags.message import standard_types
from amr_trt.sources.bags.writer import definition
from amr_trt.tasks.boxes.messages import DETECTIONS
from replay.drives import CAMERA, DEPTH, FRAMES, IMAGE, INFO, PALLET, entries, shots
from support.bags import START_NS, Entry, make, write_bag

POSE = "--camera-xyz-m", *CAMERA.xyz_m, "--camera-rpy-deg", *CAMERA.rpy_deg


def without(*topics, frames=range(FRAMES)):
    def change(entry):
        lost = entry.topic in topics and (entry.logged_ns - START_NS) // 10**8 in frames
        return None if lost else entry

    return change


def edited(topic, **fields):
    def change(entry):
        own = entry.topic == topic
        return entry._replace(message=replace(entry.message, **fields)) if own else entry

    return change


def test_track_fills_the_ids_and_changes_nothing_else(drive):
    assert drive("plain")[0] == 0
    code, figures = drive("tracked", "--track", "--mcap", "--video")
    assert (code, figures["tracks"]) == (0, 2)
    lines = drive.lines("tracked")
    ids = {(d["label"], d["id"]) for line in lines for d in line["detections"]}
    assert ids == {("person", 1), ("pallet", 2)}
    for line in lines:
        line["detections"] = [{**detection, "id": None} for detection in line["detections"]]
    assert lines == drive.lines("plain")

    definition(DETECTIONS)
    with (drive.folder / "tracked/detections.mcap").open("rb") as file:
        *_, (_, _, last) = make_reader(file).iter_messages()
    message = standard_types().deserialize_cdr(last.data, DETECTIONS)
    assert [detection.id for detection in message.detections] == ["1", "2"]


def test_pictures_are_tracked_too(replays):
    for number in range(1, 12):
        (replays.pictures / f"{number}.png").write_bytes((replays.pictures / "0.png").read_bytes())
    assert replays("out", "--track")[1]["tracks"] == 4


def test_a_plain_replay_loads_no_scipy(replays):
    code = "import sys; from amr_trt.cli.main import main; main(); sys.exit('scipy' in sys.modules)"
    words = replays.pictures, "--model", replays.model, "--backend", "cpu", "--out", "out"
    subprocess.run([sys.executable, "-c", code, "replay", *words], cwd=replays.folder, check=True)
    assert (replays.folder / "out/run.json").exists()


@pytest.mark.parametrize("pose", [(), POSE], ids=["tf", "parameters"])
def test_the_results_hold_the_scene_as_it_was_rendered(drive, pose):
    code, figures = drive("out", *drive.all, *pose)
    assert code == 0 and "problems" not in figures
    camera = json.loads((drive.folder / "out/run.json").read_text())["camera"]
    assert (camera["xyz_m"], camera["rpy_deg"]) == ([*CAMERA.xyz_m], [*CAMERA.rpy_deg])
    for line, shot in zip(drive.lines("out"), shots(), strict=True):
        scene, position = StoredScene.of(line), CAMERA.position(shot.pose)[:2]
        assert line["frame_3d"] == "odom"
        for detection, thing in zip(line["detections"], shot.things, strict=True):
            assert detection["placed_by"] == "depth"
            assert detection["range_m"] == pytest.approx(thing.range_from(*position), rel=0.05)
        assert [mask.name for mask in scene.masks] == ["output"]
        assert (scene.masks[0].classes == shot.floor().detections.masks[0].classes).all()
        assert scene.spaces.keys() >= {"scan", "obstacles"}
        for space in scene.spaces.values():
            apart_m = np.array([t.range_from(*(space.marks_m + position).T) for t in shot.things])
            assert np.percentile(apart_m.min(0), 90) < 0.1 and apart_m.min(1).max() < 0.1
        for name in ("scan", "obstacles"):
            assert np.hypot(*scene.spaces[name].clear_m.T).max() == pytest.approx(6, abs=0.02)
    person, parked = line["detections"]
    assert person["velocity_mps"] == pytest.approx([-1, 0, 0], abs=0.15)
    assert parked["velocity_mps"] == pytest.approx([0, 0, 0], abs=0.15)
    assert parked["centre_m"][:2] == pytest.approx([PALLET.x, PALLET.y], abs=0.4)
    assert line["person_m"] == person["range_m"]
    assert line["speed_percent"] == pytest.approx(15 + 85 * (line["person_m"] - 1) / 3, abs=0.1)


def compressed(entry):
    if entry.topic != DEPTH:
        return entry
    png = cv2.imencode(".png", entry.message.data.view(np.uint16).reshape(CAMERA.height, -1))[1]
    data = np.frombuffer(struct.pack("<i2f", 0, 0, 0) + png.tobytes(), np.uint8)
    fields = {"header": entry.message.header, "format": "16UC1; compressedDepth png", "data": data}
    message = make("sensor_msgs/CompressedImage", **fields)
    return Entry(f"{DEPTH}/compressedDepth", entry.logged_ns, message)


def test_every_run_and_kind_of_bag_gives_the_same_bytes(drive):
    bags = [drive.pictures, drive.pictures, drive.bag("png", compressed)]
    bags += [drive.bag(kind, kind=kind) for kind in ("sqlite", "ros1")]
    results = set()
    for bag in bags:
        assert drive("out", *drive.all, "--overwrite", input=bag)[0] == 0
        results.add((drive.folder / "out/detections.jsonl").read_bytes())
    assert len(results) == 1
    found = [len(line["detections"]) for line in drive.lines("out") if "obstacles" in line]
    assert found == [2] * FRAMES


def test_an_excerpt_finds_what_was_sent_once_before_it(drive):
    bag = drive.bag("once", without(INFO, frames=range(1, FRAMES)))
    code, figures = drive("out", *drive.all, "--start", 1.15, "--stride", 2, input=bag)
    assert (code, figures["frames"], figures["notes"]) == (0, 2, [])


def test_predicted_frames_have_an_age_and_place_nothing(drive):
    code, figures = drive("out", *drive.all, "--infer-every", 5)
    assert (code, figures["reuse"]) == (0, {"predicted": 10, "oldest_ms": 200})
    assert len(drive.lines("out")) == FRAMES
    for number, line in enumerate(drive.lines("out")):
        assert line["age_ms"] == number % 3 * 100  # Half of `people_stale_s` bounds it.
        assert ("obstacles" in line) == ("frame_3d" in line) == (number % 3 == 0)
        assert [d["id"] for d in line["detections"]] == [1, 2]
        assert "scan" in line and "speed_percent" in line


def test_a_segmentation_model_alone_gives_masks_and_free_space(drive):
    assert drive("masks", "--model", drive.floor)[0] == 0
    assert list(drive.lines("masks")[0])[3:] == ["detections", "masks"]
    assert drive("free", "--model", drive.floor, "--floor-model", drive.floor, "--no-grid")[0] == 0
    assert list(drive.lines("free")[0])[3:] == ["detections", "masks", "scan"]


def test_pictures_are_measured_by_a_calibration_file_and_a_pose(drive):
    shot, file = next(shots()), drive.folder / "camera.yaml"
    cv2.imwrite(str(picture := drive.folder / "shot.png"), shot.picture)
    size = {"image_width": CAMERA.width, "image_height": CAMERA.height}
    lens = {"camera_matrix": {"data": [*CAMERA.info.k]}, "distortion_coefficients": {"data": []}}
    file.write_text(yaml.safe_dump(size | lens))
    flags = "--detections-3d", "--calibration", file, *POSE
    code, error = drive("out", *flags, input=picture)
    assert code == 2 and "no odometry" in error and "`odom_frame`" in error
    flags += "--odom-frame", ""
    assert "have no times" in drive("out", *flags, "--speed-limit", input=picture)[1]
    assert drive("out", *flags, input=picture)[0] == 0
    person = drive.lines("out")[0]["detections"][0]
    assert person["placed_by"] == "ground"
    assert person["range_m"] == pytest.approx(shot.things[0].range_from(0.2, 0), rel=0.05)


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (without(INFO), (), "holds no CameraInfo"),
        (without("/tf", "/tf_static"), (), "holds no TF"),
        (without(DEPTH), (), "holds no depth"),
        (without(), ("--depth-topic", "/rear"), f"It has depth on {DEPTH}."),
        (without(), ("--no-track", "--infer-every", 2), "Turn `track` on"),
        (without(), ("--people-classes", "persons"), "`persons`, which the model lacks"),
        (without(), ("--classes", "pallet"), "`classes` leaves out `person`"),
        (without(), ("--floor-classes", "road"), "no label `road`"),
    ],
)
def test_what_no_frame_could_do_without_is_refused(drive, change, flags, words):
    code, error = drive("out", *drive.all, *flags, input=drive.bag("bad", change))
    assert code == 2 and words in error and not (drive.folder / "out/run.json").exists()


def test_models_in_each_other_s_place_are_refused(drive):
    assert "need a detector as `model`" in drive("out", "--model", drive.floor, "--track")[1]
    assert "gives no masks" in drive("out", "--floor-model", drive.model)[1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (edited(INFO, width=320), "CameraInfo is for 320x128, but the image is 160x128"),
        (without("/tf_static"), "The camera has no pose"),
        (without("/tf", frames=range(3, FRAMES)), "With no odometry"),
        (without(DEPTH, frames=range(4, 12)), "That lasted for 0.8 s on end"),
        (edited(DEPTH, height=64), "Depth is 160x64"),
        (edited(DEPTH, step=8), f"On {DEPTH}, the 160x128 16UC1 depth image has step 8"),
        (edited(IMAGE, data=np.zeros(160 * 128 * 3, np.uint8)), "Its frames are black"),
    ],
)
def test_an_input_that_is_missing_or_does_not_fit_fails_the_run(drive, change, words):
    golden = drive.folder / "golden"
    flags = *drive.all, "--against", golden, "--update"
    code, figures = drive("out", *flags, input=drive.bag("bad", change))
    assert code == 1 and words in " ".join(figures["reasons"]) and not golden.exists()
    assert "Remap" not in json.dumps(figures)


def test_a_short_gap_is_noted_and_clears_nothing(drive):
    bag = drive.bag("gap", without(DEPTH, frames=(4, 5)))
    code, figures = drive("out", *drive.all, input=bag)
    assert code == 0 and figures["notes"][0].startswith("In 2 of 16 frames: The nearest depth")
    lines = drive.lines("out")
    assert [n for n, line in enumerate(lines) if "obstacles" not in line] == [4, 5]
    assert [n for n, line in enumerate(lines) if "problems" in line] == [4, 5]
    assert drive("strict", *drive.all, "--max-gap-s", 0, input=bag)[0] == 1


def test_a_stride_that_pins_the_speed_limit_fails(drive):
    code, figures = drive("out", "--speed-limit", "--stride", 6)
    assert code == 1 and "0.60 s apart. Lower `stride`" in figures["reasons"][0]


def test_each_camera_gets_its_own_topics(drive):
    def twice(name, rear):
        def both():
            for entry in entries(shots(2)):
                yield entry
                if entry.topic in (INFO, DEPTH):
                    wrong = replace(entry.message, height=8)
                    yield Entry(entry.topic.replace("/front/", rear), entry.logged_ns, wrong)

        return write_bag(drive.folder / name, both())

    assert drive("out", *drive.all, input=twice("apart", "/back/"))[0] == 0
    bag = twice("together", "/front/other_")
    assert "Give `camera_info_topic` one of" in drive("unsure", *drive.all, input=bag)[1]
    named = "--camera-info-topic", INFO, "--depth-topic", DEPTH
    assert drive("named", *drive.all, *named, input=bag)[0] == 0
