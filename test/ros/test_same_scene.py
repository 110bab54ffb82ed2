"""One bag to the nodes and to replay: a golden run tests the robot's own code."""

import json
from dataclasses import replace

import numpy as np
import pytest
from sensor_msgs.msg import LaserScan, PointCloud2
from vision_msgs.msg import Detection3DArray

from amr_trt.cli.main import main
from amr_trt.replay.scene.stored import StoredScene
from amr_trt.sources.bags.bag import Bag
from replay import drives
from support.bags import START_NS, write_bag
from support.scene_drivers import Drivers, points_in, stamp_of
from support.scenes import Thing

FRAMES, BLACK, NO_DEPTH = 26, (8, 9), (13,)
ON = ("track", "depth", "detections_3d", "obstacles")


def recorded(folder):
    """A low box passes below the view. Two frames are black, and one has no depth."""
    box, shots = Thing(2.3, -0.1, None, 0.4, 0.2, 0.3), []
    for number in range(FRAMES):
        things = [Thing(5 - number / 20, 0.8), drives.PALLET, box]
        pose = number * 0.07, 0, number * 0.005
        shots.append(drives.CAMERA.render(things, pose, START_NS + number * drives.PERIOD_NS))

    def entries():
        for entry in drives.entries(shots):
            number = (entry.logged_ns - START_NS) // drives.PERIOD_NS
            if entry.topic == drives.IMAGE and number in BLACK:
                entry = entry._replace(message=replace(entry.message, data=entry.message.data * 0))
            if entry.topic != drives.DEPTH or number not in NO_DEPTH:
                yield entry

    return write_bag(folder / "bag", entries())


def test_the_nodes_publish_what_replay_stores(robot, tmp_path):
    bag, model, floor = (
        recorded(tmp_path),
        drives.colour_detector(tmp_path),
        drives.floor_model(tmp_path),
    )
    flags = [f"--{key.replace('_', '-')}" for key in ON]
    words = "replay", bag, "--model", model, "--backend", "cpu", "--floor-model", floor, *flags
    assert main([*map(str, words), "--out", str(tmp_path / "out")]) == 0
    lines = [*map(json.loads, (tmp_path / "out/detections.jsonl").read_text().splitlines())]

    settings = {"models": ["boxes", "floor"], "floor.model": floor, "floor_model": "floor"}
    remaps = "-r", "/tf:=tf", "-r", "/tf_static:=tf_static"
    robot.run(model, *remaps, max_age_s=0, timeout_s=60, **settings, **dict.fromkeys(ON, True))
    drivers = Drivers(robot.node, drives.CAMERA, tf="tf")
    to = {drives.IMAGE: drivers.image, drives.DEPTH: drivers.depth, drives.INFO: drivers.info}
    to["/tf"] = drivers.tf
    kinds = {"obstacles": PointCloud2, "floor_scan": LaserScan, "detections_3d": Detection3DArray}
    heard = {name: robot.heard(name, kind) for name, kind in kinds.items()}
    heard["boxes"] = robot.heard("boxes/detections")
    robot.until(lambda: all(each.get_subscription_count() for each in to.values()))
    robot.spin(2)  # For the nodes to find our subscriptions, and the latched mount.

    def published(name, line):
        return next((m for m in heard[name] if stamp_of(m) == line["stamp_ns"]), None)

    opened = Bag(bag)
    messages = [m for m in opened.messages(opened.counts) if m.topic.name in to]
    for number, line in enumerate(lines):
        own = [m for m in messages if (m.logged_ns - START_NS) // drives.PERIOD_NS == number]
        for message in sorted(own, key=lambda message: message.topic.name == drives.IMAGE):
            robot.spin(0.15 * (message.topic.name == drives.IMAGE))  # Odometry is there first.
            to[message.topic.name].publish(bytes(message.cdr()))
        given = {"obstacles": "obstacles", "floor_scan": "scan", "detections_3d": "frame_3d"}
        due = ["boxes", *(name for name, key in given.items() if key in line)]
        robot.until(lambda due=due, line=line: all(published(name, line) for name in due))
    robot.spin(0.5)

    assert [n for n, line in enumerate(lines) if "obstacles" not in line] == [*BLACK, *NO_DEPTH]
    for line in lines:
        scene, found = StoredScene.of(line), line["detections"]
        ids = [str(each["id"] or "") for each in found]
        assert [each.id for each in published("boxes", line).detections] == ids
        assert [bool(published(name, line)) for name in given] == [
            k in line for k in given.values()
        ]
        if placed := published("detections_3d", line):
            centres = [each.bbox.center.position for each in placed.detections]
            expected = [each["centre_m"] or [np.nan] * 3 for each in found]
            np.testing.assert_allclose([(p.x, p.y, p.z) for p in centres], expected, atol=1e-3)
        if scan := published("floor_scan", line):
            ranges_m = np.nan_to_num(scan.ranges, posinf=scan.range_max)
            assert np.hypot(*scene.spaces["scan"].clear_m.T) == pytest.approx(ranges_m, abs=0.006)
        if cloud := published("obstacles", line):
            marks_m = points_in(cloud) @ drives.CAMERA.turn.as_matrix()[:2].T
            apart_m = np.abs(marks_m[:, None] - scene.spaces["obstacles"].all_m).max(2)
            assert max(apart_m.min(0).max(), apart_m.min(1).max()) < 0.026  # Stored by its cell.
    assert np.hypot(*scene.spaces["obstacles"].remembered_m.T).min() < 0.5
