"""Obstacle points and rays, read as Nav2 reads them, and the speed limit."""

import numpy as np
import pytest

from amr_trt.scene.config import SceneConfig
from amr_trt.scene.people import PeopleLimit
from support.rig import Rig
from support.scenes import Camera, Costmap, Thing

CAMERA = Camera("plumb_bob")
WALL = Thing(8, 0, None, 30, 3, 1)


def marked(scene, things, costmap=None, camera=CAMERA):
    found = camera.render([*things, WALL]).through(scene).obstacles
    assert found.frame_id == "front_optical"
    return (costmap or Costmap(camera)).update(found.points_m, found.ray_ends_m)


@pytest.mark.parametrize("depth", [False, True])
@pytest.mark.parametrize("at", [(2, 0.7), (3.5, -1.5), (5, 0.3)])
def test_a_person_is_marked_and_then_cleared(at, depth):
    scene, costmap, person = CAMERA.scene(obstacles=True, depth=depth), Costmap(CAMERA), Thing(*at)
    cells = marked(scene, [person], costmap)
    assert len(cells) >= 8 and person.range_from(*cells.T).max() < 0.1
    assert np.hypot(*(cells - (0.2, 0)).T).min() == pytest.approx(
        person.range_from(0.2, 0), abs=0.06
    )
    assert len([marked(scene, [], costmap) for _ in range(1 if depth else 16)][-1]) == 0


def test_depth_marks_what_no_model_knows_but_not_the_floor_or_what_hangs_high():
    crate, beam = Thing(3, 1, None, 0.3, 0.2, 0.3), Thing(5.5, -1, None, 1, 0.3, 0.3, above_m=2.1)
    cells = marked(CAMERA.scene(obstacles=True, depth=True), [crate, beam])
    assert len(cells) >= 4 and crate.range_from(*cells.T).max() < 0.05
    assert len(marked(CAMERA.scene(obstacles=True), [crate, beam])) == 0


def test_a_known_thing_too_flat_for_depth_is_marked_unless_its_class_is_left_out():
    board = Thing(2.5, 0, "pallet", 0.4, 0.08)
    assert len(marked(CAMERA.scene(obstacles=True, depth=True), [board])) > 20
    people_only = CAMERA.scene(obstacles=True, depth=True, obstacle_classes=("person",))
    assert len(marked(people_only, [board])) == 0


def test_no_ray_passes_through_holes_or_a_person_whose_feet_are_out_of_view():
    blind = CAMERA.render([WALL])
    blind.depth_m[:, 200:440] = 0
    near = CAMERA.render([Thing(1.0, 0), WALL])
    for shot, depth in ((blind, True), (near, False)):
        found = shot.through(CAMERA.scene(obstacles=True, depth=depth)).obstacles
        x, y, _ = CAMERA.turn.apply(found.ray_ends_m).T
        assert np.abs(np.arctan2(y, x)).min() > 0.2
    assert len(found.points_m) > 20


def test_a_pose_from_parameters_gives_the_same_points_in_the_level_frame():
    camera = Camera(rpy_deg=(5, 15, 0))
    pose = {"camera_xyz_m": camera.xyz_m, "camera_rpy_deg": camera.rpy_deg}
    outputs = camera.render([Thing(3, 1)]).through(camera.scene(obstacles=True, **pose))
    assert outputs.obstacles.frame_id == outputs.level.child
    expected = marked(camera.scene(obstacles=True), [Thing(3, 1)], camera=camera)
    places = outputs.obstacles.points_m + outputs.level.translation_m
    assert len(expected) > 5
    np.testing.assert_allclose(places[:, :2], expected, atol=1e-4)


def settled_percent(things, **settings):
    rig = Rig(camera=Camera("plumb_bob", 320, 240), obstacles=False, **settings)
    rig.things = things
    return rig.run(3.5).speed_percent


def test_the_limit_falls_as_a_person_comes_near():
    assert settled_percent([]) == settled_percent([Thing(6, 0), Thing(2, 1, "pallet")]) == 100
    assert settled_percent([Thing(2.95, 0), Thing(6, 2)]) == pytest.approx(57.5, abs=2)


@pytest.mark.parametrize("depth", [False, True])
def test_a_person_cut_by_the_bottom_edge_counts_as_nearest(depth):
    assert settled_percent([Thing(0.9, 0)], people_near_m=0.1, depth=depth) == 15


def test_a_person_with_no_range_or_hidden_feet_counts_as_nearest():
    assert settled_percent([Thing(5, 0, height_m=0.5, above_m=1.2)]) == 15
    assert settled_percent([Thing(3, 0)], ignore_polygons=("0,0.52 1,0.52 1,1 0,1",)) == 15


def test_the_limit_holds_recovers_gradually_and_is_lowest_when_stale():
    limit = PeopleLimit(SceneConfig())
    assert limit.percent(0) == 15
    history = []
    for tick in range(120):
        limit.observe(1.6 if tick in (50, 57) else np.inf, tick / 10, tick / 10)
        history.append(limit.percent(tick / 10))
    assert history[0] == 15 and history[49] == history[-1] == 100
    assert history[50:67] == pytest.approx([32] * 17)
    assert np.diff(history).max() < 2.9
    assert (limit.percent(12.3), limit.percent(12.5)) == (100, 15)
    for now_s in (13, 2):  # After a gap, and after the clock jumps back.
        limit.observe(np.inf, now_s, now_s)
        assert limit.percent(now_s) == 15
