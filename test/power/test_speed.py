"""What the robot is told: from the pipeline's health, and from other limits."""

import math
from dataclasses import replace

import pytest

from amr_trt.core.health import CAMERA, MODEL, Fault, Health, Part, State
from amr_trt.power.limit_memory import SpeedLimits
from amr_trt.power.pipelines import Report, judge

FINE = (Part(CAMERA, "front", State.OK), Part(MODEL, "", State.OK))


@pytest.mark.parametrize(
    ("state", "fault", "required", "verdict"),
    [
        (State.OK, Fault.NONE, True, (True, 100, False)),
        (State.DEGRADED, Fault.NONE, True, (True, 100, False)),
        (State.DEGRADED, Fault.MISSED_DEADLINES, True, (True, 50, False)),
        (State.STARTING, Fault.NONE, True, (False, 10, False)),
        (State.PAUSED, Fault.NONE, True, (False, 10, False)),
        (State.STALE, Fault.SILENT, True, (False, 10, True)),
        (State.FAILED, Fault.COVERED, False, (True, 100, False)),
    ],
)
def test_each_state_of_a_camera(config, state, fault, required, verdict):
    health = Health((*FINE, Part(CAMERA, "rear", state, fault, "", required)))
    sight = judge(Report(health), 0.1, config)
    assert (sight.healthy, sight.speed_percent, sight.alarm) == verdict
    assert ("camera rear" in sight.text) == (sight.speed_percent < 100)


def test_silence_is_blindness(config):
    for report in (None, Report(Health(FINE))):
        sight = judge(report, 1.1, config)
        assert (sight.healthy, sight.speed_percent) == (False, 10)


@pytest.mark.parametrize(("silent_s", "healthy"), [(0, True), (1.5, True), (2.1, False)])
def test_a_simulator_that_has_stopped_ends_the_heartbeat(config, silent_s, healthy):
    sight = judge(Report(Health(FINE), simulated=True, clock_silent_s=silent_s), 0.1, config)
    assert (sight.healthy, sight.speed_percent) == (healthy, 100 if healthy else 10)
    assert ("/clock" in sight.text) != healthy


@pytest.mark.parametrize(
    ("limit", "percentage", "top_mps", "percent", "problem"),
    [
        (30, True, 0, 30, ""),
        (0, True, 0, 80, ""),
        (0, False, 0, 80, ""),
        (150, True, 0, 80, ""),
        (0.5, False, 2, 25, ""),
        (5, False, 2, 80, ""),
        (0.5, False, 0, 10, "max_speed_mps"),
        (math.nan, True, 0, 10, "nan"),
        (-1, True, 0, 10, "-1"),
    ],
)
def test_another_sources_limit(config, limit, percentage, top_mps, percent, problem):
    limits = SpeedLimits(replace(config, max_speed_mps=top_mps))
    limits.hear("zones", 5, True)
    limits.hear("zones", limit, percentage)
    limits.hear("people", 0, True)
    assert limits.lowest(80) == percent
    assert problem in limits.problems["zones"] and bool(limits.problems["zones"]) == bool(problem)
