"""The real `ros2 launch`, on the package as colcon installs it."""

import importlib.util
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
from nav2_msgs.msg import SpeedLimit
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Bool

from support.bags import image_entries, write_bag
from support.checkout import ROOT, copy_checkout
from support.detector import square_detector, squares
from support.models import tiny_yolox
from support.owl import RED, tiny_owl
from support.robot import found_in, image_message
from support.scene_drivers import Drivers
from support.scenes import Camera

pytestmark = pytest.mark.skipif(
    not (
        importlib.util.find_spec("launch_ros") and shutil.which("ros2") and shutil.which("colcon")
    ),
    reason="needs launch_ros, ros2 and colcon, which have no wheels: source a ROS 2 install",
)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    copy_checkout(folder / "src/amr_trt")
    subprocess.run([sys.executable, "-m", "colcon", "build"], cwd=folder, check=True)
    return folder


def launch(robot, workspace, *arguments):
    ours = "amr_trt", "perception.launch.py", f"namespace:={robot.namespace}"
    ros2_launch(robot, workspace, *ours, *arguments)


def ros2_launch(robot, workspace, *arguments):
    script = 'source install/local_setup.bash && exec ros2 launch "$@"'
    (workspace / "no_board").mkdir(exist_ok=True)
    command = ["bash", "-c", script, "-", *arguments, "amr_trt_watchdog_root:=no_board"]
    robot.start(command, cwd=workspace, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})


def child(robot, command):
    children = psutil.Process(robot.process.pid).children()
    return next(process for process in children if command in process.cmdline())


def test_launch_gives_detections_and_restarts_a_crash(robot, workspace, yolox, pictures):
    # One picture with made-up stamps would pass for healthy only until those checks caught it.
    patient = {"timeout_s": 20.0, "frozen_s": 0.0, "max_age_s": 0.0}
    (workspace / "one.yaml").write_text(json.dumps({"/**": {"ros__parameters": patient}}))
    words = "config:=one.yaml", "image:=front/raw", "use_sim_time:=true"
    launch(robot, workspace, f"model:={yolox}", *words)
    camera, message = robot.camera("front/raw"), image_message(pictures["000000022705.jpg"])
    assert found_in(robot.ask(camera, message))[0][0] == "person"
    for process in child(robot, "run"), child(robot, "watchdog"):
        process.kill()
    assert found_in(robot.ask(camera, message))[0][0] == "person"
    beats = robot.heard("healthy", Bool)
    robot.until(lambda: Bool(data=True) in beats, lambda: robot.ask(camera, message), 0.2)
    robot.status("watchdog")
    assert str(workspace / "install") in " ".join(child(robot, "run").cmdline())
    ends_cleanly(robot)


def ends_cleanly(robot):
    family = psutil.Process(robot.process.pid).children(recursive=True)
    assert robot.interrupt() == 0 and robot.log.count("finished cleanly") == 2, robot.log
    assert "Traceback" not in robot.log and not psutil.wait_procs(family, 10)[1]


TWO_CAMERAS = """
/**/preprocess:
  ros__parameters:
    cameras: [front, rear]
    timeout_s: 20.0
    frozen_s: 0.0
    max_age_s: 0.0
"""


def test_two_cameras_under_a_namespace(robot, workspace, yolox, pictures):
    (workspace / "two.yaml").write_text(TWO_CAMERAS)
    launch(robot, workspace, f"model:={yolox}", "config:=two.yaml")
    cameras = {name: robot.camera(f"{name}/image") for name in ("front", "rear")}
    person = pictures["000000022705.jpg"]
    messages = {"front": image_message(person), "rear": image_message(person[:, ::-1].copy())}

    def best():
        return [
            found_in(robot.ask(camera, messages[name], f"{name}/detections"))[0]
            for name, camera in cameras.items()
        ]

    front, rear = before = best()
    assert front[0] == rear[0] == "person"
    assert rear[2][0] == pytest.approx(person.shape[1] - front[2][2], abs=15)
    child(robot, "run").kill()
    assert best() == before
    robot.status("watchdog")
    beats = robot.heard("healthy", Bool)
    robot.until(lambda: Bool(data=True) in beats, best, 0.2)
    ends_cleanly(robot)


