"""The policy, alone and fed by the governor."""

import math
import random
from dataclasses import replace

import pytest

from amr_trt.core.errors import UserError
from amr_trt.power.governor import Battery, Governor
from amr_trt.power.policy import PolicyState, Reading, next_state
from amr_trt.power.sensors import BoardSample

LOWEST = 4


def hold(state, config, seconds, pin=None, **reading):
    start_s = state.now_s or 0
    for second in range(1, seconds + 1):
        state = next_state(state, Reading(start_s + second, **reading), config, pin)
    return state


@pytest.mark.parametrize("seed", range(30))
def test_what_holds_whatever_the_readings(config, seed):
    rng = random.Random(seed)
    config = replace(config, power_budget_w=rng.choice([0, 15]), up_dwell_s=rng.uniform(5, 40))
    state, now_s, moved_s = PolicyState(), 0.0, -math.inf
    for _ in range(25):
        temp_c, watts, battery = rng.uniform(55, 100), rng.uniform(5, 18), rng.uniform(0, 100)
        silent_from_s = now_s if rng.random() < 0.15 else math.inf
        for _ in range(rng.randrange(1, 100)):
            now_s += rng.uniform(0.05, 2)
            silent_s = max(0, now_s - silent_from_s)
            read_c = None if silent_s else temp_c + rng.gauss(0, 1)
            reading = Reading(now_s, read_c, watts, battery, silent_s)
            before, state = state, next_state(state, reading, config)
            assert 0 <= state.rung <= LOWEST
            if read_c:
                hotter = next_state(before, replace(reading, temp_c=read_c + 5), config)
                assert hotter.rung >= state.rung
            if (read_c or 0) >= 95 or silent_s >= config.sensor_timeout_s:
                assert state.rung == LOWEST and state.hot
            elif state.rung > before.rung:
                assert now_s - moved_s >= config.down_dwell_s
            elif state.rung < before.rung:
                left = config.rungs[before.rung]
                assert state.rung == before.rung - 1 and now_s - moved_s >= config.up_dwell_s
                assert state.temp_c < left.above_c - config.hysteresis_c and not silent_s
                assert battery >= left.battery_below_percent
            moved_s = now_s if state.rung != before.rung else moved_s
    rested = hold(state, config, 250, temp_c=50, watts=5, battery_percent=90)
    assert (rested.rung, rested.hot, rested.reason) == (0, False, "")


@pytest.mark.parametrize(("temp_c", "rung"), [(83, 0), (85, 1), (88, 2), (91, 3), (94, 4)])
def test_a_steady_temperature_has_its_rung_and_keeps_it_within_the_band(config, temp_c, rung):
    state = hold(PolicyState(), config, 60, temp_c=temp_c)
    assert (state.rung, state.hot) == (rung, rung > 0)
    assert hold(state, config, 600, temp_c=temp_c - 6).rung == rung


def test_a_rise_counts_early_and_a_spike_does_not(config):
    state = calm = hold(PolicyState(), config, 60, temp_c=70)
    assert next_state(calm, Reading(calm.now_s + 0.1, 94), config).rung == 0
    for temp_c in range(70, 84):
        state = hold(state, config, 1, temp_c=temp_c)
    assert state.rung == 1


@pytest.mark.parametrize(
    ("trouble", "rung"),
    [
        ({"silent_s": 3}, 0),
        ({"temp_c": 72, "pin": 2}, 0),
        ({"temp_c": 72, "battery_percent": 5}, 0),
        ({"temp_c": 95}, 4),
    ],
)
def test_only_a_relapse_into_heat_widens_the_margins(config, trouble, rung):
    state = PolicyState()
    for _ in range(3):
        state = hold(hold(state, config, 10, **trouble), config, 200, temp_c=72)
    assert state.rung == rung


def test_the_budget_and_the_battery(config):
    config = replace(config, power_budget_w=15)
    state = hold(PolicyState(), config, 3, watts=20)
    assert (state.rung, state.reason, state.hot) == (1, "the power budget", False)
    assert hold(state, config, 600, watts=14).rung == 1
    state = hold(PolicyState(), config, 3, battery_percent=9)
    assert (state.rung, state.reason) == (2, "low battery")
    assert [hold(state, config, 600, battery_percent=p).rung for p in (12, 16, 26)] == [2, 1, 0]


def test_a_pin_holds_until_an_emergency_and_returns_after_it(config):
    assert hold(PolicyState(), config, 1, pin=3, temp_c=40).rung == 3
    state = hold(PolicyState(), config, 60, pin=1, temp_c=94)
    assert (state.rung, state.hot) == (1, True)
    state = hold(state, config, 1, pin=1, temp_c=95)
    assert state.rung == hold(state, config, 600, pin=1, temp_c=94).rung == LOWEST
    state = hold(state, config, 600, pin=1, temp_c=50)
    assert (state.rung, state.reason) == (1, "pinned")
    with pytest.raises(UserError, match="Did you mean `warm`"):
        Governor(config).pin("wram")


@pytest.mark.parametrize(
    ("sample", "rung"),
    [(BoardSample({"tj": 80}), 3), (BoardSample({"tj": 70}), 0), (BoardSample({}, ("tj",)), 3)],
)
def test_after_a_kill_only_a_cool_board_is_restored(config, sample, rung):
    governor = Governor(config, left_on=3)
    governor.update(sample, 0, 0)
    assert (governor.state.rung, governor.state.hot) == (rung, rung > 0)


@pytest.mark.parametrize(
    ("sample", "stuck", "named"),
    [
        (BoardSample({"cpu": 50}, ("tj",), 5), False, "tj"),
        (BoardSample({"tj": 50}), False, "the power rails"),
        (BoardSample({"tj": 50}, (), 5), True, "all of them"),
    ],
)
def test_a_sensor_that_stops_or_hangs_is_a_fault(config, sample, stuck, named):
    governor = Governor(replace(config, power_budget_w=15))
    governor.update(BoardSample({"tj": 50}, (), 5), 0, 0)
    for now_s in (1, 3):
        assert governor.state.rung == 0 and not governor.faults(now_s - 2)
        governor.update(sample, 0 if stuck else now_s, now_s)
    assert governor.state.rung == LOWEST and named in governor.faults(3)[0]


def test_only_new_over_currents_are_warned_of(config):
    governor = Governor(config)
    for now_s, count, warned in (0, 7, False), (1, 8, True), (60, 8, False):
        governor.update(BoardSample({"tj": 50}, over_currents=count), now_s, now_s)
        assert bool(governor.warnings(now_s)) == warned


@pytest.mark.parametrize(
    ("messages", "percent"),
    [
        ([(0.5, 0, 0, False)], 50),
        ([(50, 0, 0, True), (1, 0, 0, True)], 1),
        ([(math.nan, 5, 20, True)], 25),
        ([(0.5, 0, 0, True), (math.nan, math.nan, math.nan, True)], 50),
        ([(0, 0, 0, True)], 0),
        ([(0, 0, 0, False)], None),
    ],
)
def test_battery_messages_as_drivers_fill_them(messages, percent):
    battery = Battery()
    for message in messages:
        battery.hear(*message, 0)
    assert battery.percent == percent
