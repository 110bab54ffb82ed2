"""Each tutorial's commands, as written, in a folder that has only what the tutorial asks for."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import time
import urllib.request
from dataclasses import replace

import cv2
import pytest
from sensor_msgs.msg import PointCloud2
from vision_msgs.msg import Detection2DArray

from replay import drives
from support.bags import write_bag
from support.checkout import ROOT
from support.isolation import free_port
from support.manual import blocks, prose
from support.robot import Robot, found_in, image_message
from support.scene_drivers import Drivers, points_in
from support.scenes import Camera, Thing

AMR_TRT = [sys.executable, "-m", "amr_trt"]
pytestmark = pytest.mark.node


class Reader:
    """It has no GPU, no `ros2` command and no Nav2. `meanwhile` keeps the robot's drivers going."""

    def __init__(self, robot, folder, meanwhile=lambda: None):
        self.robot, self.folder, self.meanwhile, self.port = robot, folder, meanwhile, free_port()
        self.said = {}

    def follow(self, page, heard=lambda: True):
        """After a launch, it waits until the nodes are `heard`."""
        for name in re.findall(r"Save this as `(.+?)`", prose(page)):
            (self.folder / name).write_text(blocks(page, "yaml")[0])
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line, comments=True)
            if program == "amr-trt":
                self.command(words, 1 if "exits with 1" in line else 0)
            elif words[0] == "launch":
                self.launch(dict(word.split(":=") for word in words[3:]))
                self.robot.until(heard, self.meanwhile, 0.2)
            else:
                assert (ROOT / words[-1].partition(")/")[2]).is_file(), line

    def command(self, words, expected):
        with (log := self.folder.with_name("log")).open("w") as out:
            process = subprocess.Popen([*AMR_TRT, *words], cwd=self.folder, stdout=out, stderr=out)
        self.robot.callback(process.kill)
        self.robot.until(lambda: process.poll() is not None, self.meanwhile, 0.1)
        self.said[words[0]] = said = log.read_text()
        if words[0] == "build":
            assert process.returncode == 2 and "GPU" in said.splitlines()[-1]
        elif words[0] != "doctor":  # It judges this machine too.
            assert process.returncode == expected, said

    def launch(self, given):
        """What the launch file starts for these arguments, less the watchdog."""
        assert given.keys() <= {"model", "config", "image", "view_port"}
        words = ["--model", given["model"]] if "model" in given else []
        words += "--ros-args", "--params-file", given.get("config", ROOT / "config/perception.yaml")
        words += "-r", f"image:={given.get('image', 'image')}", "-p", f"view_port:={self.port}"
        patient = "timeout_s:=30", "max_age_s:=30", "people_stale_s:=10"  # For a busy CPU.
        self.robot.start(
            [*AMR_TRT, "run", *words, *(w for key in patient for w in ("-p", key))], cwd=self.folder
        )


@pytest.fixture
def robot(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    with Robot() as robot:
        yield robot


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "fresh").mkdir()
    return tmp_path / "fresh"


def test_your_own_model(robot, folder, yolox, shared, pictures):
    shutil.copy(yolox, folder / "best.onnx")
    labels = json.loads((shared / "coco/instances.json").read_text())
    kept = {image["id"]: image for image in labels["images"][:4]}
    boxes = [box for box in labels["annotations"] if box["image_id"] in kept]
    labels |= {"images": [*kept.values()], "annotations": boxes}
    (folder / "val.json").write_text(json.dumps(labels))
    (folder / "val").mkdir()
    for image in kept.values():
        shutil.copy(shared / "coco/images" / image["file_name"], folder / "val")
    camera, heard = robot.camera("/camera/image_raw"), robot.heard("/detections", Detection2DArray)
    reader, message = Reader(robot, folder), image_message(pictures["000000022705.jpg"])
    reader.follow(page := "tutorial-model.md", lambda: camera.publish(message) or heard)
    assert blocks(page, "text")[0] in reader.said["init"]
    assert len([*(folder / "detected").iterdir()]) == 4 and (folder / "ap.png").exists()
    assert found_in(heard[-1])[0][0] == "person"
    with urllib.request.urlopen(f"http://127.0.0.1:{reader.port}") as view:
        assert view.status == 200


def test_a_depth_camera_into_nav2(robot, folder):
    camera, box = Camera(), Thing(2.5, 0, None, 0.5, 0.4, 0.5)
    drivers, shot = Drivers(robot.node, camera), camera.render([box, Thing(8, 0, None, 30, 6, 1)])
    marks = robot.heard("/obstacles", PointCloud2)
    reader = Reader(robot, folder, lambda: send_anew(drivers, shot))
    reader.follow("tutorial-nav2.md", lambda: marks and len(points_in(marks[-1])))
    assert "640x480, with depth from" in reader.said["init"]
    assert (folder / "calibration/camera_joint.urdf").exists()
    assert (
        re.match("camera: (ok|degraded)", reader.said["health"]) and "ROS" in reader.said["doctor"]
    )


def send_anew(drivers, shot):
    """As from a real sensor, which never repeats a frame."""
    picture = shot.picture.copy()
    picture[0, 0] = (stamp_ns := time.time_ns()) % 251
    drivers.send(replace(shot, stamp_ns=stamp_ns), picture)


def test_regression_tests_in_ci(robot, folder, shared):
    shutil.copy(shared / "models/yolox_nano.onnx", folder / "best.onnx")
    shutil.copy(shared / "models/deimv2_atto.onnx", folder / "new.onnx")
    photograph = cv2.imread(str(shared / "coco/images/000000022705.jpg"))
    shots = [*drives.shots(6, camera := Camera())]
    for shot in shots:
        shot.picture[:] = cv2.add(cv2.resize(photograph, (640, 480)), shot.picture // 16)
    (folder / "bags").mkdir()
    write_bag(folder / "bags/aisle", drives.entries(shots, camera))
    Reader(robot, folder).follow(page := "tutorial-ci.md")
    assert f"run: {blocks(page, 'sh')[2]}" in blocks(page, "yaml")[1]
    assert (folder / "suite-results/index.html").exists()
