from collections import Counter

import numpy as np
import pytest

from amr_trt.core.results import Named
from amr_trt.replay.tolerances import Tolerances
from amr_trt.tasks.boxes.changes import ChangeLimits, changes_between


def cat(score=0.9, x=0, label="cat"):
    return Named(label, score, [x, 0, x + 100, 100])


def kinds(old, new, scores=(0.25, 0.25), **tolerances):
    given = Tolerances(**tolerances)
    changes = changes_between(
        old, new, ChangeLimits(scores, 0.65, given.score_margin, given.min_iou)
    )
    assert Counter(id(c.old) for c in changes if c.old) == Counter(map(id, old))
    assert Counter(id(c.new) for c in changes if c.new) == Counter(map(id, new))
    return sorted(change.kind for change in changes)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([], [], []),
        ([cat()], [cat(0.88, 2)], ["same"]),
        ([cat()], [], ["missing"]),
        ([], [cat()], ["new"]),
        ([cat()], [cat(x=10)], ["moved"]),
        ([cat()], [cat(x=60)], ["missing", "new"]),
        ([cat()], [cat(label="dog")], ["relabelled"]),
        ([cat(), cat(label="dog")], [cat(label="dog"), cat()], ["same", "same"]),
        ([cat(0.27)], [], ["flicker"]),
        ([], [cat(0.27)], ["flicker"]),
        ([cat(0.27)], [cat(0.27, label="dog")], ["flicker"]),
        ([cat(0.27)], [cat(label="dog")], ["relabelled"]),
        ([cat()], [cat(), cat(0.8, 1)], ["new", "same"]),
        ([cat(), cat(0.8, 22)], [cat()], ["flicker", "same"]),  # An overlap of 0.64.
        ([cat(), cat(0.8, 40)], [cat()], ["missing", "same"]),
        ([Named("cat", 0.9, [5, 5, 5, 9])], [Named("cat", 0.9, [5, 5, 5, 9])], ["same"]),
    ],
)
def test_what_becomes_of_an_object(old, new, expected):
    assert kinds(old, new) == expected


def test_a_raised_threshold_loses_objects():
    assert kinds([cat(0.45)], [], scores=(0.25, 0.5)) == ["missing"]


def test_tolerances_apply():
    assert kinds([cat(0.27)], [], score_margin=0) == ["missing"]
    assert kinds([cat()], [cat(x=40)], min_iou=0.4) == ["same"]


def test_a_crowd_matches_itself_in_any_order():
    rng = np.random.default_rng(0)
    for _ in range(20):
        old = [
            cat(rng.uniform(0.3, 1), rng.uniform(0, 200), rng.choice(["a", "b"])) for _ in range(30)
        ]
        assert kinds(old, [old[i] for i in rng.permutation(30)]) == ["same"] * 30
