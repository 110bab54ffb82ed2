"""A scene's subscriptions and publishers, through real rclpy."""

import array
from dataclasses import replace
from functools import partial
from itertools import count
from time import monotonic

import numpy as np
import pytest
from geometry_msgs.msg import TransformStamped
from nav2_msgs.msg import SpeedLimit
from nav2_msgs.srv import ClearCostmapAroundRobot, ClearEntireCostmap
from nav_msgs.msg import OccupancyGrid
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo, Image, LaserScan, PointCloud2
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from amr_trt.core.checks import Checks
from amr_trt.core.health import Problem
from amr_trt.core.results import Selection
from amr_trt.ros.scene.camera import InfoSubscription, SceneTopics
from amr_trt.ros.scene.messages import pack_objects, transform_message
from amr_trt.ros.scene.robot import RobotTopics
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.perceiver import CameraSetup, Perceiver
from amr_trt.scene.records import Objects
from support.scene_drivers import Drivers, points_in, stamp_of
from support.scenes import BASE, OPTICAL, Camera, Costmap, Thing

CAMERA = Camera("plumb_bob", 320, 240)
WALL = Thing(8, 0, None, 30, 3, 1)
POSE = {"camera_xyz_m": CAMERA.xyz_m, "camera_rpy_deg": CAMERA.rpy_deg}
# A busy machine must not pass for a dead camera.
PATIENT = {"people_stale_s": 10, "people_hold_s": 0.1, "people_recover_s": 0.2}


def shared_by(robot, **cameras):
    """The noise-free renderings would pass for a frozen camera."""
    setups = {name: CameraSetup(config, checks=Checks(0, 0, 0)) for name, config in cameras.items()}
    robot.faults = []
    shared = RobotTopics(robot.node, Perceiver(setups, monotonic), robot.faults.append)
    robot.callback(shared.close)
    return shared


class Rig:
    """One camera's drivers and its scene, with a perfect model between them."""

    def __init__(self, robot, shared=None, name="", encoding="16UC1", **settings):
        self.robot, self.drivers = robot, Drivers(robot.node, CAMERA, name, encoding)
        self.shared = shared or shared_by(robot, **{name: SceneConfig(**settings)})
        self.name, self._stamps = name, count(10**9, 10**8)
        self.topics = SceneTopics(robot.node, name, self.shared)
        robot.callback(self.topics.close)
        self.topics.start()

    @property
    def blind(self):
        return isinstance(self.topics.sight(), Problem)

    def next(self, shot):
        return replace(shot, stamp_ns=next(self._stamps))

    def hand(self, result):
        result = replace(result, camera=self.name)
        sighting = self.shared.perceiver.sighting(result, Selection(), monotonic())
        self.shared.worker.post(self.name, sighting)

    def show(self, things, until, floor=False, yaw=0):
        shot = CAMERA.render(things, (0, 0, yaw))

        def frame():
            now = self.next(shot)
            self.drivers.send(now)
            self.hand(now.floor() if floor else now.boxes())

        found = self.robot.until(until, frame, 0.05)
        assert not self.robot.faults
        return found


def last(heard, condition=lambda message: True):
    return lambda: heard and condition(heard[-1]) and heard[-1]


