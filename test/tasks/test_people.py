"""The rule that every gate shares: who counts as lost, and when flicker goes one way."""

import numpy as np
import pytest

from amr_trt.core.results import Detections, Named
from amr_trt.optimize.compare.run import ComparedFrame, difference
from amr_trt.optimize.tune.judge import mismatch_percent, people_lost
from amr_trt.tasks.boxes.people import MOST_ONE_WAY, Flicker, LostPeople


def person(score=0.5, x=0, label="person"):
    return Named(label, score, [x, 0, x + 100, 200])


@pytest.mark.parametrize(
    ("before", "after", "lost"),
    [
        ([person()], [], 1),
        ([person()], [person(0.26)], 0),
        ([person()], [person(0.2)], 1),
        ([person(0.3)], [], 0),
        ([person(label="cat")], [], 0),
        ([person()], [person(label="bicycle")], 1),
        ([person()], [person(label="Person")], 1),
        ([person(label="worker")], [person()], 0),
        ([person()], [person(x=300)], 1),
        ([person()], [person(x=45)], 0),
        ([person(), person(x=45)], [person(x=45)], 1),
        ([person(), person(x=22)], [person(x=22)], 0),
    ],
    ids=[
        *("gone", "fainter", "under the threshold", "faint", "no person", "relabelled"),
        *("a name that the scene ignores", "a name that it knows", "elsewhere", "redrawn"),
        *("beside a neighbour", "a second box"),
    ],
)
def test_who_is_lost(before, after, lost):
    losses = LostPeople((0.25, 0.25))
    assert len(losses.add(before, after, ("person",))) == losses.lost == lost
    assert bool(losses.fault()) == lost


@pytest.mark.parametrize(
    ("seen", "went", "came", "excess"),
    [
        (80, 14, 0, 14),
        (80, 0, 14, -14),
        (80, 5, 0, 5),
        (80, 4, 0, 0),
        (80, 14, 9, 0),
        (3, 3, 0, 3),
        (1, 1, 0, 0),
        (0, 0, 2, 0),
        (10_000, 20, 0, 0),
    ],
)
def test_when_flicker_goes_one_way(seen, went, came, excess):
    assert Flicker(seen, went, came).one_way(MOST_ONE_WAY) == excess


@pytest.mark.parametrize(("noise", "bias"), [(0.002, -0.003), (0.02, 0), (0.002, -0.04)])
def test_rounding_passes_and_a_fade_does_not(noise, bias):
    random, losses = np.random.default_rng(0), LostPeople((0.25, 0.25))
    for scores in random.uniform(0.1, 0.9, (200, 5)):
        sides = scores, scores + random.normal(bias, noise, 5)
        losses.add(*([person(s, 200 * i) for i, s in enumerate(side)] for side in sides))
    assert not losses.lost and losses.fade() == (bias < -0.01)


def test_tune_and_compare_notice_one_person_among_many_objects():
    labels, rows = ("crate", "person"), [[20 * n, 0, 20 * n + 9, 9, 0.9, n == 0] for n in range(99)]
    for after, lost in ((rows[1:], True), (rows[:-1], False)):
        assert mismatch_percent([rows], [after], 0.25) < 1
        assert bool(people_lost([rows], [after], labels, 0.25, 0.65)) == lost
        sides = (
            [ComparedFrame("", 0, labels, Detections(np.float32(side)))] for side in (rows, after)
        )
        assert bool(difference(*sides, 0.25)["people_lost"]) == lost
