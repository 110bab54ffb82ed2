"""Tags through the real nodes."""

import array
import gc
import weakref
from itertools import count

import cv2
import numpy as np
import psutil
import pytest
from geometry_msgs.msg import PoseStamped
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_srvs.srv import SetBool, Trigger
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection3DArray

from amr_trt.core.errors import UserError
from amr_trt.ros.scene.messages import stamped
from support.detector import square_detector
from support.robot import image_message
from support.scene_drivers import stamp_of
from support.tags import corners_of, facing_camera, photograph

LEFT, RIGHT = (facing_camera((x, 0.1, 1)) for x in (-0.15, 0.15))
FAR = facing_camera((0, -0.8, 3.2), (0, 12, 0))
PICTURE = photograph([(1, 0.16, LEFT), (2, 0.1, RIGHT), (3, 0.16, FAR)], noise=1)
TAGS = {"tags": "tag36h11", "tag_size_m": 0.16, "tag_sizes_m": ["2=0.1"]}
DOCK = {"dock_tags": ["1=-0.15 0 0", "2=0.15 0 0"]}
UNWATCHED = {"max_age_s": 0.0, "covered_s": 0.0, "frozen_s": 0.0, "timeout_s": 60.0}


class Driver:
    def __init__(self, robot, prefix="", message=None):
        self._message, self._stamps_ns = message or image_message(PICTURE), count(10**9, 10**8)
        self._image = robot.camera(f"{prefix}image", type(self._message))
        self._info, self.calibrated = robot.camera(f"{prefix}camera_info", CameraInfo), True
        self.stamp_ns = 0

    def __call__(self):
        self.stamp_ns = next(self._stamps_ns)
        k = [464.0, 0.0, 319.5, 0.0, 464.0, 239.5, 0.0, 0.0, 1.0]
        info = CameraInfo(width=640, height=480, k=k)
        if self.calibrated:
            self._info.publish(stamped(info, self.stamp_ns, "optical"))
        self._image.publish(stamped(self._message, self.stamp_ns, "/optical"))


@pytest.fixture
def start(robot, tmp_path):
    values = {"model": square_detector(tmp_path), "backend": "cpu", **UNWATCHED}
    remaps = ["--ros-args", "-r", "/tf:=tf", "-r", "/tf_static:=tf_static"]
    return lambda **more: robot.host(values | more, cli_args=remaps)


def xyz(point):
    return point.x, point.y, point.z


def searchers():
    return [c for c in psutil.Process().children() if "tags.process" in " ".join(c.cmdline())]


def test_tags_their_frames_the_dock_and_the_overlay(robot, start):
    start(**TAGS, **DOCK)
    send, boxes, placed = (
        Driver(robot),
        robot.heard("tags"),
        robot.heard("tags_3d", Detection3DArray),
    )
    docks, tf = robot.heard("detected_dock_pose", PoseStamped), robot.heard("tf", TFMessage)
    send.calibrated = False
    robot.status("postprocess", lambda status: "No CameraInfo" in status.message, send)
    robot.until(lambda: boxes, send, 0.1)
    assert not (docks or tf or placed)
    send.calibrated = True
    robot.until(lambda: docks and tf and placed, send, 0.1)

    assert [(d.id, d.results[0].hypothesis.class_id) for d in boxes[-1].detections] == [
        (number, "tag36h11") for number in "123"
    ]
    box, corners = boxes[-1].detections[0].bbox, corners_of(LEFT, 0.16)
    assert (box.center.position.x, box.center.position.y) == pytest.approx(corners.mean(0), abs=0.3)
    assert [(d.id, d.bbox.size.x) for d in placed[-1].detections] == [("1", 0.16), ("2", 0.1)]
    right = placed[-1].detections[1].results[0].pose
    assert xyz(right.pose.position) == pytest.approx(RIGHT[:3, 3], abs=0.005)
    assert 0 < right.covariance[14] < 0.01**2
    frames = {each.child_frame_id: each for each in tf[-1].transforms}
    assert frames.keys() == {"tag36h11_1", "tag36h11_2", "detected_dock"}  # The third is ambiguous.
    assert xyz(frames["tag36h11_1"].transform.translation) == pytest.approx(LEFT[:3, 3], abs=0.005)
    dock = docks[-1]
    assert dock.header.frame_id == "optical" and 10**9 <= stamp_of(dock) <= send.stamp_ns
    assert xyz(dock.pose.position) == pytest.approx((0, 0.1, 1), abs=0.005)
    assert abs(dock.pose.orientation.x) > 0.9999

    overlays, (x, y) = robot.heard("overlay", Image), corners[0].astype(int)

    def drawn():
        return overlays and np.reshape(overlays[-1].data, PICTURE.shape)[y, x].tolist() == [
            60,
            200,
            0,
        ]

    robot.until(drawn, send, 0.1)


