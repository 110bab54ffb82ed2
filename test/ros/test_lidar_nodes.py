"""Lidars through the real nodes: fused boxes, obstacles, health and incidents."""

import json
import re
import time
from dataclasses import replace

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import PointCloud2
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection3DArray

from amr_trt.cli.main import main
from amr_trt.core.errors import UserError
from amr_trt.ros.names import message_class
from amr_trt.ros.scene.messages import transform_message
from replay import drives
from replay.test_lidars import lidar_bag
from support.lidars import Lidar
from support.scene_drivers import Drivers, points_in
from support.scenes import Thing

CAMERA, WALL = drives.CAMERA, Thing(8, 0, None, 30, 6, 1)
SPINNING, PLANAR = Lidar(columns=360), Lidar((0,), (0.1, 0, 0.2), frame_id="laser")
PATIENT = {"timeout_s": 20, "max_age_s": 10, "frozen_s": 0, "lidar_max_age_s": 10}
CAMERA_WORDS = "camera|image|picture|large frames|send frames|`(covered_s|frozen_s|max_age_s|xyz_m)"


class LidarDriver:
    def __init__(self, node, lidar, topic, things, mounted=True):
        self.turn = lidar.render(things)
        self.out = node.create_publisher(message_class(self.turn.type), topic, 1)
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        if mounted:
            mount = TFMessage(transforms=[transform_message(lidar.mount, 0)])
            node.create_publisher(TFMessage, "/tf_static", latched).publish(mount)

    def send(self, stamp_ns=0, noise_m=0.003, scale=1):
        ranges_m = self.turn.ranges_m * scale
        ranges_m = ranges_m + np.random.default_rng().normal(0, noise_m, ranges_m.shape)
        stamp_ns = stamp_ns or time.time_ns()
        self.out.publish(replace(self.turn, stamp_ns=stamp_ns, ranges_m=ranges_m).message())


def values_of(status):
    return {pair.key: pair.value for pair in status.values}


def test_two_lidars_range_a_box_and_mark_what_no_camera_sees(robot, backend, tmp_path):
    """The pitch is 2° off, which puts the feet a quarter of a metre away."""
    on = {"detections_3d": True, "obstacles": True, "lidars": ["top", "low"], "backend": backend}
    on |= {
        "camera_xyz_m": [*map(float, CAMERA.xyz_m)],
        "camera_rpy_deg": [0.0, CAMERA.rpy_deg[1] + 2.0, 0.0],
    }
    on |= {"low.lidar_topic": "scan", "lidar_timeout_s": 20, "odom_frame": ""}
    robot.run(
        drives.colour_detector(tmp_path), incident_folder=str(tmp_path / "in"), **on, **PATIENT
    )
    person, crate = Thing(3.5, 0), Thing(-2, 0, None, 0.6, 1, 0.6)
    things, camera = [person, crate, WALL], Drivers(robot.node, CAMERA)
    top = LidarDriver(robot.node, SPINNING, "top/lidar", things)
    low = LidarDriver(robot.node, PLANAR, "scan", things)
    shot = CAMERA.render(things)
    placed = robot.heard("detections_3d", Detection3DArray)
    clouds = [robot.heard(f"{n}/lidar/obstacles", PointCloud2) for n in ("top", "low")]
    filtered = robot.heard("top/lidar/filtered", PointCloud2)

    def send():
        top.send((stamp_ns := time.time_ns()) - 50_000_000), low.send(stamp_ns - 50_000_000)
        camera.send(replace(shot, stamp_ns=stamp_ns))

    def ranged():
        found = [each.bbox.center.position.x for each in placed[-1].detections] if placed else []
        return filtered and all(clouds) and found[:1] == [pytest.approx(person.x, abs=0.12)]

    robot.until(ranged, send, 0.1)
    for lidar, cloud in zip((SPINNING, PLANAR), clouds, strict=True):
        assert cloud[-1].header.frame_id == lidar.frame_id
        assert crate.range_from(*(points_in(cloud[-1]) + lidar.xyz_m)[:, :2].T).min() < 0.1
    assert points_in(filtered[-1])[:, 2].min() > 0.05  # The floor is gone.
    robot.status("postprocess: lidar low", lambda s: values_of(s)["state"] == "ok", send)
    incident = robot.call(Trigger, "save_incident", Trigger.Request(), send).message
    assert robot.interrupt() == 0 and "Traceback" not in robot.log

    assert (
        main(
            ["replay", incident, "--draw-lidar", "--backend", "cpu", "--out", str(tmp_path / "out")]
        )
        == 0
    )
    assert len(json.loads((tmp_path / "out/run.json").read_text())["lidars"]) == 2
    assert '"placed_by":"lidar"' in (tmp_path / "out/detections.jsonl").read_text().replace(" ", "")


def test_a_live_replay_plays_the_lidar(robot, tmp_path):
    bag = lidar_bag(tmp_path / "bag", frames=25)
    on = {"lidar": True, "obstacles": True, "use_sim_time": True}
    robot.run(drives.colour_detector(tmp_path), **on, **PATIENT)
    marks = robot.heard("lidar/obstacles", PointCloud2)
    robot.status("postprocess: lidar")
    assert main(["replay", str(bag), "--live", "--namespace", robot.namespace]) == 0
    assert len(points_in(robot.until(lambda: marks)[-1])) > 10


def test_each_fault_of_a_lidar_is_named_and_blinds_the_robot(robot, tmp_path):
    quick = {"lidar_timeout_s": 0.6, "lidar_frozen_s": 0.3, "lidar_covered_s": 0.3}
    robot.run(drives.colour_detector(tmp_path), lidar_topic="scan", odom_frame="", **quick)
    lidar = LidarDriver(robot.node, PLANAR, "scan", [WALL])
    LidarDriver(robot.node, PLANAR, "other_scan", [WALL])
    loose = replace(lidar.turn, lidar=replace(PLANAR, frame_id="nowhere"))
    cut = lidar.turn.message()[:-400]

    def without_a_pose():
        turn, lidar.turn = lidar.turn, loose
        lidar.send()
        lidar.turn = turn

    for fault, send in {
        "": lidar.send,
        "frozen": lambda: lidar.send(noise_m=0),
        "covered": lambda: lidar.send(scale=0.005),
        "old_stamps": lambda: lidar.send(time.time_ns() - 5 * 10**9),
        "no_scene": without_a_pose,
        "malformed": lambda: lidar.out.publish(cut),
        "silent": lambda: None,
    }.items():
        level = DiagnosticStatus.ERROR if fault else DiagnosticStatus.OK

        def shows(status, wanted=(fault, level)):
            return (values_of(status)["fault"], status.level) == wanted

        said = robot.status("postprocess: lidar", shows, send).message
        assert not re.search(CAMERA_WORDS, said), said
    lost = robot.status("postprocess", lambda status: "they are lost" in status.message).message
    assert not re.search(CAMERA_WORDS, lost.partition("Check the lidar")[2].partition("room.")[0])
    robot.status("postprocess: lidar", lambda status: "No sweeps from" in status.message)
    robot.node.destroy_publisher(lidar.out)
    robot.status("postprocess", lambda s: f"these: {robot.namespace}/other_scan" in s.message)


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"lidars": ["a", "b"], "lidar_topic": "scan"}, "for two lidars"),
        ({"lidar_topic": "a b"}, "`lidar_topic`"),
        ({"lidar": True, "cameras": ["lidar"]}, "Rename the camera"),
    ],
)
def test_lidars_that_cannot_work_are_refused(robot, values, said):
    with pytest.raises(UserError, match=said):
        robot.host(values)
