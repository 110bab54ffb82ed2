"""Masks, tracks, reuse and the scene, through the real nodes."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from nav2_msgs.msg import SpeedLimit
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CameraInfo, Image, LaserScan, PointCloud2
from vision_msgs.msg import Detection3DArray, LabelInfo

from amr_trt.ros.scene.messages import stamped
from replay.drives import colour_detector
from support.detector import square_detector, squares
from support.models import brightest_channel
from support.robot import image_message
from support.scene_drivers import Drivers, points_in, stamp_of
from support.scenes import OPTICAL, Camera, Costmap, Thing
from support.watchdog import Guard

CAMERA, SMALL = Camera(), Camera(width=64, height=64)
WALL = Thing(8, 0, None, 30, 6, 1)
# A busy machine must not pass for a dead camera.
PATIENT = {"people_stale_s": 10, "people_hold_s": 0.1, "people_recover_s": 0.2, "timeout_s": 20}
NOISE = np.random.default_rng(0)


def values_of(status):
    return {pair.key.rpartition(" ")[2]: pair.value for pair in status.values}


def noisy(picture):
    """As from a real sensor, which never repeats a frame."""
    return cv2.add(picture, NOISE.integers(0, 3, picture.shape, np.uint8))


def room(*people):
    """Its far wall is lighter, or a picture with nobody in it would be blank."""
    picture = squares(*people)
    picture[:24] += 60
    return picture


def person_pasted(shot, shared):
    """COCO's largest whole, upright person, where the shot has its own."""
    labels = json.loads((shared / "coco/instances.json").read_text())
    images = {image["id"]: image for image in labels["images"]}

    def is_whole(box, image):
        return 2.3 < box[3] / box[2] < 3.5 and 5 < box[1] < image["height"] - box[3] - 5

    people = [a for a in labels["annotations"] if a["category_id"] == 1 and not a.get("iscrowd")]
    whole = [a for a in people if is_whole(a["bbox"], images[a["image_id"]])]
    best = max(whole, key=lambda annotation: annotation["bbox"][3])
    photograph = cv2.imread(str(shared / "coco/images" / images[best["image_id"]]["file_name"]))
    (x, y, width, height), picture = map(round, best["bbox"]), CAMERA.render([WALL]).picture
    x1, y1, x2, y2 = shot.detected[0][:4]
    picture[y1:y2, x1:x2] = cv2.resize(
        photograph[y : y + height, x : x + width], (x2 - x1, y2 - y1)
    )
    return picture


def test_a_person_is_marked_and_slows_the_robot_and_is_cleared(
    robot, backend, yolox, shared, tmp_path
):
    on = dict.fromkeys(("track", "depth", "detections_3d", "obstacles", "speed_limit"), True)
    remaps = ["-r", "image:=front/image", "-r", "depth:=front/depth"]  # camera_info follows.
    robot.run(yolox, *remaps, backend=backend, score=0.4, max_age_s=10, **on, **PATIENT)
    guard, drivers = Guard(robot, tmp_path).start("--dry-run"), Drivers(robot.node, CAMERA, "front")
    marks, rays = (robot.heard(topic, PointCloud2) for topic in ("obstacles", "clearing"))
    boxes, placed = robot.heard(), robot.heard("detections_3d", Detection3DArray)
    person, costmap = Thing(2.95, 0), Costmap(CAMERA)

    def show(shot, picture, least_percent, most_percent):
        """The cells that are marked once the watchdog's limit is in that range."""

        def send():
            drivers.send(replace(shot, stamp_ns=time.time_ns()), noisy(picture))

        def settled():
            limited = guard.limits and least_percent <= guard.limits[-1].speed_limit <= most_percent
            paired = marks and rays and stamp_of(marks[-1]) == stamp_of(rays[-1]) > since_ns
            in_odom = placed and placed[-1].header.frame_id == "odom"
            return limited and paired and boxes and in_odom and guard.beats and guard.beats[-1].data

        since_ns = time.time_ns()
        robot.until(settled, send, 0.15)
        return costmap.update(points_in(marks[-1]), points_in(rays[-1]))

    shot = CAMERA.render([person, WALL])
    cells = show(shot, person_pasted(shot, shared), 54, 61)  # 2.5 m is halfway from 15 to 100%.
    assert len(cells) > 5 and person.range_from(*cells.T).max() < 0.1
    (box,) = [d for d in boxes[-1].detections if d.results[0].hypothesis.class_id == "person"]
    (solid,) = [d for d in placed[-1].detections if d.id == box.id != ""]
    assert solid.bbox.center.position.x == pytest.approx(person.x, abs=0.15)

    shot = CAMERA.render([WALL])
    assert len(show(shot, shot.picture, 100, 100)) == 0
    assert robot.interrupt() == 0 and "Traceback" not in robot.log


