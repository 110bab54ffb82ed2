"""Where the floor ends, and all that only looks so."""

from dataclasses import replace

import numpy as np
import pytest

from support.rig import Rig
from support.scenes import Camera, Thing, step_down

CAMERA = Camera(width=320, height=240)
CAMERAS = {
    "usual": CAMERA,
    "low": Camera(width=320, height=240, xyz_m=(0.2, 0, 0.45), rpy_deg=(0, 5, 0)),
    "high": Camera("plumb_bob", 320, 240, (0.2, 0, 1.6), (3, 30, 0)),
}
WALL = Thing(9, 0, None, 30, 12, 1, above_m=-8)
RAMP = np.tan(np.radians(5))
RANDOM = np.random.default_rng(0)

pytestmark = pytest.mark.slow


def rig_on(floor, camera=CAMERA, things=(WALL,), pitch_deg=0, yaw=0.0):
    rig = Rig(depth=True, camera=camera)
    rig.floor, rig.things, rig.pitch_deg = floor or rig.floor, [*things], pitch_deg
    rig.pose = 0, 0, yaw
    return rig


def edge_is_marked(rig, x):
    """Along the robot's whole way, and nowhere else."""
    marks = rig.marks()
    along = np.sort(marks[(np.abs(marks[:, 0] - x) < 0.2) & (np.abs(marks[:, 1]) < 0.6), 1])
    return (
        len(along) > 2 and np.diff([-0.6, *along, 0.6]).max() < 0.2 and marks[:, 0].min() > x - 0.4
    )


@pytest.mark.parametrize("pitch_deg", [-1, 0, 1])
@pytest.mark.parametrize("depth_m", [0.1, 0.17, 1.2, 4])
@pytest.mark.parametrize("camera", CAMERAS)
def test_a_step_down_is_marked_at_its_edge_and_stays_below_the_view(camera, depth_m, pitch_deg):
    rig = rig_on(step_down(2, depth_m), CAMERAS[camera], pitch_deg=pitch_deg)
    rig.run(1.2, 0.5)
    rig.pitch_deg = 0
    assert edge_is_marked(rig, 2)
    rig.run(2, 0.5)
    assert edge_is_marked(rig, 2)


