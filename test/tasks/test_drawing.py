"""Captions on boxes, and the tints of masks."""

import shutil
import subprocess

import numpy as np
import pytest

from amr_trt.core.drawing import Caption, _lettering, class_colour
from amr_trt.core.results import Detections, Mask
from amr_trt.tasks.boxes.task import draw_boxes
from amr_trt.tasks.segmentation.task import draw_masks


def draw(picture, rows, labels, ids=()):
    return draw_boxes(picture, Detections(rows), labels, ids)


def test_each_box_is_captioned_with_its_own_id():
    picture = np.zeros((100, 300, 3), np.uint8)
    rows = np.float32([[10, 30, 60, 90, 0.9, 0], [160, 30, 210, 90, 0.5, 1]])
    drawn = draw(picture, rows, ["a", "b"], [7, -1])
    np.testing.assert_array_equal(drawn, draw(picture, rows, ["a#7", "b"]))
    plain = draw(picture, rows, ["a", "b"])
    assert (drawn[:, :150] != plain[:, :150]).any() and (drawn[:, 150:] == plain[:, 150:]).all()
    assert drawn[60, [10, 60, 160, 210]].any(axis=1).all() and not drawn[60, [35, 110, 185]].any()
    assert not picture.any()


@pytest.fixture(params=["fonts", "no fonts"])
def fonts(request, monkeypatch):
    if request.param == "no fonts":
        monkeypatch.setenv("PATH", "")
    _lettering.cache_clear()
    yield
    _lettering.cache_clear()


@pytest.mark.parametrize("corner", [(10, 30), (-3, -5), (900, 900)])
def test_labels_in_any_script_differ(fonts, corner):
    labels = [
        "人",
        "車",
        "사람",
        "é",
        "è",
        "?",
        "кот",
        "кит",
        "רכב",
        "ไทย",
        "🙂",
        "🚗",
        "\U000e0041",
    ]
    rows = np.float32([[*corner, 1000, 1000, 0.9, 0]])
    drawn = {draw(np.zeros((100, 200, 3), np.uint8), rows, [name]).tobytes() for name in labels}
    assert len(drawn) == (len(labels) if max(corner) < 100 else 1)


def test_letters_are_drawn_where_a_font_has_them():
    if not shutil.which("fc-list") or not subprocess.check_output(["fc-list", ":lang=ru"]):
        pytest.skip("needs a font with Cyrillic letters")
    assert Caption("человек", 2).width < 2 * Caption("chelovek", 2).width


def test_masks_tint_all_but_their_first_class_and_those_without_a_label():
    picture = np.full((2, 8, 3), 101, np.uint8)
    mask = Mask("floor", ("wall", "floor", "door"), np.uint8([[0, 1, 2, 3]]))
    tints = [np.uint8(class_colour(number, 1)) // 2 + 50 for number in (1, 2)]
    expected = np.repeat([[101] * 3, *tints, [101] * 3], 2, axis=0)
    assert (draw_masks(picture, [mask]) == expected).all() and (picture == 101).all()


def test_no_label_lies_on_another():
    """So the best one's looks the same, however many boxes lie under it."""
    rows = np.float32([[40 + n, 60 + n, 90, 120, 0.9 - n / 10, n] for n in range(4)])
    alone, crowded = (draw(np.zeros((200, 300, 3), np.uint8), r, "abcde") for r in (rows[:1], rows))
    assert (alone[:59] == crowded[:59])[alone[:59].any(axis=2)].all()
    for colour in (np.round(class_colour(n, 0.6)) for n in range(4)):
        assert (np.abs(crowded - colour).max(axis=2) <= 1).sum() > 450
