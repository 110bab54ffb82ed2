"""Our Nav2 and twist_mux files in the real Nav2, over its stock parameters, with made-up clouds."""

import math
import time

import numpy as np
import pytest

from support.nav2 import (
    CELL_M,
    MAP_CORNER_M,
    RADIUS_M,
    SPEED_MPS,
    UNKNOWN,
    Nav2,
    missing,
    section,
)

pytestmark = pytest.mark.skipif(bool(missing()), reason=missing())

STEP_S = 0.1
AHEAD = [(0, 0), (8, 0)]
SITE = np.zeros((400, 400), np.int8)


def wall(x_m, y_m=0.0):
    """Across the way, in the middles of its cells."""
    return np.c_[np.full(12, x_m), y_m + CELL_M * np.arange(-6, 6)] + CELL_M / 2


def run(nav2, seconds, marks=(), blind=False, backing=0.0, **brakes):
    """A base with no timeout of its own. Returns its speed at each step."""
    speeds = []
    for _ in range(round(seconds / STEP_S)):
        (x, y, yaw), (linear, angular) = nav2.pose, nav2.velocity
        x, y = x + STEP_S * linear * math.cos(yaw), y + STEP_S * linear * math.sin(yaw)
        nav2.move(STEP_S, (x, y, yaw + STEP_S * angular), nav2.velocity)
        if not blind:
            nav2.show(marks)
        if backing:
            nav2.drive(-backing)
        nav2.brake(**brakes)
        speeds.append(nav2.command()[0])
    return speeds


def linger(nav2, seconds, marks=(), blind=False):
    """No faster than real time, as the global costmap is not waited for."""
    for _ in range(round(seconds / STEP_S)):
        run(nav2, STEP_S, marks, blind)
        time.sleep(STEP_S / 2)


def holds(nav2, costmap, marks):
    cells, marks = nav2.cells(costmap), np.reshape(marks, (-1, 2))
    return sorted(np.round(cells, 3).tolist()) == sorted(np.round(marks, 3).tolist())


def test_it_stops_for_marks_and_reaches_the_goal_once_they_go():
    with Nav2() as nav2:
        nav2.follow([(0, 0), (2.5, 0)])
        speeds = run(nav2, 7, wall(1.8))
        assert max(speeds) == pytest.approx(SPEED_MPS) and speeds[-1] == 0
        assert 0.5 < nav2.pose[0] < 1.8 - RADIUS_M
        run(nav2, 8)
        assert nav2.status == "reached"


def test_the_base_gets_a_zero_when_we_are_blind_or_locked():
    with Nav2() as nav2:
        nav2.follow(AHEAD)
        for cause, within_s in (({"blind": True}, 1.5), ({"locked": True}, 0.2)):
            assert run(nav2, 2.5)[-1] == pytest.approx(SPEED_MPS)
            speeds = run(nav2, 2, **cause)
            print(cause, f"stops in {STEP_S * (np.flatnonzero([1, *speeds])[-1] + 1):.1f} s")
            assert not any(speeds[round(within_s / STEP_S) :])
        assert run(nav2, 2)[-1] == pytest.approx(SPEED_MPS)


def test_the_lowest_limits_are_obeyed_and_count_as_progress():
    slow = section("controller_server", FollowPath={"desired_linear_vel": 0.26})  # As stock Humble.
    with Nav2(slow) as nav2:
        nav2.follow(AHEAD)
        assert run(nav2, 2, percent=15)[-1] == pytest.approx(0.039)
        assert run(nav2, 12, percent=10)[-1] == pytest.approx(0.026)
        assert not nav2.failures


def test_a_slow_zone_reaches_the_watchdogs_topic():
    zones = np.zeros_like(SITE)
    zones[:, round((1 - MAP_CORNER_M) / CELL_M) : round((2 - MAP_CORNER_M) / CELL_M)] = 40
    with Nav2(site=SITE, zones=zones) as nav2:
        nav2.follow(AHEAD)
        speeds = run(nav2, 9)
        assert speeds[40] == pytest.approx(0.4 * SPEED_MPS)
        assert speeds[15] == speeds[-1] == pytest.approx(SPEED_MPS)


@pytest.mark.parametrize("jump", [(0.3, -0.2, 0.0), (-7.0, 6.0, math.pi)])
def test_both_costmaps_lose_a_mark_when_we_do(jump):
    with Nav2(site=SITE) as nav2:
        ahead, behind = wall(1.0), wall(-1.0, 0.5)
        both = np.r_[ahead, behind]
        linger(nav2, 2, both)
        assert holds(nav2, "local", both) and holds(nav2, "global", both)
        nav2.map_to_odom, turn = jump, math.cos(jump[2])
        linger(nav2, 2.5, both)
        assert holds(nav2, "local", both) and holds(nav2, "global", turn * both + jump[:2])
        linger(nav2, 2.5, ahead)
        assert holds(nav2, "local", ahead) and holds(nav2, "global", turn * ahead + jump[:2])
        linger(nav2, 5, blind=True)
        assert holds(nav2, "local", ahead)
        nav2.map_to_odom = (0.0, 0.0, 0.0)
        linger(nav2, 2.5)
        assert holds(nav2, "local", ()) and holds(nav2, "global", ())


def test_unmapped_space_takes_marks_and_stays_unknown_around_them():
    with Nav2(site=SITE - 1) as nav2:
        linger(nav2, 2, wall(2.0))
        assert holds(nav2, "global", wall(2.0))
        x, y = nav2.cells("global", UNKNOWN).T
        assert np.count_nonzero(x < -0.5) == 190 * 400 and np.count_nonzero(y > 1.5) == 170 * 400


def test_the_planner_goes_round_a_mark_that_is_far_off():
    with Nav2(site=SITE) as nav2:
        linger(nav2, 2, wall(7.0))
        path = nav2.plan((9.0, 0.0))
        assert np.linalg.norm(path[:, None] - wall(7.0), axis=2).min() > RADIUS_M


def arc(gap_m):
    """Round the robot's front."""
    turns = np.radians(np.arange(-60, 61, 8))
    return (RADIUS_M + gap_m) * np.c_[np.cos(turns), np.sin(turns)]


def test_it_backs_from_marks_just_outside_its_footprint_and_cannot_enter_them():
    with Nav2() as nav2:
        run(nav2, 0.5, arc(0.025))
        run(nav2, 2, arc(0.025), backing=-0.3)
        assert nav2.pose[0] < 0.025
        run(nav2, 2, arc(0.025), backing=0.2)
        assert nav2.pose[0] < -0.2


def test_it_turns_and_leaves_marks_that_are_two_cells_off():
    with Nav2() as nav2:
        run(nav2, 0.5, arc(0.1))
        nav2.follow([(0, 0), (-1, 0)])
        run(nav2, 10, arc(0.1))
        assert nav2.status == "reached"


def test_a_slowed_robot_stops_a_cell_short_of_a_single_mark():
    post = [(0.525, 0.025)]
    with Nav2() as nav2:
        run(nav2, 0.5, post, percent=8)
        nav2.follow(AHEAD)
        run(nav2, 7, post, percent=8)
        assert CELL_M < 0.525 - RADIUS_M - nav2.pose[0] < 0.2
