import json
import resource
import subprocess
import sys
import time
from dataclasses import replace
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from nav2_msgs.msg import SpeedLimit
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CompressedImage, LaserScan, PointCloud2
from std_srvs.srv import Trigger

from amr_trt.cli.main import main
from amr_trt.core.health import Fault
from amr_trt.replay.scene.stored import StoredScene
from amr_trt.ros.link import unpack_health
from amr_trt.ros.probes.typed import read_detections
from amr_trt.sources.bags.bag import Bag
from amr_trt.sources.bags.incidents import is_masked, read_setups
from amr_trt.sources.bags.message import fields_of
from amr_trt.sources.bags.writer import output_types
from amr_trt.sources.recording import open_recording
from replay import drives
from sources.media import numbered, write_video
from support.bags import numbers_in
from support.checkout import ROOT
from support.detector import square_detector
from support.models import brightest_channel, manifest, tiny_yolox
from support.robot import image_message
from support.scene_drivers import Drivers
from support.scenes import Camera, Thing
from support.tasks import depth_model

UNWATCHED = {"timeout_s": 600, "frozen_s": 0, "covered_s": 0, "max_age_s": 0}
# The real command, with a stage that fails on a white picture.
FAULTY = """
import sys, threading
from amr_trt.cli.main import main
from amr_trt.backends.cpu.runner import CpuRunner
from amr_trt.core.errors import GpuFault
submit = CpuRunner.submit
def failing(self, slot):
    if slot.frame.image.data.min() == 255:
        {}
    submit(self, slot)
CpuRunner.submit = failing
sys.exit(main())
"""


def square(number):
    picture = np.zeros((64, 64, 3), np.uint8)
    picture[8:16, 8 * number : 8 * number + 8] = 250
    return image_message(picture)


def messages(path, name):
    bag = Bag(path)
    return [m.cdr() for m in bag.messages(t for t in bag.counts if t.name.endswith(name))]


def faults_in(path):
    healths = (deserialize_message(data, DiagnosticArray) for data in messages(path, "/health"))
    return {part.fault for health in healths for part in unpack_health(health).parts}


def save(robot):
    return robot.call(Trigger, "save_incident", Trigger.Request())


def test_a_saved_incident_replays_to_the_results_in_it(robot, tmp_path):
    model, folder = square_detector(tmp_path), tmp_path / "incidents"
    robot.run(model, incident_folder=str(folder), incident_s=600, **UNWATCHED)
    empty = save(robot)
    assert not empty.success and "No frame" in empty.message
    camera = robot.camera()
    for number in range(4):
        robot.ask(camera, square(number))
    saved = save(robot)
    (path,) = folder.iterdir()
    assert (saved.success, saved.message) == (True, str(path))
    assert faults_in(path) == {Fault.NONE}
    flags = "--model", model, "--backend", "cpu", "--out", tmp_path / "out"
    assert main(["replay", *map(str, (path, *flags))]) == 0
    lines = map(json.loads, (tmp_path / "out/detections.jsonl").read_text().splitlines())
    replayed = {round(found["box"][0]) for line in lines for found in line["detections"]}
    live = [found for data in messages(path, "/detections") for found in read_detections(data)]
    assert replayed == {round(box[0]) for _, _, box in live} == {0, 8, 16, 24}


def replayed(path, capsys, *flags):
    """With no flag but those given."""
    out = path.with_name("out")
    assert main(["replay", str(path), "--out", str(out), "--overwrite", "--json", *flags]) == 0
    likeness = json.loads(capsys.readouterr().out)["incident"]
    return likeness, json.loads((out / "run.json").read_text())


def test_it_replays_with_the_settings_of_each_camera_as_they_last_were(robot, tmp_path, capsys):
    cameras = {"cameras": ["front", "rear"], "front.rotation": 90, "rear.rotation": 180}
    settings = {"incident_folder": str(tmp_path), "incident_s": 600, **cameras, **UNWATCHED}
    robot.run(square_detector(tmp_path), classes=["person"], **settings)
    front, rear = robot.camera("front/image"), robot.camera("rear/image")
    robot.ask(front, square(0), "front/detections")
    robot.set("postprocess", score=0.4)
    robot.spin(0.5)
    for number in range(3):
        robot.ask(front, square(number), "front/detections")
        robot.ask(rear, square(number), "rear/detections")
    path = tmp_path / save(robot).message
    likeness, run = replayed(path, capsys)
    assert likeness["reproduced"] and "settings changed" in likeness["text"]
    assert [run["settings"][key] for key in ("rotation", "score", "classes")] == [
        90,
        0.4,
        ["person"],
    ]
    likeness, run = replayed(path, capsys, "--topic", f"{robot.namespace}/rear/image")
    assert likeness["reproduced"] and run["settings"]["rotation"] == 180
    likeness, run = replayed(path, capsys, "--rotation", "0", "--classes", "crate")
    assert likeness["reproduced"] is False and run["settings"]["rotation"] == 0


