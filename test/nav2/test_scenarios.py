"""The closed-loop scenarios against the real Nav2, and the small model of it against that."""

from functools import partial

import numpy as np
import pytest

from support.nav2 import missing
from support.navigators import Model, Real
from support.scenarios import SCENARIOS, Trial, door_closes_behind, low_box, person_steps_aside

pytestmark = [pytest.mark.skipif(bool(missing()), reason=missing()), pytest.mark.timeout(1200)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_nothing_is_hit_and_a_free_way_leads_to_the_goal(name):
    scenario, depth = SCENARIOS[name]
    outcomes = [Trial(scenario, Real, seed, depth).outcome for seed in range(5)]
    gap_m, reached = min(each.gap_m for each in outcomes), [each.reached for each in outcomes]
    recoveries = sum(each.recoveries for each in outcomes)
    print(f"\n{name}: gap {gap_m:.2f} m, reached {reached}, {recoveries} recoveries")
    assert gap_m > 0 and False not in reached


def test_with_the_memory_off_the_robot_hits_the_low_box():
    assert Trial(low_box, Real, 0, memory_m=0).outcome.gap_m <= 0


class Both(Real):
    """Nav2 drives, and the model is given all the same."""

    def __init__(self, shares, rig, zone):
        super().__init__(rig, zone)
        self._model, self._shares = Model(rig, zone), shares

    def command(self, pose, *others):
        self._model.command(pose, *others)
        velocity = super().command(pose, *others)
        ours, theirs = (
            {*map(tuple, np.floor(cells[np.hypot(*(cells - pose[:2]).T) < 1.4] / 0.05))}
            for cells in (self._model.cells(), self.cells())
        )
        if ours or theirs:
            self._shares.append(len(ours & theirs) / len(ours | theirs))
        return velocity


@pytest.mark.parametrize("scenario", [low_box, person_steps_aside, door_closes_behind])
def test_the_model_has_nav2s_cells_and_stops_where_it_does(scenario):
    shares = []
    real = Trial(scenario, partial(Both, shares), 0).outcome
    model = Trial(scenario, Model, 0).outcome
    print(f"\n{np.mean(shares):.1%} of cells; gaps of {real.gap_m:.2f} and {model.gap_m:.2f} m")
    assert np.mean(shares) > 0.9 and abs(real.gap_m - model.gap_m) < 0.2
    assert real.reached == model.reached
