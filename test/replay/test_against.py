import json
import shutil
from pathlib import Path

import cv2
import pytest
from mcap.reader import make_reader

from support.bags import TOPIC, TYPES, cut, image_entries, write_bag, write_mcap
from support.detector import square_pictures


def pixels(replays):
    return [cv2.imread(str(replays.pictures / f"{n}.png")) for n in range(12)]


def bag(replays, name="bag", pictures=None, **options):
    return write_bag(replays.folder / name, image_entries(pictures or pixels(replays), **options))


def fails(outcome, *words):
    code, verdict = outcome
    assert code == 1 and verdict["status"] == "failed"
    assert all(word in " ".join(verdict["reasons"] + verdict["causes"]) for word in words), verdict


def test_a_second_run_passes_and_is_byte_identical(replays):
    golden = replays.golden(input=(recording := bag(replays)))
    code, verdict = replays.against(input=recording)
    assert (code, verdict["status"], verdict["frames_compared"]) == (0, "passed", 12)
    assert verdict["classes"]["person"]["golden"] == 48 and not verdict["differences"]
    lines = (golden / "detections.jsonl").read_bytes()
    assert lines == (replays.folder / "new/detections.jsonl").read_bytes()


def test_a_golden_of_the_first_release_still_serves(replays):
    shutil.copytree(Path(__file__).with_name("format_1"), replays.folder / "golden")
    (few := replays.folder / "few").mkdir()
    pictures, _ = square_pictures(few, 3)
    code, verdict = replays.against(input=pictures)
    assert (code, verdict["objects"]["golden"]) == (0, 12)
    assert not any(key.startswith("selection") for key in verdict["differences"])
    fails(replays.against("--classes", "crate", input=pictures), "at all: person (12 before)")


@pytest.mark.parametrize("stamps_ns", [[0] * 12, [5, 5, 7] * 4, range(12, 0, -1)])
def test_frames_match_where_stamps_repeat_or_run_back(replays, stamps_ns):
    replays.golden(input=(recording := bag(replays, stamps_ns=stamps_ns)))
    assert replays.against(input=recording)[0] == 0
    shorter = bag(replays, "shorter", pixels(replays)[:10], stamps_ns=stamps_ns)
    code, verdict = replays.against(input=shorter)
    (reason,) = verdict["reasons"]
    assert code == 1 and "Missing frames: 2 of the golden run's 12" in reason


def test_frames_match_by_stamp_and_topic_not_by_place(replays):
    replays.golden("--start", 0.2, "--end", 1, input=(recording := bag(replays)))
    code, verdict = replays.against("--stride", 2, input=recording)
    assert (verdict["frames_compared"], verdict["objects"]["missing"]) == (4, 0)
    fails((code, verdict), "Missing frames: 4", "nothing checks them: 2", "selection.stride")
    fails(replays.against(input=bag(replays, "rear", topic="/rear")), "Nothing to compare", "/rear")


def test_an_empty_scene_is_a_golden_run_that_says_so(replays):
    for flags in (["--update"], []):
        code, verdict = replays.against("--score", 1, *flags)
        assert code == 0 and "The golden run holds no object" in verdict["notes"][0]
        assert "holds no object" in (replays.folder / "new/report.html").read_text()
    fails(replays.against(), "48 objects new")
    assert not replays.against("--update")[1]["notes"]


def haunted(replays, label, score, frames):
    """The golden run has one more box in some frames, among many others that stay."""

    def add(lines):
        for line in lines[:frames]:
            line["detections"].append({"label": label, "score": score, "box": [90, 90, 99, 99]})

    replays.golden()
    replays.edit_golden(add)


@pytest.mark.parametrize(
    ("label", "flags", "code"),
    [
        ("person", [], 1),
        ("Pedestrian", [], 1),
        ("picker", ["--people-classes", "picker"], 1),
        ("picker", [], 0),
        ("person", ["--sure-score", 1], 0),
    ],
)
def test_one_lost_person_fails_where_one_object_would_not(replays, label, flags, code):
    haunted(replays, label, 0.4, frames=1)
    got, verdict = replays.against("--max-missing", 50, "--max-class-missing", 100, *flags)
    assert got == code and ("People are lost: 1 of 49" in str(verdict["reasons"])) == code


@pytest.mark.parametrize(("label", "name"), [("person", "people"), ("crate", "objects")])
def test_flicker_that_goes_one_way_fails(replays, label, name):
    haunted(replays, label, 0.3, frames=6)
    fails(replays.against(), f"of 54 {name}, 6 faint ones went and 0 came")
    assert replays.against("--max-one-way", 100)[0] == 0