def test_it_carries_a_calibration_file_and_no_address(robot, tmp_path, capsys):
    calibration = tmp_path / "lens.yaml"
    height, width = numbered(0).shape[:2]
    lens = {"image_width": width, "image_height": height, "distortion_coefficients": [0.0] * 5}
    lens["camera_matrix"] = [77.0, 0, width / 2, 0, 77.0, height / 2, 0, 0, 1]
    calibration.write_text(yaml.safe_dump(lens))
    scene = {"calibration": str(calibration), "camera_xyz_m": [0.0, 0.0, 0.5], "odom_frame": ""}
    scene |= {"speed_limit": True, "detections_3d": True, "track": True, "infer_every": 2}
    video = write_video(tmp_path / "hunter2.avi", 30, fps=20)
    settings = {"source": str(video), "incident_folder": str(tmp_path), **scene, **UNWATCHED}
    heard = robot.run(square_detector(tmp_path), **settings).heard()
    robot.until(lambda: len(heard) > 9)
    path = tmp_path / save(robot).message
    calibration.unlink()
    likeness, run = replayed(path, capsys)
    assert likeness["reproduced"] and run["camera"]["focal_px"] == [77, 77] and run["reuse"]
    assert deserialize_message(messages(path, "/speed_limit/people")[-1], SpeedLimit).speed_limit
    bag, _ = Bag(path), output_types()
    assert all(fields_of(message) for message in bag.messages(bag.counts))
    assert messages(path, "/detections_3d") and "hunter2" not in str(read_setups(path))


def test_a_camera_that_falls_silent_is_saved_once(robot, tmp_path):
    folder, numbers = tmp_path / "incidents", count()
    settings = {**UNWATCHED, "timeout_s": 2, "incident_s": 600, "incident_folder": str(folder)}
    robot.run(tiny_yolox(tmp_path), **settings)
    camera, heard = robot.camera(), robot.heard()
    robot.until(lambda: len(heard) > 3, lambda: camera.publish(square(next(numbers) % 8)), 0.1)
    robot.until(lambda: list(folder.glob("*.mcap")))
    robot.spin(0.5)
    (path,) = folder.iterdir()
    assert Fault.SILENT in faults_in(path) and open_recording(path).count


def test_a_camera_in_the_process_is_recorded_too(robot, tmp_path):
    video = write_video(tmp_path / "a.avi", 30, fps=20)
    settings = {"source": str(video), "incident_folder": str(tmp_path / "incidents"), **UNWATCHED}
    heard = robot.run(tiny_yolox(tmp_path), **settings).heard()
    robot.until(lambda: len(heard) > 9)
    recording = open_recording(tmp_path / save(robot).message)
    assert recording.topic == f"{robot.namespace}/image"
    assert numbers_in(recording)[:10] == list(range(10))


@pytest.mark.parametrize(
    ("failure", "code", "fault"),
    [
        ("raise GpuFault('lost')", 3, Fault.GPU_ERROR),
        ("threading.Event().wait()", 3, Fault.GPU_HUNG),
        ("1 / 0", 1, Fault.CRASHED),
    ],
)
def test_the_frame_that_ends_the_process_is_saved_first(robot, tmp_path, failure, code, fault):
    folder = tmp_path / "incidents"
    command = [sys.executable, "-c", FAULTY.format(failure), "run", "--model", tiny_yolox(tmp_path)]
    command += ["--ros-args", "-r", f"__ns:={robot.namespace}", "-p", "backend:=cpu"]
    for key, value in {"incident_folder": folder, "hang_timeout_s": 3, **UNWATCHED}.items():
        command += ["-p", f"{key}:={value}"]
    camera = robot.start(command).camera()
    robot.ask(camera, square(0))
    white = image_message(np.full((64, 64, 3), 255, np.uint8))
    robot.until(lambda: robot.process.poll() is not None, lambda: camera.publish(white))
    path = max(folder.iterdir())
    assert robot.process.returncode == code and fault in faults_in(path)
    assert list(open_recording(path))[-1].image.data.min() == 255


