"""The real nodes, the real watchdog and the real Nav2, from a picture to the base's command."""

import cv2
import numpy as np
import pytest
import yaml
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Bool

from amr_trt.cli.main import main
from replay.drives import CAMERA, colour_detector
from replay.test_lidars import WALL, lidar_bag
from support.lidars import OS64, Lidar
from support.nav2 import RADIUS_M, SPEED_MPS, Nav2, distro, missing
from support.rig import STEP_S, driven
from support.scene_drivers import Drivers, stamp_of
from support.scenes import Thing

pytestmark = pytest.mark.skipif(bool(missing()), reason=missing())

BOX = Thing(3.5, 0, None, 0.5, 0.2, 0.4)
RANDOM = np.random.default_rng(0)


def test_a_taped_lens_stops_the_base_and_a_low_box_is_not_hit(tmp_path):
    with Nav2() as nav2:
        nav2.hand_over()
        (tmp_path / "board").mkdir()
        nav2.run("watchdog", "--root", tmp_path / "board")
        model = "--model", colour_detector(tmp_path), "--backend", "cpu"
        nav2.run("run", *model, obstacles=True, depth=True, robot_radius_m=RADIUS_M)
        drivers, clouds = Drivers(nav2.node, CAMERA), []
        nav2.node.create_subscription(PointCloud2, "obstacles", clouds.append, 1)

        def step(taped=False):
            nav2.move(STEP_S, driven(nav2.pose, *nav2.velocity), nav2.velocity)
            shot = CAMERA.render([BOX], nav2.pose, nav2.now_ns)
            picture = np.full_like(shot.picture, 90) if taped else shot.picture
            drivers.send(shot, cv2.add(picture, RANDOM.integers(0, 3, picture.shape, np.uint8)))
            nav2.spin(lambda: clouds and stamp_of(clouds[-1]) == nav2.now_ns, 0.1 if taped else 0.5)
            return nav2.command()[0]

        nav2.follow([(0, 0), (6, 0)])
        assert any(step() > 0.99 * SPEED_MPS for _ in range(300))
        speeds = [step(taped=True) for _ in range(40)]
        assert not any(speeds[12:]) and nav2.pose[0] < 2
        speeds = [step() for _ in range(200)]
        assert not any(speeds[-30:]) and 0.1 < BOX.range_from(*nav2.pose[:2]) - RADIUS_M < 0.7


def test_the_files_of_init_mark_and_wipe_for_a_lidar_and_stop_without_it(tmp_path):
    """It hangs upside down and aslant, and the crate is behind the camera."""
    lidar, crate = Lidar(OS64, (0.1, 0.1, 0.9), (180, 8, 130), 512), Thing(-1.5, 1, None, 1, 1, 0.6)
    bag, model = lidar_bag(tmp_path / "bag", [("/points", lidar)]), colour_detector(tmp_path)
    flags = "--model", model, "--out", (out := tmp_path / "robot"), "--robot-radius-m", RADIUS_M
    assert main(["init", *map(str, (bag, *flags))]) == 0
    keys = yaml.safe_load((out / f"nav2_{distro()}.yaml").read_text())
    with Nav2(keys, site=np.zeros((400, 400), np.int8)) as nav2:
        nav2.hand_over()
        (tmp_path / "board").mkdir()
        nav2.run("watchdog", "--root", tmp_path / "board")
        nav2.run("run", "--backend", "cpu", "--ros-args", "--params-file", out / "perception.yaml")
        drivers, clouds, locks = Drivers(nav2.node, CAMERA, "front"), [], []
        nav2.node.create_subscription(Bool, "motion_lock", locks.append, 1)
        nav2.mount(lidar.frame_id, lidar.xyz_m, lidar.mount.rotation)
        nav2.node.create_subscription(PointCloud2, "lidar/obstacles", clouds.append, 1)
        sweeps = nav2.node.create_publisher(PointCloud2, "points", 1)

        def step(*things):
            turn = lidar.render(things, nav2.pose, nav2.now_ns, nav2.velocity)
            nav2.move(STEP_S, driven(nav2.pose, *nav2.velocity), nav2.velocity)
            shot = CAMERA.render([], nav2.pose, nav2.now_ns)
            noise = RANDOM.integers(0, 3, shot.picture.shape, np.uint8)
            drivers.send(shot, cv2.add(shot.picture, noise))
            if things:
                sweeps.publish(turn.message())
            nav2.spin(lambda: clouds and stamp_of(clouds[-1]) == turn.stamp_ns, 0.3)
            return nav2.command()[0]

        def ranges_m():
            return [crate.range_from(*nav2.cells(each).T) for each in ("local", "global")]

        assert any([step(WALL, crate), min(map(len, ranges_m()))][1] > 20 for _ in range(300))
        assert max(map(max, ranges_m())) < 0.1
        assert any([step(WALL), max(map(len, ranges_m()))][1] == 0 for _ in range(60))
        nav2.follow([(0, 0), (6, 0)])
        assert any(step(WALL) > 0.99 * SPEED_MPS for _ in range(100))
        assert not any([step() for _ in range(25)][12:])
        assert any([step(), locks[-1].data][1] for _ in range(100))