def test_a_person_slows_nav2_with_no_glue(robot, workspace, tmp_path):
    settings = {"obstacles": True, "speed_limit": True, "people_stale_s": 10, "max_age_s": 10}
    settings |= {"model": square_detector(tmp_path), "people_recover_s": 0.2, "covered_s": 0}
    (config := tmp_path / "robot.yaml").write_text(
        json.dumps({"/**": {"ros__parameters": settings}})
    )
    launch(robot, workspace, f"config:={config}", "image:=cam/image", "depth:=cam/depth", "tf:=tf")
    camera = Camera(width=64, height=64)
    drivers, shot = Drivers(robot.node, camera, "cam", tf="tf"), camera.render([])
    marks, limits = robot.heard("obstacles", PointCloud2), robot.heard("speed_limit", SpeedLimit)
    for people, percent in ([], 100), ([(7, 3)], 15):
        robot.until(
            lambda percent=percent: marks and limits and limits[-1].speed_limit == percent,
            lambda people=people: drivers.send(
                replace(shot, stamp_ns=time.time_ns()), squares(*people)
            ),
            0.1,
        )
    assert drivers.depth.get_subscription_count() == 1


INCLUDER = """
from ament_index_python import get_package_share_directory
from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, GroupAction, IncludeLaunchDescription, LogInfo
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import PushRosNamespace, SetRemap

def generate_launch_description():
    ours = get_package_share_directory("amr_trt") + "/launch/perception.launch.py"
    scope = [PushRosNamespace("%s"), SetRemap("image", "cam"), SetRemap("detections", "found")]
    later = DeclareLaunchArgument("config", default_value="its_own.yaml")
    said = LogInfo(msg=["its own config: ", LaunchConfiguration("config")])
    return LaunchDescription([GroupAction([*scope, IncludeLaunchDescription(ours), later, said])])
"""


def test_an_includers_namespace_and_remappings_survive_restarts(robot, workspace, yolox, pictures):
    (workspace / "robot.launch.py").write_text(INCLUDER % robot.namespace)
    ros2_launch(robot, workspace, "robot.launch.py", f"model:={yolox}", "its_own:=1")
    camera, message = robot.camera("cam"), image_message(pictures["000000022705.jpg"])
    for _ in range(2):
        assert robot.ask(camera, message, "found").detections
        child(robot, "run").kill()
    assert robot.ask(camera, message, "found").detections
    assert "again in 2 s" in robot.log and "again in 4 s" in robot.log
    assert f"includes it: model:={yolox}" in robot.log


def test_the_manuals_way_to_include_keeps_a_robots_own_arguments_out(robot, workspace, yolox):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.S)
    code = code.replace('"robot"', repr(robot.namespace))
    code = code.replace('"detr-resnet-50"', f'{yolox!r}, "amr_trt_watchdog_root": "no_board"')
    (workspace / "manual.launch.py").write_text(code)
    ros2_launch(robot, workspace, "manual.launch.py", "bag:=record_here", "watchdog:=hardware")
    robot.status("watchdog")
    robot.status("inference")
    assert "record_here" not in robot.log and "[replay" not in robot.log


@pytest.mark.parametrize("name", ["robot.launch.py", "perception.launch.py"])
def test_an_includers_own_arguments_remove_no_watchdog_and_play_no_bag(
    robot, workspace, tmp_path, name
):
    (tmp_path / name).write_text(INCLUDER % robot.namespace)
    own = {"watchdog": "false", "watchdog_config": "missing.yaml", "watchdog_root": "missing"}
    own |= {"bag": "record_here", "metrics_port": "http", "view_port": "http"}
    words = [f"{key}:={value}" for key, value in own.items()]
    ours = "model:=robot.urdf", f"amr_trt_model:={tiny_yolox(tmp_path)}"
    ros2_launch(robot, workspace, tmp_path / name, *words, *ours)
    robot.status("watchdog")
    robot.status("postprocess", lambda status: status.values)
    assert robot.log.count("process started") == 2 and "[replay" not in robot.log
    assert all(f"name it `amr_trt_{key}`" in robot.log for key in own.keys() - {"watchdog_root"})
    assert "its own config: its_own.yaml" in robot.log