def test_the_cap_holds_and_a_full_disk_is_a_warning_until_a_save_works(robot, tmp_path):
    folder = tmp_path / "incidents"
    settings = {"incident_folder": str(folder), "incident_s": 600, "incident_mib": 1, **UNWATCHED}
    camera = robot.run(tiny_yolox(tmp_path), **settings).camera(kind=CompressedImage)
    noise = np.random.default_rng(0).integers(0, 200, (320, 320, 3), np.uint8)  # 0.3 MiB.
    message = CompressedImage(format="png", data=cv2.imencode(".png", noise)[1].tobytes())
    for _ in range(8):
        robot.ask(camera, message)

    limits = resource.prlimit(robot.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(robot.process.pid, resource.RLIMIT_FSIZE, (10**5, limits[1]))
    refused = save(robot)
    assert not refused.success and f"Cannot write {folder}" in refused.message
    status = robot.status("inference: incidents", lambda s: s.level == DiagnosticStatus.WARN)
    assert refused.message in status.message and not list(folder.iterdir())

    robot.ask(camera, message)
    resource.prlimit(robot.process.pid, resource.RLIMIT_FSIZE, limits)
    path = folder / save(robot).message
    status = robot.status("inference: incidents", lambda s: s.level == DiagnosticStatus.OK)
    values = {pair.key: pair.value for pair in status.values}
    assert values["newest"] == str(path) and 0.5 < float(values["held_mib"]) <= 1
    frames = list(open_recording(path))
    assert len(frames) in (2, 3) and frames[-1].stamp_ns // 10**9 == message.header.stamp.sec


def test_it_holds_masks_and_what_the_scene_reads(robot, tmp_path, capsys):
    models = {"models": ["floor", "things"], "things.model": str(square_detector(tmp_path))}
    scene = {"floor_model": "floor", "floor_classes": ["green"], "depth": True, "obstacles": True}
    settings = {"incident_folder": str(tmp_path), "incident_s": 3, **models, **scene, **UNWATCHED}
    scans = robot.run(brightest_channel(tmp_path), **settings).heard("floor_scan", LaserScan)
    camera = Camera(width=64, height=64)
    shot, drivers = camera.render([Thing(3, 0)]), Drivers(robot.node, camera)

    def send():
        drivers.send(replace(shot, stamp_ns=time.time_ns()))

    robot.until(lambda: scans, send, 0.1)
    robot.spin(3.2, send, 0.1)  # /tf_static is now older than the incident.
    recording = open_recording(tmp_path / save(robot).message)
    names = {topic.name.removeprefix(f"{robot.namespace}/") for topic in recording.bag.counts}
    assert recording.topic == f"{robot.namespace}/image"
    assert names >= {"camera_info", "depth", "/tf_static", "floor/colour/mask", "things/detections"}
    assert names >= {"floor_scan", "floor_grid", "obstacles"}
    assert (recording.bag.last_ns - recording.bag.first_ns) / 1e9 <= 3.001
    likeness, run = replayed(recording.path, capsys)
    assert likeness["reproduced"] and run["floor_model"]
    assert run["topics"]["depth"] == f"{robot.namespace}/depth"
    assert run["camera"]["xyz_m"] == pytest.approx(camera.mount.translation_m, abs=0.01)


@pytest.mark.parametrize("kind", ["detectors", "depth model", "cameras"])
def test_all_that_fed_a_scene_replays_with_no_flags(robot, tmp_path, capsys, kind):
    settings = {"incident_folder": str(tmp_path), "incident_s": 600, "odom_frame": "", **UNWATCHED}
    settings |= {"obstacles": True, "speed_limit": True, "people_stale_s": 10.0}
    settings |= {"models": ["a", "b", "idle"], "a.classes": ["person"], "b.classes": ["pallet"]}
    if kind == "depth model":
        del settings["b.classes"]
        settings |= {"depth_model": "b", "b.model": depth_model(tmp_path, metric=True)}
    elif kind == "cameras":
        settings |= {"cameras": ["front", "rear"], "front.models": ["a"], "rear.models": ["b"]}
        settings |= {"models": ["a", "b"], "rear.speed_limit": False}
        settings |= {"front.topic": "image", "rear.topic": "image"}
    else:
        settings["object_models"] = ["a", "b"]
    robot.run(model := drives.colour_detector(tmp_path), **settings)
    heard = robot.heard("rear/obstacles" if kind == "cameras" else "obstacles", PointCloud2)
    shot, drivers = next(drives.shots()), Drivers(robot.node, drives.CAMERA)
    robot.until(
        lambda: heard[5:], lambda: drivers.send(replace(shot, stamp_ns=time.time_ns())), 0.1
    )
    likeness, run = replayed(path := tmp_path / save(robot).message, capsys)
    assert likeness["reproduced"]
    assert run["parts"] == (["front-a", "rear-b"] if kind == "cameras" else ["a", "b"])
    first, second = (
        json.loads((tmp_path / "out" / part / "detections.jsonl").read_text().splitlines()[-2])
        for part in run["parts"]
    )
    assert first["speed_percent"] < 100 and "problems" not in first
    if kind != "depth model":
        assert StoredScene.of(second).spaces["obstacles"].marks_m[:, 1].min() < -1  # The pallet.
    moved = Path(model).rename(tmp_path / "moved.yaml")
    assert main(["replay", str(path), "--out", str(tmp_path / "lacking")]) == 2
    assert "`--model a=FILE`" in capsys.readouterr().err
    assert replayed(path, capsys, "--model", str(moved))[0] == likeness


def test_thinned_frames_keep_the_seconds_and_their_depth(robot, tmp_path, capsys):
    settings = {"incident_folder": str(tmp_path), "incident_s": 4, "incident_mib": 4, **UNWATCHED}
    robot.run(square_detector(tmp_path), depth=True, obstacles=True, speed_limit=True, **settings)
    camera, heard = Camera(width=320, height=240), robot.heard("obstacles", PointCloud2)
    shot, drivers = camera.render([Thing(3, 0)]), Drivers(robot.node, camera)

    def send():
        drivers.send(replace(shot, stamp_ns=time.time_ns()))

    robot.until(lambda: heard, send, 0.1)
    robot.spin(5.5, send, 0.1)
    path = tmp_path / save(robot).message
    frames = list(open_recording(path))
    assert len(frames) < 15 and frames[-1].stamp_ns - frames[0].stamp_ns > 3e9
    likeness, _ = replayed(path, capsys)
    assert likeness["reproduced"] and "can differ" in likeness["text"]
    lines = [*map(json.loads, (tmp_path / "out/detections.jsonl").read_text().splitlines())]
    assert len(lines) > 1
    assert all("obstacles" in line and "problems" not in line for line in lines[:-1])


def test_a_masked_incident_shows_nobody_whatever_is_published(robot, tmp_path, capsys):
    """The rear camera's only model knows no people, and the side one sends JPEG."""
    blind = manifest(
        square_detector(tmp_path, "loads").replace(".yaml", ".onnx"), labels=["a", "b"]
    )
    model = manifest(square_detector(tmp_path).replace(".yaml", ".onnx"), labels=["staff", "crate"])
    settings = {"incident_folder": str(tmp_path), "incident_s": 600, "mask_people": True}
    settings |= {"cameras": ["front", "side", "rear"], "models": ["main", "loads"], **UNWATCHED}
    settings |= {"front.models": ["main"], "side.models": ["main"], "rear.models": ["loads"]}
    settings |= {"loads.model": blind, "main.classes": ["crate"], "people_classes": ["staff"]}
    settings |= {"front.rotation": 90, "side.topic": "side/image/compressed"}
    robot.run(model, score=0.9, **settings)
    front, rear = robot.camera("front/image"), robot.camera("rear/image")
    side = robot.camera("side/image/compressed", CompressedImage)
    for number in range(3):
        assert not robot.ask(front, square(number), "front/main/detections").detections
        robot.ask(rear, square(number), "rear/loads/detections")
        jpeg = cv2.imencode(".jpg", np.reshape(square(number).data, (64, 64, 3)))[1].tobytes()
        robot.ask(side, CompressedImage(format="jpeg", data=jpeg), "side/main/detections")
    path = tmp_path / save(robot).message
    assert is_masked(path) and not messages(path, "/rear/image")
    assert "no frame of" in robot.log and "`people_classes`" in robot.log
    for topic in ("front/image", "side/image/compressed"):
        pictures = [f.image.to_bgr() for f in open_recording(path, f"{robot.namespace}/{topic}")]
        assert len(pictures) >= 2 and all(p.max() < 160 and not p[40:].any() for p in pictures)
    likeness, run = replayed(path, capsys)
    assert likeness["reproduced"] is None and "masked" in likeness["text"] and run["input_masked"]


def test_old_incidents_expire_though_none_is_saved(robot, tmp_path):
    (old := tmp_path / "incident_20240301T101500.000000Z.mcap").touch()
    robot.run(square_detector(tmp_path), incident_folder=str(tmp_path), incident_days=30)
    robot.until(lambda: not old.exists())


def test_when_off_none_of_it_is_loaded(tmp_path):
    script = f"""
import sys, rclpy
from amr_trt.ros.perception import Perception
rclpy.init(args=["-", "--ros-args", "-p", "model:={tiny_yolox(tmp_path)}", "-p", "backend:=cpu"])
with Perception():
    print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).decode().split())
    assert "amr_trt.ros.wiring" in loaded and not loaded & {"amr_trt.ros.recorder", "mcap"}


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(robot, tmp_path):
    model = tiny_yolox(tmp_path)
    assert robot.run(model, incident_folder=model).process.wait(90) == 2
    assert "`incident_folder`: cannot write" in robot.log