def test_a_frame_that_no_longer_gives_a_result(replays):
    replays.golden()
    (replays.pictures / "3.png").write_bytes(b"\x89PNG no more")
    fails(replays.against(), "Missing frames: 1", "gave no result", "3.png")


def test_each_tolerance_fails_and_can_be_widened(replays):
    def change(lines):
        first, second, third, fourth = lines[0]["detections"]
        first["label"] = "crate"
        second["box"] = [side + 1 for side in second["box"]]
        lines[0]["detections"] = [first, second, {**third, "box": [100, 100, 108, 108]}, fourth]
        for found in (found for line in lines[1:] for found in line["detections"]):
            found["score"] -= 0.1

    replays.golden()
    replays.edit_golden(change)
    wide = {
        "--max-missing": (50, "1 object missing"),
        "--max-new": (50, "1 object new"),
        "--max-relabelled": (50, "crate to person 1"),
        "--max-moved": (50, "12% left and 12% up"),
        "--max-score-drift": (0.2, "person +0.09"),
        "--sure-score": (1, "in 0.png"),
    }

    def flags(but=""):
        return ["--max-moved", 1, *(w for f, (v, _) in wide.items() if f != but for w in (f, v))]

    assert replays.against(*flags())[0] == 0
    for flag, (_, reason) in wide.items():
        fails(replays.against(*flags(but=flag)), reason)


def test_a_latency_budget(replays):
    fails(replays("alone", "--max-latency-ms", 1e-6), "over the budget")
    replays.golden()
    fails(replays.against("--max-latency-ms", 1e-6), "over the budget")
    assert replays.against("--max-latency-ms", 1e6)[0] == 0


def test_a_cut_off_run_never_passes(replays):
    entries = image_entries(pixels(replays))
    recording = cut(write_mcap(replays.folder / "cut.mcap", entries, "none", chunk_size=1))
    code, verdict = replays("golden", input=recording)
    fails((code, verdict), "not complete")
    stored = json.loads((replays.folder / "golden/run.json").read_text())
    assert 0 < stored["frames"] < 12 and stored["complete"] is False and stored["cut_off"]
    fails(replays.against(input=recording), "not complete")
    whole = bag(replays, "whole", pixels(replays)[: stored["frames"]])
    fails(replays.against(input=whole), "golden run is of a cut-off")
    fresh = replays.folder / "fresh"
    fails(replays("update", "--against", fresh, "--update", input=recording), "not updated")
    assert not fresh.exists()


def test_update_records_and_then_replaces(replays):
    assert replays.against("--update", "--score", 0.98)[1]["status"] == "updated"
    fails(replays.against("--score-margin", 0), "new", "score threshold changed")
    (notes := replays.folder / "golden/notes.txt").write_text("mine")
    code, verdict = replays.against("--update")
    assert code == 0 and verdict["reasons"] and replays.against()[0] == 0
    assert {p.name for p in notes.parent.iterdir()} == {"notes.txt", "run.json", "detections.jsonl"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", "[]", "not the record of a replay"),
        ("run.json", '{"format_version": 2}', "Upgrade amr_trt"),
        ("detections.jsonl", '\n{"stamp_ns": 0, "sou', "line 2"),
        ("detections.jsonl", None, "Cannot read"),
    ],
)
def test_a_damaged_golden_is_named(replays, name, content, message):
    path = replays.golden() / name
    path.write_text(content) if content else path.unlink()
    code, error = replays.against()
    assert code == 2 and name in error and message in error


def test_mistakes_with_folders(replays):
    assert "holds no golden run" in replays.against()[1]
    assert "--against" in replays("new", "--update")[1]
    assert "is the golden run" in replays("golden", "--against", replays.golden(), "--overwrite")[1]
    assert "`--out` is required" in replays.command("replay", replays.pictures)[2]
    assert "takes no `--against`" in replays.against("--live")[1]


def test_the_video_and_the_mcap(replays):
    out = replays.golden("--video", "--mcap", "--topic", TOPIC, input=bag(replays))
    video = cv2.VideoCapture(str(out / "annotated.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (12, 10)
    picture = video.read()[1].astype(int)
    assert abs(picture[..., 0] - picture[..., 2]).max() > 80  # Only what we drew has colour.
    with (out / "detections.mcap").open("rb") as file:
        records = list(make_reader(file).iter_messages())
    header = TYPES.deserialize_cdr(records[3][2].data[:24], "std_msgs/msg/Header")
    assert len(records) == 12 and header.stamp.nanosec == 300_000_000
    replays.golden("--overwrite")
    assert not {*out.glob("*.mp4"), *out.glob("*.mcap")}