@pytest.mark.parametrize("encoding", ["16UC1", "32FC1"])
def test_a_person_is_placed_marked_and_cleared(robot, encoding):
    outputs = {"detections_3d": True, "obstacles": True, "speed_limit": True}
    rig = Rig(robot, None, "front", encoding, track=True, depth=True, **outputs, **PATIENT)
    marks, rays, velocities = (
        robot.heard(f"front/{name}", PointCloud2)
        for name in ("obstacles", "clearing", "velocities")
    )
    boxes = robot.heard("front/detections_3d", Detection3DArray)
    markers = robot.heard("front/markers", MarkerArray)
    limits, costmap = robot.heard("speed_limit/people", SpeedLimit), Costmap(CAMERA)
    person, moving = Thing(2.95, 0), last(velocities, lambda cloud: cloud.width)
    slowed = last(limits, lambda limit: 55 < limit.speed_limit < 60)
    drawn = last(markers, lambda message: len(message.markers) > 1)
    rig.show([person, WALL], lambda: marks and rays and boxes and drawn() and moving() and slowed())

    assert marks[-1].header.frame_id == OPTICAL and stamp_of(marks[-1]) % 10**8 == 0
    cells = costmap.update(points_in(marks[-1]), points_in(rays[-1]))
    assert len(cells) > 5 and person.range_from(*cells.T).max() < 0.1
    (found,) = boxes[-1].detections
    assert (found.header.frame_id, found.id) == ("odom", "1")
    assert found.bbox.center.position.x == pytest.approx(2.95, abs=0.1)
    (point,) = points_in(moving())
    assert np.abs(point[3:6]).max() < 0.1 and point[6:].view(np.int32) == 1
    kinds = [marker.type for marker in drawn().markers[1:]]
    assert kinds == [Marker.CUBE, Marker.TEXT_VIEW_FACING]

    marks.clear()
    empty, free = (
        last(marks, lambda cloud: not cloud.width),
        last(limits, lambda m: m.speed_limit == 100),
    )
    rig.show([WALL], lambda: empty() and free() and stamp_of(rays[-1]) >= stamp_of(marks[-1]))
    assert len(costmap.update(points_in(marks[-1]), points_in(rays[-1]))) == 0
    assert all(limit.percentage and limit.speed_limit >= 15 for limit in limits)


