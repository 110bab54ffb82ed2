"""Names stay text on the console, and no flag is dropped in silence."""

import io
import logging
import sys

import cv2
import numpy as np
import pytest

from amr_trt.cli.console import log_to_stderr, plain_text, say
from amr_trt.cli.flags import add_options
from amr_trt.cli.main import Parser, main, module_of
from support.models import tiny_yolox

NAME = "caf\udce9\nPassed.\r\x1b[2J\x9b\u2028\u202e人"
SHOWN = r"caf\xe9\nPassed.\r\x1b[2J\x9b\u2028\u202e人"


def test_errors_logs_and_lines_show_a_name_as_one_line(capsys):
    assert main(["track", NAME, "--out", "out"]) == 2
    log_to_stderr()
    logging.getLogger("amr_trt").warning("Dropped %s", NAME)
    say(NAME, "next")
    out, err = capsys.readouterr()
    assert out == f"{SHOWN}\nnext\n"
    assert [SHOWN in line for line in err.splitlines()] == [True, True]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "人"), ("ascii", r"\u4eba")])
def test_any_print_is_plain_in_a_strict_locale(monkeypatch, encoding, end):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(data := io.BytesIO(), encoding))
    with plain_text():
        print("\udce9\x1b[2J人", flush=True)
    assert data.getvalue().decode() == rf"\xe9\x1b[2J{end}" + "\n"


def test_odd_names_go_through_a_whole_replay(tmp_path, capsys):
    (folder := tmp_path / NAME).mkdir()
    picture = cv2.imencode(".png", np.full((64, 128, 3), 100, np.uint8))[1]
    (folder / f"{NAME}.png").write_bytes(picture)
    replay = ["replay", folder, "--model", tiny_yolox(tmp_path), "--backend", "cpu", "--video"]
    assert main([*map(str, replay), "--mcap", "--out", str(golden := folder / "golden")]) == 0
    (folder / f"{NAME}.png").rename(folder / f"other {NAME}.png")
    (folder / f"bad {NAME}.png").write_text("no picture")
    assert main([*map(str, replay), "--out", str(folder / "run"), "--against", str(golden)]) == 1
    assert (golden / "annotated.mp4").stat().st_size and (folder / "run/report.html").exists()
    said = "".join(capsys.readouterr())
    assert f"bad {SHOWN}" in said and not any(s.startswith("Passed.") for s in said.splitlines())


@pytest.mark.parametrize(
    "words",
    [
        ["replay", "bag", "--topic", "/front", "--topic=/rear"],
        ["replay", "bag", "--depth-topic", "/front", "--depth-topic", "/rear"],
        ["tune", "--data", "/front", "--data", "/rear"],
        ["eval", "--coco", "/front", "--labels", "/rear"],
    ],
)
def test_a_second_input_is_refused(capsys, words):
    assert main(words) == 2
    assert "as /front and as /rear" in capsys.readouterr().err


def test_lists_add_up_and_an_override_is_named(capsys):
    add_options(parser := Parser(), "classes", "score", "iou")
    words = "--classes a b --score 0.1 --iou 0.5 --classes c --score 0.2 --iou 0.5"
    assert vars(parser.parse_args(words.split())) == {
        "classes": ["a", "b", "c"],
        "score": 0.2,
        "iou": 0.5,
    }
    assert capsys.readouterr().err == "`--score` is given more than once. The last one counts.\n"


def test_lidar_topics_add_up():
    module_of("replay").add_arguments(parser := Parser())
    given = parser.parse_args(["bag", "--lidar-topic", "/front", "--lidar-topic", "/rear"])
    assert given.lidar_topic == "/front,/rear"