@pytest.mark.parametrize(
    "floor",
    [
        [(-9, 0), *[(2 + 0.28 * (n // 2), -0.17 * ((n + 1) // 2)) for n in range(20)], (99, -1.7)],
        [(-9, 0), (2, 0), (2, -1.5), (2.8, -1.5), (2.8, 0), (99, 0)],
        [(-9, 0), (2, 0), (2, -0.3), (2.3, -0.3), (2.3, 0), (99, 0)],
        [(-9, 0), (2, 0), (5, -1.5), (99, -1.5)],
        [(-9, 0), (2, 0), (2, -20), (4, -20), (4, 3)],
    ],
    ids=["stairs", "pit", "trench", "bank", "shaft"],
)
def test_other_drops_are_marked_too(floor):
    rig = rig_on(floor)
    rig.run(1, 0.5)
    marks = rig.marks()
    assert ((np.abs(marks[:, 0] - 2.05) < 0.25) & (np.abs(marks[:, 1]) < 0.3)).sum() >= 6


def test_an_edge_is_marked_from_an_angle_and_goes_when_a_bridge_is_laid():
    rig = rig_on(step_down(2, 1.2), yaw=0.4)
    rig.run(0.5)
    assert len(rig.marks()) > 20 and np.abs(rig.marks()[:, 0] - 2).max() < 0.3
    rig.floor = Rig().floor
    rig.run(0.5)
    assert (np.abs(rig.marks()[:, 1] - 0.8) < 0.6).sum() == 0


@pytest.mark.parametrize("depth_m", [0.1, 0.17, 1.2])
def test_a_robot_that_turns_to_an_edge_below_its_view_may_turn_back_but_not_go_on(depth_m):
    rig = rig_on(step_down(0.8, depth_m), yaw=np.pi / 2)
    rig.run(2, 0, -np.pi / 4)
    assert not rig.outputs.blindness and np.hypot(*(rig.marks() - (0.3, 0)).T).min() < 0.05
    rig.run(4, 0, -np.pi / 4)
    assert np.hypot(*rig.marks().T).min() > 0.7


@pytest.mark.parametrize("pitch_deg", [-2, 0, 2])
@pytest.mark.parametrize("slope", [-RAMP, 0, RAMP])
@pytest.mark.parametrize("camera", CAMERAS)
def test_a_ramp_and_a_pitching_robot_mark_nothing(camera, slope, pitch_deg):
    floor = (-9, 0), (2.5, 0), (7.5, 5 * slope), (99, 5 * slope)
    rig = rig_on(floor, CAMERAS[camera], pitch_deg=pitch_deg, things=())
    for _ in range(6):
        rig.run(0.2, 1.8)
        assert len(rig.marks()) == 0


def test_a_box_on_a_ramp_is_marked():
    for slope in (-RAMP, RAMP):
        box = Thing(4, 0, None, 0.5, 0.2, 0.4, above_m=1.8 * slope)
        rig = rig_on(((-9, 0), (2, 0), (99, 97 * slope)), things=[box])
        rig.run(0.3)
        assert rig.marks_at(box) == len(rig.marks()) > 5


@pytest.mark.parametrize("step_m", [-0.03, 0, 0.03])
def test_a_lifts_sill_marks_nothing(step_m):
    rig = rig_on([(-9, 0), (2, 0), (2, -9), (2.04, -9), (2.04, step_m), (99, step_m)])
    for _ in range(10):
        rig.run(0.1, 1)
        assert len(rig.marks()) == 0


def patch(rows, columns, change):
    def spoil(depth):
        depth[rows, columns] = change(depth[rows, columns])
        return depth

    return spoil


def mirrored_wall(depth):
    """From 2.3 m on, the floor shows the wall that stands on it."""
    wall = CAMERA.render([WALL], floor=((-9, -9), (99, -9))).depth_m
    return np.where(depth > 2.3, wall, depth)


@pytest.mark.parametrize(
    "spoil",
    [
        patch(np.s_[150:190], np.s_[120:200], lambda depth: depth * 1.6),
        patch(np.s_[150:190], np.s_[120:200], lambda depth: depth * 4),
        patch(np.s_[200:], np.s_[120:200], lambda depth: depth * 0 + 8),
        patch(np.s_[150:180], np.s_[:], lambda depth: depth * 0 + 8),
        patch(np.s_[150:190], np.s_[100:220], lambda depth: depth * 0),
        lambda depth: depth * RANDOM.choice([1, 1, 1, 1, 2.5], depth.shape),
        mirrored_wall,
    ],
)
def test_reflections_and_holes_in_a_shiny_floor_mark_nothing(spoil):
    rig = rig_on(None)
    rig.spoil_depth = spoil
    for _ in range(5):
        rig.step()
        assert (rig.marks()[:, 0] > 5).all() and len(rig.marks()) <= 2


@pytest.mark.parametrize("height_m", [0.4, 1.2])
def test_the_reflection_of_a_box_marks_nothing(height_m):
    box = Thing(3.4, 0.2, None, 0.6, height_m, 0.4)
    rig = rig_on(None, things=[box, WALL])

    def mirrored(depth):
        image = CAMERA.render(
            [replace(box, above_m=-height_m)], rig.pose, floor=((-9, -9), (99, -9))
        )
        floor = CAMERA.render([box], rig.pose).shown == -1
        return np.where(floor & (image.shown == 0), image.depth_m, depth)

    rig.spoil_depth = mirrored
    for _ in range(8):
        rig.run(0.1, 1.5)
        assert rig.marks_at(box, 0.3) == len(rig.marks())
    assert rig.marks_at(box, 0.3)


@pytest.mark.parametrize("pitch_deg", [-2, 1, 2])
@pytest.mark.parametrize("ahead_m", [0.3, 0.4, 0.8, 99])
def test_a_tilted_floor_is_of_no_other_scale(ahead_m, pitch_deg):
    floor = (-9, 0), (ahead_m, 0), (ahead_m + 50, -50 * RAMP)
    for camera in (CAMERA, Camera(width=320, height=240, rpy_deg=(0, 0, 0))):
        assert not rig_on(floor, camera, (), pitch_deg).run(0.2).blindness


def test_a_reflection_hides_no_edge_behind_it():
    rig = rig_on(step_down(3, 0.5))
    rig.spoil_depth = patch(np.s_[190:220], np.s_[120:200], lambda depth: depth * 2)
    rig.run(0.3)
    assert edge_is_marked(rig, 3)


def test_noise_marks_nothing():
    rig = rig_on(None, things=())
    rig.noise = 0.005  # 2% at 4 m, as a stereo camera has.
    for _ in range(30):
        rig.run(0.1, 0.5)
        assert len(rig.marks()) == 0