def test_free_space_comes_in_a_frame_that_tf_is_told_of(robot):
    rig = Rig(robot, floor_model="floor", **POSE)
    scans, grids = robot.heard("floor_scan", LaserScan), robot.heard("floor_grid", OccupancyGrid)
    rig.show([Thing(3.7, 0, None, 2, 1, 1)], lambda: scans and grids, floor=True)
    scan, grid = scans[-1], grids[-1]
    assert scan.ranges[len(scan.ranges) // 2] == pytest.approx(3, 0.03)
    last_angle = scan.angle_min + scan.angle_increment * (len(scan.ranges) - 1)
    assert scan.angle_max == pytest.approx(last_angle) and np.isinf(scan.ranges).any()
    y, x = np.nonzero(np.reshape(grid.data, (grid.info.height, grid.info.width)) == 100)
    origin = grid.info.origin.position
    np.testing.assert_allclose(origin.x + (x + 0.5) * grid.info.resolution, 3, atol=0.1)
    assert np.abs(origin.y + (y + 0.5) * grid.info.resolution).max() < 1.1

    latched = []
    qos = QoSProfile(depth=10, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    robot.node.create_subscription(
        TFMessage, "/tf_static", lambda m: latched.extend(m.transforms), qos
    )
    (ours,) = robot.until(lambda: [t for t in latched if t.child_frame_id == scan.header.frame_id])
    assert (ours.header.frame_id, ours.transform.translation.x) == ("base_footprint", 0.2)


def test_the_limit_is_the_lowest_of_all_cameras_and_goes_on_when_they_stop(robot):
    limits = robot.heard("speed_limit/people", SpeedLimit)
    patient = SceneConfig(speed_limit=True, odom_frame="", **PATIENT)
    strict = replace(patient, people_stale_s=1, people_min_percent=20)
    front = Rig(robot, shared_by(robot, front=patient, rear=strict), "front")
    front.show([], last(limits, lambda limit: limit.speed_limit == 100))
    rear = Rig(robot, front.shared, "rear")
    front.show([], last(limits, lambda limit: limit.speed_limit == 20))
    rear.show([], last(limits, lambda limit: limit.speed_limit == 100))
    robot.until(last(limits, lambda limit: limit.speed_limit == 20))
    limits.clear()
    robot.until(lambda: len(limits) >= 3)
    assert max(limit.speed_limit for limit in limits) <= 20
    assert robot.node.count_publishers(f"{robot.namespace}/speed_limit/people") == 1


def test_two_poses_for_one_frame_are_refused(robot):
    config = SceneConfig(obstacles=True, odom_frame="", **POSE)
    shared = shared_by(robot, front=config, rear=replace(config, camera_rpy_deg=(0.0, 15.0, 180.0)))
    front, rear = Rig(robot, shared, "front"), Rig(robot, shared, "rear")
    ahead, behind = (robot.heard(f"{name}/obstacles", PointCloud2) for name in ("front", "rear"))
    front.show([], lambda: ahead)
    rear.show([], lambda: "a `frame_id` of their own" in rear.topics.problems.recent)
    ahead.clear()
    front.show([], lambda: ahead)
    assert rear.blind and not front.blind and not behind


def test_camera_info_that_was_latched_before_we_started_is_read(robot):
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    lens = robot.camera("camera_info", CameraInfo, latched)
    lens.publish(CameraInfo(width=CAMERA.width, height=CAMERA.height, k=CAMERA.info.k))
    heard = []
    robot.callback(InfoSubscription(robot.node, "camera_info", heard.append, heard.append).close)
    assert robot.until(lambda: heard)[0].width == CAMERA.width
    robot.until(lambda: lens.get_subscription_count() == 1)


def test_tf_and_camera_info_need_no_executor_and_no_tf_is_lost(robot):
    """Nothing spins the node here."""
    rig, infos, stamps = Rig(robot, obstacles=True), [], []
    rig.topics.heard_info.subscribe(infos.append)
    rig.shared.heard_tf.subscribe(lambda static, message: stamps.append(message))
    robot.executor.remove_node(robot.node)
    lens, tf = robot.camera("camera_info", CameraInfo), robot.camera("/tf", TFMessage, 100)
    robot.until(lambda: infos and tf.get_subscription_count(), lambda: lens.publish(CameraInfo()))
    for sec in range(50):
        message = TFMessage(transforms=[TransformStamped(child_frame_id=robot.namespace)])
        message.transforms[0].header.stamp.sec = sec
        tf.publish(message)

    def ours():
        moves = (move for message in stamps for move in message.transforms)
        return [move.header.stamp.sec for move in moves if move.child_frame_id == robot.namespace]

    robot.until(lambda: ours() == [*range(50)])
    assert not robot.faults


def test_a_bug_in_hearing_camera_info_is_a_fault(robot):
    rig, lens = Rig(robot, obstacles=True), robot.camera("camera_info", CameraInfo)
    rig.topics.heard_info.subscribe(lambda message: 1 / 0)
    faults = robot.until(lambda: robot.faults, lambda: lens.publish(CameraInfo()), 0.05)
    assert isinstance(faults[0], ZeroDivisionError)


def test_a_recovery_and_an_operator_forget_through_the_services(robot):
    rig, marks = Rig(robot, obstacles=True, depth=True), robot.heard("obstacles", PointCloud2)
    near, far = Thing(1.5, 0.5, None, 0.3, 0.3), Thing(3, 0, None, 0.3, 0.3)
    rig.show([near, far, WALL], last(marks, lambda cloud: cloud.width > 10))

    def left():
        """After a turn that puts both out of view."""
        marks.clear()
        rig.show([WALL], lambda: len(marks) > 2, yaw=turn)
        ranges_m = np.hypot(*CAMERA.turn.apply(points_in(marks[-1]))[:, :2].T)
        return [bool((ranges_m < 2.2).any()), bool(((ranges_m > 2.2) & (ranges_m < 4)).any())]

    for turn in np.linspace(0, 1.5, 50):
        marks.clear()
        rig.show([near, far, WALL], lambda: marks, yaw=turn)
    around = ClearCostmapAroundRobot.Request(reset_distance=4.0)
    robot.call(ClearEntireCostmap, "obstacles/forget", ClearEntireCostmap.Request())
    robot.call(ClearCostmapAroundRobot, "obstacles/forget_around", around)
    assert left() == [True, True]
    robot.call(ClearCostmapAroundRobot, "obstacles/reset_around", around)
    assert left() == [False, True]
    assert robot.call(Trigger, "obstacles/reset", Trigger.Request()).success
    assert left() == [False, False]
    assert not robot.call(Trigger, "obstacles/leave_dock", Trigger.Request()).success


def test_silence_on_tf_is_named(robot):
    rig = Rig(robot, obstacles=True, base_frame="elsewhere")
    heard, rig.drivers.tf = rig.drivers.tf, robot.camera("tf", TFMessage)
    rig.show([], lambda: "Nothing has come on /tf." in rig.topics.problems.recent)
    rig.drivers.tf = heard
    rig.show([], lambda: rig.topics.problems.recent.endswith("or set `camera_xyz_m`."))


def test_a_result_waits_for_its_depth_and_bad_depth_is_named(robot, monkeypatch):
    monkeypatch.setattr("amr_trt.scene.waiting.WAIT_NS", 60 * 10**9)
    rig, marks = Rig(robot, obstacles=True, depth=True), robot.heard("obstacles", PointCloud2)
    # One stamp until it is answered: no result waits for depth that has fallen far behind.
    first = rig.next(CAMERA.render([WALL]))
    robot.until(lambda: marks, lambda: (rig.drivers.send(first), rig.hand(first.boxes())), 0.05)
    shot = rig.next(CAMERA.render([Thing(3, 0, None), WALL]))
    # Odometry first. Depth has a thread of its own, and would overtake it.
    odometry = TFMessage(transforms=[transform_message(shot.odometry, shot.stamp_ns)])
    newest_ns = partial(rig.shared.perceiver.transforms.newest_ns, "odom", BASE)
    robot.until(lambda: newest_ns() == shot.stamp_ns, lambda: rig.drivers.tf.publish(odometry))
    rig.hand(shot.boxes())
    robot.until(lambda: rig.shared.perceiver.waits)
    answer = last(marks, lambda cloud: stamp_of(cloud) == shot.stamp_ns)
    assert robot.until(answer, lambda: rig.drivers.send(shot)).width > 5
    assert not rig.blind

    def colour():
        pixel = array.array("B", [1, 2, 3])
        rig.drivers.depth.publish(Image(width=1, height=1, step=3, encoding="bgr8", data=pixel))
        rig.hand(rig.next(shot).boxes())

    robot.until(lambda: "expected 16UC1" in rig.topics.problems.recent, colour, 0.05)
    robot.until(lambda: rig.blind, colour, 0.05)
    assert stamp_of(marks[-1]) == shot.stamp_ns


def test_a_slow_camera_waits_for_depth_but_not_for_its_next_frame(robot, monkeypatch):
    monkeypatch.setattr("amr_trt.scene.waiting.WAIT_NS", 60 * 10**9)
    rig, marks = Rig(robot, obstacles=True, depth=True), robot.heard("obstacles", PointCloud2)
    rig._stamps = count(10**9, 10**9)
    shot = CAMERA.render([WALL])
    for depth_first in (True, True, False):
        shot = rig.next(shot)
        if not depth_first:
            rig.hand(shot.boxes())

        def frame(shot=shot, depth_first=depth_first):
            rig.drivers.send(shot)
            if depth_first:
                rig.hand(shot.boxes())

        robot.until(last(marks, lambda cloud, at=shot.stamp_ns: stamp_of(cloud) == at), frame, 0.05)

    monkeypatch.setattr("amr_trt.scene.waiting.WAIT_NS", 10**8)
    rig.hand(rig.next(shot).boxes())
    robot.until(lambda: rig.blind)


def test_what_is_off_opens_no_topic(robot):
    def opened():
        read = robot.node.get_subscriber_names_and_types_by_node("robot", robot.namespace)
        return len([*robot.node.publishers]), len(read)

    before, shared = opened(), shared_by(robot, off=SceneConfig(), on=SceneConfig(obstacles=True))
    SceneTopics(robot.node, "off", shared)
    assert opened() == before
    topics = SceneTopics(robot.node, "on", shared)
    assert opened() == (before[0] + 3, before[1] + 3)
    topics.close()
    shared.close()
    assert opened() == before


@pytest.mark.parametrize("frame_id", ["", "odom", "odom_ü1"])
def test_rclpy_reads_our_packed_boxes(frame_id):
    labels, ids = ["x" * length for length in range(1, 10)], np.array([-1, *10 ** np.arange(8)])
    centres, sizes = np.random.default_rng(0).random((2, 9, 3))
    centres[0] = np.nan
    objects = Objects(frame_id, labels, sizes[:, 0], ids, [], centres, sizes, sizes[:, 0], None)
    message = deserialize_message(pack_objects(objects, 7 * 10**9 + 9), Detection3DArray)
    assert (stamp_of(message), message.header.frame_id) == (7 * 10**9 + 9, frame_id)
    assert [found.id for found in message.detections] == ["", *map(str, ids[1:])]
    for found, label, centre, size in zip(message.detections, labels, centres, sizes, strict=True):
        (result,), box = found.results, found.bbox
        assert (result.hypothesis.class_id, result.hypothesis.score) == (label, size[0])
        assert found.header == message.header and [box.size.x, box.size.y, box.size.z] == [*size]
        for pose in (box.center, result.pose.pose):
            np.testing.assert_equal([pose.position.x, pose.position.y, pose.position.z], centre)
            assert pose.orientation.w == 1
