"""The closed-loop scenarios on the injected clock, against a small model of Nav2."""

import pytest

from support.navigators import Model
from support.scenarios import SCENARIOS, SETTINGS, Trial, drop, low_box, person_is_passed

pytestmark = pytest.mark.slow


LONG = tuple(scenario.__name__ for scenario in SETTINGS)


@pytest.mark.parametrize(
    ("name", "seed"), [(n, s) for n in SCENARIOS for s in ([3] if n.startswith(LONG) else [0, 1])]
)
def test_nothing_is_hit_and_a_free_way_leads_to_the_goal(name, seed):
    scenario, depth = SCENARIOS[name]
    outcome = Trial(scenario, Model, seed, depth).outcome
    assert outcome.gap_m > 0 and outcome.reached is not False
    assert max(abs(speed) for _, _, speed in outcome.track) > 0.2


@pytest.mark.parametrize("seed", range(2))
def test_with_the_memory_off_the_robot_hits_the_low_box(seed):
    assert Trial(low_box, Model, seed, memory_m=0).outcome.gap_m <= 0


def test_with_no_depth_the_robot_falls():
    assert Trial(drop, Model, 0, depth=False).outcome.gap_m <= 0


def test_with_no_lidar_the_robot_speeds_up_beside_the_person():
    assert Trial(person_is_passed, Model, 0, depth=False, lidars=()).outcome.reached is False