def test_a_pipeline_whose_watchdog_cannot_start_slows_the_robot(robot, workspace, tmp_path):
    (workspace / "robot.launch.py").write_text(INCLUDER % robot.namespace)
    arguments = f"model:={tiny_yolox(tmp_path)}", "amr_trt_watchdog_config:=missing.yaml"
    ros2_launch(robot, workspace, "robot.launch.py", *arguments)
    limits = robot.heard("speed_limit", SpeedLimit)
    assert robot.until(lambda: limits)[0].speed_limit == 10 and "stays down" in robot.log


def test_our_file_by_its_path_is_not_included(robot, workspace):
    path = "install/amr_trt/share/amr_trt/launch/perception.launch.py"
    arguments = f"namespace:={robot.namespace}", "model:=missing.onnx", "watchdog:=false"
    ros2_launch(robot, workspace, "--launch-prefix", "nice", path, *arguments)
    robot.process.wait(120)
    assert robot.log.count("process started") == 1


def test_under_an_includer_the_watchdog_outlasts_bad_input(robot, workspace):
    (workspace / "robot.launch.py").write_text(INCLUDER % robot.namespace)
    ros2_launch(robot, workspace, "robot.launch.py", "model:=missing.onnx")
    robot.until(lambda: "stays down" in robot.log)
    locks = robot.heard("motion_lock", Bool)
    robot.until(lambda: len(locks) > 10)
    assert all(lock.data for lock in locks)


@pytest.mark.parametrize("included", [False, True])
def test_a_bag_plays_to_the_nodes(robot, workspace, tmp_path, included):
    pictures = [np.full((64, 64, 3), 100 + number, np.uint8) for number in range(20)]
    write_bag(tmp_path / "a bag", image_entries(pictures))
    prefix = "amr_trt_" if included else ""
    arguments = [f"{prefix}bag:={tmp_path}/a bag", f"{prefix}watchdog:=False"]
    arguments.append(f"model:={tiny_yolox(tmp_path)}")
    heard = robot.heard("found" if included else "detections")
    if included:
        (workspace / "robot.launch.py").write_text(INCLUDER % robot.namespace)
        ros2_launch(robot, workspace, "robot.launch.py", *arguments)
    else:
        launch(robot, workspace, "image:=front/raw", *arguments)
    robot.until(lambda: "20 frames sent" in robot.log)
    assert heard and "[watchdog" not in robot.log and "stamps are" not in robot.log
    assert (robot.interrupt() if included else robot.process.wait(60)) == 0


def test_launch_takes_prompts(robot, workspace, tmp_path):
    launch(robot, workspace, f"model:={tiny_owl(tmp_path)}", "prompts:=green, stop=dark red")
    assert {one.label for one in found_in(robot.ask(robot.camera(), image_message(RED)))} == {
        "stop"
    }


def test_a_misspelt_launch_argument_is_refused(robot, workspace):
    launch(robot, workspace, "imgae:=cam")
    assert robot.process.wait(120) and "Did you mean `image`?" in robot.log


def test_launch_with_no_arguments_runs_the_default_model(robot, workspace, pictures):
    launch(robot, workspace)
    reply = robot.ask(robot.camera(), image_message(pictures["000000022705.jpg"]))
    assert "person" in [label for label, score, _ in found_in(reply) if score > 0.9]
    assert "Running detr-resnet-50" in robot.log


@pytest.mark.parametrize(
    "argument", ["model:=missing.onnx", "config:=missing.yaml", "watchdog_config:=missing.yaml"]
)
def test_launch_does_not_restart_bad_input(robot, workspace, argument):
    launch(robot, workspace, argument)
    robot.process.wait(120)
    assert robot.log.count("process started") == 2 and "exit code 2" in robot.log
    assert "amr-trt: " in robot.log


def test_each_process_gets_its_ports(robot, workspace, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    model, address = tiny_yolox(tmp_path), "127.0.0.2"
    metrics = f"metrics_port:={port}", f"metrics_address:={address}"
    launch(robot, workspace, f"model:={model}", *metrics, f"view_port:={port}")
    robot.until(lambda: robot.log.count("process started") == 2)

    def listening(command):
        connections = child(robot, command).net_connections()
        return [tuple(each.laddr) for each in connections if each.status == "LISTEN"]

    robot.until(lambda: len(listening("run")) > 1)
    assert sorted(listening("run")) == [("127.0.0.1", port), (address, port)]
    assert robot.until(lambda: listening("watchdog")) == [(address, port + 1)]