def test_a_camera_that_is_upside_down_sees_a_person_and_a_knock_is_named(
    robot, backend, yolox, shared
):
    on = dict.fromkeys(("depth", "detections_3d"), True)
    robot.run(yolox, backend=backend, max_age_s=10, **on, **PATIENT)
    camera, things = replace(CAMERA, rpy_deg=(180, 15, 0)), [Thing(2.95, 0), WALL]
    drivers, placed = Drivers(robot.node, camera), robot.heard("detections_3d", Detection3DArray)
    picture = cv2.flip(person_pasted(CAMERA.render(things), shared), -1)

    def sending(camera):
        shot = camera.render(things)
        return lambda: drivers.send(replace(shot, stamp_ns=time.time_ns()), noisy(picture))

    def people():
        found = (detection for message in placed for detection in message.detections)
        best = ((each.bbox.center.position, each.results[0].hypothesis) for each in found)
        return [place for place, said in best if said.class_id == "person" and said.score > 0.7]

    assert robot.until(people, sending(camera), 0.2)[0].x == pytest.approx(2.95, abs=0.15)
    knocked = sending(replace(camera, rpy_deg=(180, 18, 0)))
    status = robot.status(
        "preprocess: camera", lambda s: values_of(s)["fault"] == "bad_pose", knocked
    )
    assert "tilted by 3.0°" in status.message


