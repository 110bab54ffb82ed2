"""The scan and the grid, in rendered scenes."""

import numpy as np
import pytest

from amr_trt.core.results import Mask
from support.scenes import LENSES, Camera, Thing

CAMERA = Camera()


def free_space(things, camera=CAMERA, paint=lambda classes: None, **settings):
    result = camera.render(things).floor()
    paint(result.detections.masks[0].classes)
    return camera.scene(floor_model="floor", **settings).process(result)


def bearings(scan):
    return scan.angle_min_rad + scan.angle_step_rad * np.arange(len(scan.ranges_m))


def cell(grid, x, y):
    column, row = ((np.array([x, y]) - grid.origin_m[:2]) // grid.resolution_m).astype(int)
    return grid.cells[row, column]


def wall(range_m):
    return Thing(0.2 + range_m + 0.5, 0, None, width_m=40, length_m=1)


@pytest.mark.parametrize("roll_deg", [0, 180])
@pytest.mark.parametrize("lens", LENSES)
def test_every_range_to_a_wall_is_within_3_percent(lens, roll_deg):
    camera = Camera(lens, rpy_deg=(roll_deg, 15, 0))
    for range_m in (1.5, 3, 5):
        scan = free_space([wall(range_m)], camera).scan
        hit = np.isfinite(scan.ranges_m)
        assert hit[np.abs(bearings(scan)) < 0.5].all()
        worst = np.abs(scan.ranges_m[hit] * np.cos(bearings(scan)[hit]) / range_m - 1).max()
        print(f"at {range_m} m: {worst:.1%}")
        assert worst < 0.03


def test_a_side_camera_gives_its_own_level_frame():
    camera = Camera(xyz_m=(0.1, 0.3, 0.8), rpy_deg=(0, 20, 90))
    outputs = free_space([Thing(-0.9, 3.3)], camera)
    nearest = np.nanargmin(outputs.scan.ranges_m)
    assert outputs.scan.ranges_m[nearest] == pytest.approx(np.hypot(1, 3) - 0.25, 0.03)
    assert bearings(outputs.scan)[nearest] == pytest.approx(np.arctan2(1, 3), abs=0.04)
    assert outputs.level.child == outputs.scan.frame_id == "front_optical_level"
    assert outputs.level.translation_m[:2] == (0.1, 0.3)
    np.testing.assert_allclose(outputs.level.rotation, (0, 0, 0.5**0.5, 0.5**0.5))


def test_the_grid_has_floor_a_foot_and_an_unknown_shadow():
    grid = free_space([Thing(3.2, 1.0, width_m=0.6, length_m=0.55)]).grid
    assert cell(grid, 2.0, 0.7) == cell(grid, 4.5, -1.5) == 0
    assert cell(grid, 2.725, 1.0) == 100
    assert cell(grid, 4.5, 1.5) == cell(grid, 1.5, 2.5) == cell(grid, 5.5, -3) == -1


def test_only_floor_seen_to_the_end_is_free():
    assert np.isposinf(free_space([]).scan.ranges_m[30:-30]).all()
    steep = free_space([], Camera(rpy_deg=(0, 60, 0)))  # Its view ends at 1.8 m.
    assert np.isnan(steep.scan.ranges_m).all() and (steep.grid.cells == 0).any()

    def crop(classes):
        classes[:, :250] = 255

    outputs = free_space([], paint=crop)
    angles = bearings(outputs.scan)
    assert np.isnan(outputs.scan.ranges_m[angles > 0.25]).all()
    assert np.isposinf(outputs.scan.ranges_m[(angles < 0.1) & (angles > -0.5)]).all()
    assert (cell(outputs.grid, 3, 1.5), cell(outputs.grid, 3, -1.5)) == (-1, 0)


def test_the_robots_body_is_neither_obstacle_nor_floor():
    def body(classes):
        classes[400:] = classes[200:, :150] = 0

    assert np.nanmax(free_space([wall(4)], paint=body).scan.ranges_m) < 2
    polygons = ("0,0.83 1,0.83 1,1 0,1", "(0, 0.41), (0.24, 0.41), (0.24, 1), (0, 1)")
    outputs = free_space([wall(4)], paint=body, ignore_polygons=polygons)
    angles, ranges_m = bearings(outputs.scan), outputs.scan.ranges_m
    assert ranges_m[len(angles) // 2] == pytest.approx(4, 0.03) and np.nanmin(ranges_m) > 3.9
    assert np.isnan(ranges_m[angles > 0.5]).all()
    assert (cell(outputs.grid, 1.1, 0), cell(outputs.grid, 1.6, 0)) == (-1, 0)


def test_floor_classes_may_come_from_several_heads():
    result = CAMERA.render([]).floor()
    lanes = np.zeros((480, 640), np.uint8)
    lanes[300:310], result.detections.masks[0].classes[300:310] = 1, 0
    result.detections.masks += (Mask("ll", ("background", "lane"), lanes),)
    assert np.nanmin(CAMERA.scene(floor_model="x").process(result).scan.ranges_m) < 3
    both = CAMERA.scene(floor_model="x", floor_classes=("drivable", "lane"), grid=False)
    outputs = both.process(result)
    assert np.nanmin(outputs.scan.ranges_m) == np.inf and outputs.grid is None