def test_the_services_switch_one_cameras_tags(robot, start):
    start(cameras=["front", "rear"], **TAGS, tags_at_start=False, **{"rear.tags": ""})
    send, boxes, results = (
        Driver(robot, "front/"),
        robot.heard("front/tags"),
        robot.heard("front/detections"),
    )
    tf = robot.heard("tf", TFMessage)

    def searches():
        status = robot.status("postprocess", lambda status: status.values, send)
        return next(pair.value for pair in status.values if pair.key == "front tag_searches")

    def assert_off():
        before = searches()
        results.clear()
        robot.until(lambda: len(results) > 5, send, 0.1)
        assert searches() == before

    def assert_on():
        since_ns = send.stamp_ns
        robot.until(lambda: boxes and stamp_of(boxes[-1]) > since_ns, send, 0.1)

    def toggle():
        return robot.call(Trigger, "front/tags/toggle", Trigger.Request())

    assert_off()
    assert not boxes and len(searchers()) == 1 and toggle().success
    assert_on()
    assert robot.until(lambda: tf, send, 0.1)[0].transforms[0].child_frame_id == "front_tag36h11_1"
    assert toggle().message == "Tags are off."
    assert_off()
    robot.call(SetBool, "front/tags/enable", SetBool.Request(data=True))
    toggle(), toggle()  # A docking leaves on what was on.
    assert_on()
    robot.call(SetBool, "front/tags/enable", SetBool.Request(data=False))
    assert_off()


def test_a_search_that_hangs_or_dies_holds_up_no_detection(robot, start):
    perception = start(**TAGS)
    send, boxes, results = Driver(robot), robot.heard("tags"), robot.heard()
    robot.until(lambda: boxes and results, send, 0.1)
    (searcher,) = searchers()
    assert searcher.nice() > psutil.Process().nice() or searcher.nice() == 19
    searcher.suspend()
    results.clear()
    robot.until(lambda: len(results) > 10, send, 0.05)
    searcher.kill()
    since_ns = send.stamp_ns
    robot.until(lambda: stamp_of(boxes[-1]) > since_ns, send, 0.1)
    assert perception.error is None and searchers() != [searcher]


def test_tags_have_their_own_rate_though_the_model_wants_no_frames(robot, start):
    start(**TAGS, max_rate_hz=0.01, tag_rate_hz=2.5)
    data = array.array("B", cv2.imencode(".png", PICTURE)[1].tobytes())
    send, boxes = (
        Driver(robot, message=CompressedImage(format="png", data=data)),
        robot.heard("tags"),
    )
    robot.until(lambda: len(boxes) > 5, send, 0.05)
    assert stamp_of(boxes[-1]) - stamp_of(boxes[0]) >= 3.5 * 10**8 * (len(boxes) - 1)
    assert len(boxes[-1].detections) == 3


def test_cleanup_ends_the_search_and_frees_the_pipeline(robot, start):
    robot.callback(gc.enable)
    gc.disable()
    perception = start(**TAGS, **DOCK)
    docks = robot.heard("detected_dock_pose", PoseStamped)
    robot.until(lambda: docks, Driver(robot), 0.1)
    pipeline = weakref.ref(perception._wiring.pipeline)
    tags = weakref.ref(perception._wiring._tags[""])
    searchers()[0].suspend()
    for transition in ("deactivate", "cleanup"):
        for node in perception.nodes:
            getattr(node, f"trigger_{transition}")()
    robot.until(lambda: pipeline() is None and tags() is None)
    assert not searchers()


def test_a_bad_setting_stops_the_start(start):
    with pytest.raises(UserError, match="`dock_tags` has tag 1, whose size is unknown"):
        start(tags="tag36h11", **DOCK)