def test_a_segmentation_model_gives_masks_labels_and_free_space_but_no_boxes(
    robot, backend, tmp_path
):
    settings = {"floor_model": "floor", "floor_classes": ["green"], "backend": backend}
    robot.run(brightest_channel(tmp_path), **settings, **PATIENT, max_age_s=10)
    shot, drivers = CAMERA.render([Thing(3.7, 0, None, 2, 1, 1)]), Drivers(robot.node, CAMERA)
    picture = np.where((shot.shown == -1)[..., None], np.uint8([0, 200, 0]), np.uint8([0, 0, 200]))
    masks, overlays = robot.heard("colour/mask", Image), robot.heard("overlay", Image)
    scans, stamps_ns = robot.heard("floor_scan", LaserScan), []

    def send():
        stamps_ns.append(time.time_ns())
        drivers.send(replace(shot, stamp_ns=stamps_ns[-1]), noisy(picture))

    robot.until(lambda: masks and overlays and scans, send, 0.1)
    mask, scan = masks[-1], scans[-1]
    assert (mask.encoding, mask.header.frame_id) == ("mono8", OPTICAL)
    assert stamp_of(mask) in stamps_ns
    assert (np.reshape(mask.data, (mask.height, mask.step)) == (shot.shown == -1)).mean() > 0.98
    assert scan.ranges[len(scan.ranges) // 2] == pytest.approx(3, 0.1)
    change = cv2.absdiff(np.reshape(overlays[-1].data, picture.shape), picture).max(2)
    assert change[-1].min() > 20 and change[0].max() < 3  # Class 0 stays clear.

    labels, latched = [], QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    robot.node.create_subscription(LabelInfo, "coarse_0/labels", labels.append, latched)
    names = {each.class_id: each.class_name for each in robot.until(lambda: labels)[0].class_map}
    assert names == {0: "red", 1: "green", 2: "blue"}
    assert not robot.node.count_publishers(f"{robot.namespace}/detections")
    robot.status("inference: model", lambda s: values_of(s)["state"] == "ok", send)


def test_reuse_answers_every_frame_and_only_inferences_count(robot, backend, tmp_path):
    settings = {"track": True, "infer_every": 3, "max_reuse_ms": 2000, "track_confirm": 0}
    pose = {"camera_xyz_m": [0.0, 0.0, 1.0], "odom_frame": "", "detections_3d": True}
    robot.run(
        square_detector(tmp_path), backend=backend, max_age_s=0, **settings, **pose, **PATIENT
    )
    drivers, shot = Drivers(robot.node, SMALL), SMALL.render([])
    boxes, placed = robot.heard(), robot.heard("detections_3d", Detection3DArray)
    stamps_ns = iter(range(10**9, 10**12, 10**7))

    def send():
        drivers.send(replace(shot, stamp_ns=(stamp_ns := next(stamps_ns))), squares((6, 3)))
        return stamp_ns

    def answers(count):
        for _ in range(count):
            stamp_ns = send()
            robot.until(lambda stamp_ns=stamp_ns: stamp_of(boxes[-1]) == stamp_ns)
        return boxes[-count:]

    robot.until(lambda: boxes and placed, send, 0.05)
    nine = answers(15)[3:12]
    (id,) = {message.detections[0].id for message in nine}
    assert id and len({*map(stamp_of, nine)} & {*map(stamp_of, placed)}) == 3

    for _ in range(60):  # Faster than results come.
        send()
    answers(1)
    assert [*map(stamp_of, boxes)] == sorted({*map(stamp_of, boxes)})
    counts = values_of(robot.status("postprocess"))
    assert int(counts["reused"]) > int(counts["delivered"]) and counts["failed"] == "0"
    assert 20 <= float(counts["inference_age_max_ms"]) <= 2000
    model = values_of(robot.status("inference: model"))
    assert model["state"] == "ok" and int(model["completed"]) <= int(counts["delivered"]) + 1

    assert robot.set("postprocess", classes=["crate"]).successful
    assert not answers(1)[0].detections
    assert robot.set("postprocess", classes=["person"]).successful
    assert answers(1)[0].detections[0].id not in ("", id)


def test_two_cameras_with_two_models_keep_their_own_inputs_and_faults(robot, backend, tmp_path):
    settings = {
        "cameras": ["front", "rear"],
        "models": ["floor", "boxes"],
        "floor.model": brightest_channel(tmp_path),
        "floor_classes": ["red", "green", "blue"],
        "front.floor_model": "floor",
        "rear.models": ["boxes"],
        "rear.topic": "back/image",
        "rear.depth_topic": "back/depth",
        "rear.camera_info_topic": "lens",
        **dict.fromkeys(("depth", "obstacles", "speed_limit"), True),
    }
    remaps = ["-r", "/tf:=tf", "-r", "/tf_static:=tf_static"]
    model = square_detector(tmp_path)
    robot.run(model, *remaps, backend=backend, max_age_s=10, **settings, **PATIENT)
    front, rear = (Drivers(robot.node, SMALL, name, tf="tf") for name in ("front", "back"))
    ahead, behind = (robot.heard(f"{name}/obstacles", PointCloud2) for name in ("front", "rear"))
    scans = robot.heard("front/floor_scan", LaserScan)
    limits = robot.heard("speed_limit/people", SpeedLimit)
    clear, crate = SMALL.render([]), SMALL.render([Thing(2.5, 0, None, 1, 1, 1)])

    def send(*people_behind):
        front.send(replace(clear, stamp_ns=time.time_ns()), room())
        rear.send(replace(crate, stamp_ns=time.time_ns()), room(*people_behind))

    robot.until(lambda: ahead and scans and limits, send, 0.1)
    said = f"Camera rear: No CameraInfo has come. Remap `camera_info` (now {robot.namespace}/lens)"
    status = robot.status(
        "postprocess", lambda s: said in s.message and "front" not in s.message, send
    )
    assert status.level == DiagnosticStatus.ERROR and not behind and limits[-1].speed_limit == 15

    rear.info = robot.camera("lens", CameraInfo)
    robot.until(lambda: behind and limits[-1].speed_limit == 100, send, 0.1)
    assert behind[-1].width > 5 and ahead[-1].width == 0
    robot.until(lambda: limits[-1].speed_limit == 15, lambda: send((7, 3)), 0.1)
    status = robot.status("postprocess", meanwhile=lambda: send((7, 3)))
    assert float({v.key: v.value for v in status.values}["front speed_limit_percent"]) == 100


def test_two_detectors_slow_the_robot_each_by_its_own_class(robot, tmp_path):
    people = colour_detector(tmp_path)
    trucks = Path(people).with_name("trucks.yaml")
    trucks.write_text(Path(people).read_text().replace("pallet", "forklift").replace("person", "x"))
    settings = {
        "models": ["people", "trucks"],
        "object_models": ["people", "trucks"],
        "trucks.model": str(trucks),
        "trucks.classes": ["forklift"],
        "people.classes": ["person"],
        "class_ranges_m": ["forklift=4:9"],
        **dict.fromkeys(("detections_3d", "obstacles", "speed_limit"), True),
    }
    remaps = ["-r", "/tf:=tf", "-r", "/tf_static:=tf_static"]
    robot.run(people, *remaps, max_age_s=10, **settings, **PATIENT)
    camera = Camera(width=160, height=120)
    drivers, marks = Drivers(robot.node, camera, tf="tf"), robot.heard("obstacles", PointCloud2)
    limits = robot.heard("speed_limit/people", SpeedLimit)
    boxes = [robot.heard(f"{name}detections_3d", Detection3DArray) for name in ("", "trucks/")]

    def settles(percent, *things):
        shot = camera.render(things)

        def send():
            drivers.send(replace(shot, stamp_ns=time.time_ns()), noisy(shot.picture))

        limits.clear()
        robot.until(lambda: limits and abs(limits[-1].speed_limit - percent) < 5, send, 0.1)
        return send

    settles(100)
    send = settles(15, Thing(4.2, 0, "pallet"))
    robot.until(lambda: marks and marks[-1].width and boxes[1] and boxes[1][-1].detections, send)
    assert boxes[1][-1].detections[0].results[0].hypothesis.class_id == "forklift"
    assert not boxes[0][-1].detections
    settles(100)
    settles(57, Thing(2.95, 0))
    refusal = robot.set("postprocess", **{"trucks.classes": ["x"]}).reason
    assert "`classes` leaves out `forklift`" in refusal


def test_what_cannot_be_trusted_is_never_an_all_clear(robot, tmp_path):
    settings = {**PATIENT, "people_stale_s": 1.5, "timeout_s": 1.5, "frozen_s": 0.5}
    pose = {"camera_xyz_m": [0.0, 0.0, 1.0], "speed_limit": True, "max_age_s": 5}
    robot.run(square_detector(tmp_path), "-r", "camera_info:=lens", **pose, **settings)
    camera, limits = robot.camera(), robot.heard("speed_limit/people", SpeedLimit)

    def sending(picture=room, age_s=0):
        return lambda: camera.publish(
            stamped(image_message(picture()), time.time_ns() - age_s * 10**9, OPTICAL)
        )

    def camera_is(state, fault, send):
        def matches(status):
            return (values_of(status)["state"], values_of(status)["fault"]) == (state, fault)

        return robot.status("preprocess: camera", matches, send)

    def limit_becomes(percent, send):
        limits.clear()
        robot.until(lambda: limits and limits[-1].speed_limit == percent, send, 0.05)

    assert "No CameraInfo" in camera_is("stale", "no_scene", sending()).message
    status = robot.status("postprocess", lambda s: s.level == DiagnosticStatus.ERROR, sending())
    assert "No CameraInfo" in status.message and {m.speed_limit for m in limits} == {15}
    lens = robot.camera("lens", CameraInfo)
    robot.node.create_timer(
        0.1, lambda: lens.publish(CameraInfo(width=64, height=64, k=SMALL.info.k))
    )
    camera_is("ok", "", sending())
    for bad, cause in (
        (sending(room().copy), "It sends the same frames"),
        (sending(lambda: noisy(0 * squares())), "Its frames are black"),
        (sending(age_s=60), "Its stamps are 60"),
    ):
        limit_becomes(100, sending())
        limit_becomes(15, bad)
        robot.until(lambda cause=cause: cause in robot.log, bad, 0.05)

    limit_becomes(100, sending())
    robot.spin(1.7)
    robot.until(lambda: "raise `people_stale_s`" in robot.log, sending(), 0.05)
    assert "would hide every person" in robot.set("postprocess", score=0.99).reason
    assert robot.set("postprocess", score=0.4).successful
    assert "`classes` leaves out `person`" in robot.set("postprocess", classes=["crate"]).reason
    assert robot.set("postprocess", classes=["person"]).successful


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"speed_limit": True, "classes": ["crate"]}, "`classes` leaves out `person`"),
        ({"obstacles": True, "obstacle_classes": ["crat"]}, "Did you mean `crate`?"),
        ({"floor_model": "twinlitenet"}, "It loads no model"),
        ({"obstacles": True, "depth": True, "depth_topic": "a b"}, "`depth_topic`: "),
        ({"obstacles": True, "depth_model": "depth"}, "gives no depth in metres"),
        ({"infer_every": 2}, "Set `track` to true"),
        ({"obstacles": True, "calibration": "/no/such.yaml"}, "/no/such.yaml"),
        ({"cameras": ["rear"], "rear.people_near_m": 9}, "(Camera rear.)"),
    ],
)
def test_bad_settings_stop_start_up(robot, tmp_path, settings, said):
    robot.run(square_detector(tmp_path), **settings)
    assert robot.process.wait(90) == 2 and said in robot.log and "Traceback" not in robot.log


@pytest.mark.parametrize(("track", "unused"), [("false", "scipy"), ("true", "nav2_msgs")])
def test_what_is_off_loads_no_library(tmp_path, track, unused):
    script = f"""
import sys, rclpy
from amr_trt.ros.perception import Perception
model = ["-p", "model:={square_detector(tmp_path)}", "-p", "backend:=cpu"]
rclpy.init(args=["--ros-args", *model, "-p", "track:={track}"])
with Perception() as perception:
    assert perception.holds_pipeline and "{unused}" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
