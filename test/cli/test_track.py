import json

import numpy as np
import pytest

from amr_trt.cli.main import main
from support.tracks import footage, read_mot, score

MOT = "1,-1,10,20,30,40,0.95,-1,-1,-1\n2,-1,12,20,30,40,0.95,-1,-1,-1\n"


@pytest.fixture
def track(tmp_path, capsys):
    def run(content, *flags):
        source, out = tmp_path / "in", tmp_path / "out"
        source.write_bytes(content if isinstance(content, bytes) else content.encode())
        code = main(["track", str(source), "--out", str(out), *map(str, flags)])
        return code, out.read_bytes() if out.exists() else None, *capsys.readouterr()

    return run


def line(stamp_ms, *lefts, **more):
    found = [{"label": "a", "score": 0.95, "box": [x, 0, x + 30, 80], "id": None} for x in lefts]
    record = {"stamp_ns": stamp_ms * 10**6, "frame_id": "camera", "detections": found, **more}
    return json.dumps(record) + "\n"


def ids(written):
    return [[d["id"] for d in json.loads(text)["detections"]] for text in written.splitlines()]


def test_the_defaults_reach_their_accuracy_on_pets(track, shared, tmp_path):
    source, labels = shared / "tracking/det_frcnn.txt", shared / "tracking/gt.txt"
    code, _, out, _ = track(source.read_bytes(), "--fps", 7, "--json")
    table, shots = read_mot(tmp_path / "out"), footage(source, labels, 7)
    assert code == 0 and len(table) == json.loads(out)["detections"] == len(read_mot(source))
    # Boxes with no ID count too, each as an object of its own.
    table[:, 1] = np.where(table[:, 1] < 0, 1000 + np.arange(len(table)), table[:, 1])
    frames = [table[table[:, 0] == number + 1] for number in range(len(shots))]
    figures = score(shots, [(rows[:, 2:6], rows[:, 1]) for rows in frames])
    assert figures["mota"] >= 0.59 and figures["idf1"] >= 0.47


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t", " ", "   "])
@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_mot_text_changes_only_in_its_ids(track, separator, ending, encoding):
    def text(*identities):
        return (
            (
                "# 7 fps, 2 people, Zürich\nframe,id,x,y,w,h,score\n"
                '2,{},12.000,20,30,40,0.95,-1,"a, b;c",more\n\n'
                "1,{},10,20,30,40\n1,{},300,20,30,40,0.3"
            )
            .format(*identities)
            .replace(",", separator)
            .replace("\n", ending)
            .encode(encoding)
        )

    code, written, _, err = track(text(-1, 77, 5), "--fps", 7, "--no-smooth")
    assert code == 0 and written == text(1, 1, -1) and "2, from line 1" in err


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_mot_text_keeps_its_encoding_and_gets_steadier_boxes(track, encoding):
    _, written, _, _ = track(f"# é\n{MOT}".encode(encoding), "--fps", 30)
    comment, first, second = written.decode(encoding).splitlines()
    assert comment == "# é" and first == "1,1,10,20,30,40,0.95,-1,-1,-1"
    frame, identity, left, *rest = second.split(",")
    assert (frame, identity) == ("2", "1") and 10 < float(left) < 12
    assert rest == ["20.00", "30.00", "40.00", "0.95", "-1", "-1", "-1"]


def test_json_lines_change_only_in_their_ids(track):
    def text(first, second):
        found = [
            {"label": "größe", "score": 0.95, "box": [0, 0, 9.5, 9], "id": first, "range_m": 2},
            {"label": "floor", "polygon": [1, 2]},
            {"label": "b", "score": 0.3, "box": [50, 0, 59, 9], "id": second},
        ]
        record = {"later": {"a": [1]}, "stamp_ns": 2**62 + 1, "detections": found}
        return (
            f'{{"kind": "note"}}\n\n{json.dumps(record, ensure_ascii=False)}\r\n{{"detections": ['
        )

    code, written, _, err = track(text(None, 9))
    assert code == 0 and written.decode() == text(1, None) and "2, from line 1" in err


def test_stamps_win_over_fps_and_each_camera_has_its_own_tracks(track):
    rear = line(9000, 400, frame_id="rear")
    content = line(0, 0, 100) + rear + line(100, 100, 0) + line(5000, 0) + line(0, 0)
    _, written, out, _ = track(content, "--fps", 30, "--json")
    assert ids(written) == [[1, 2], [1], [2, 1], [3], [4]]
    assert json.loads(out)["restarts"] == 2 and json.loads(out)["tracks"] == 5


@pytest.mark.parametrize(("fps", "last"), [(30, 1), (1, 2)])
def test_fps_gives_the_times_of_pictures(track, fps, last):
    _, written, _, _ = track(line(0, 0) + line(0) * 3 + line(0, 0), "--fps", fps)
    assert ids(written) == [[1], [], [], [], [last]] and written.count(b'"stamp_ns": 0') == 5


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (MOT, (), "Add `--fps`"),
        (line(0, 0) * 2, (), "Add `--fps`"),
        (MOT, ("--fps", "nan"), "expected a number"),
        (MOT, ("--fps", -7), "expected 0 to 1000"),
        (MOT, ("--fps", 0.1), "--track-keep-s"),
        ("", (), "holds no frames"),
        (b"\x89PNG\xff", (), "holds no frames"),
        (MOT.encode("utf-16"), (), "Save it as UTF-8"),
        ("\n" * 2_000_001, (), "limit of 2,000,000 lines"),
        (line(0, *range(2001)), (), "limit of 2,000 boxes"),
        (MOT + "3,-1,10,20", (), "line 3: there are only 4 columns"),
        (MOT + "3,-1,nan,20,30,40", (), "line 3: 'nan' is not a number"),
        (MOT + "3.5,-1,10,20,30,40", (), "the frame number is 3.5"),
        (MOT + "3,-1,10,20,-30,40", (), "-30 wide"),
        ("1;-1;10,5;20,5;30,5;40,5;0,9", (), "a point for decimals"),
        ("1,-1,10,20,30,40\n" * 2001, ("--fps", 7), "over the limit"),
        (line(0, 0).replace("30", "-30"), (), "line 1: a `box` is"),
        (line(0, 0).replace("0.95", "NaN"), (), "nan is not a number"),
        (line(0, 0, stamp_ns="noon"), (), "`stamp_ns` is 'noon'"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_input_is_named_and_nothing_is_written(track, content, flags, words):
    code, written, _, err = track(content, *flags)
    assert code == 2 and written is None and words in err and err.count("\n") == 1


def test_a_huge_file_is_refused(tmp_path, capsys):
    with (huge := tmp_path / "huge").open("wb") as file:
        file.truncate(2**36)
    assert main(["track", str(huge), "--out", str(tmp_path / "out")]) == 2
    assert "limit of 256 MiB" in capsys.readouterr().err


def test_a_file_is_replaced_only_on_request_and_only_by_a_whole_result(track, tmp_path):
    (tmp_path / "out").write_text("mine")
    assert track(MOT, "--fps", 7)[:2] == (2, b"mine")
    assert track(MOT + "3,-1,x,1", "--fps", 7, "--overwrite")[:2] == (2, b"mine")
    assert track(MOT, "--fps", 7, "--overwrite")[1].startswith(b"1,1,")
    for out in (tmp_path, tmp_path / "in/below"):
        code, _, _, err = track(MOT, "--fps", 7, "--overwrite", "--out", out)
        assert code == 2 and "`--out`" in err
