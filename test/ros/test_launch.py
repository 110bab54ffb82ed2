"""The real `ros2 launch`, on the package as colcon installs it."""

import importlib.util
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from support.robot import ROOT, found_in, image_message

pytestmark = pytest.mark.skipif(
    not (
        importlib.util.find_spec("launch_ros") and shutil.which("ros2") and shutil.which("colcon")
    ),
    reason="needs launch_ros, ros2 and colcon, which have no wheels: source a ROS 2 install",
)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    leave_out = shutil.ignore_patterns(".*", "build", "install", "log", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, folder / "src/amr_trt", ignore=leave_out)
    subprocess.run(["colcon", "build"], cwd=folder, check=True)
    return folder


def launch(robot, workspace, *arguments):
    ours = "amr_trt", "perception.launch.py", f"namespace:={robot.namespace}"
    ros2_launch(robot, workspace, *ours, *arguments)


def ros2_launch(robot, workspace, *arguments):
    script = 'source install/local_setup.bash && exec ros2 launch "$@"'
    command = ["bash", "-c", script, "-", *arguments]
    robot.start(command, cwd=workspace, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})


def test_launch_gives_detections_and_restarts_a_crash(robot, workspace, yolox, pictures):
    launch(robot, workspace, f"model:={yolox}", "image:=front/raw", "use_sim_time:=true")
    camera, message = robot.camera("front/raw"), image_message(pictures["000000022705.jpg"])
    assert found_in(robot.ask(camera, message))[0][0] == "person"
    (nodes,) = psutil.Process(robot.process.pid).children()
    nodes.send_signal(signal.SIGKILL)
    assert found_in(robot.ask(camera, message))[0][0] == "person"
    assert robot.interrupt() == 0 and "finished cleanly" in robot.log
    assert "Traceback" not in robot.log


INCLUDER = """
from ament_index_python import get_package_share_directory
from launch import LaunchDescription
from launch.actions import GroupAction, IncludeLaunchDescription
from launch_ros.actions import PushRosNamespace, SetRemap

def generate_launch_description():
    ours = get_package_share_directory("amr_trt") + "/launch/perception.launch.py"
    scope = [PushRosNamespace("%s"), SetRemap("image", "cam"), SetRemap("detections", "found")]
    return LaunchDescription([GroupAction([*scope, IncludeLaunchDescription(ours)])])
"""


def test_an_includers_namespace_and_remappings_survive_restarts(robot, workspace, yolox, pictures):
    (workspace / "robot.launch.py").write_text(INCLUDER % robot.namespace)
    ros2_launch(robot, workspace, "robot.launch.py", f"model:={yolox}", "its_own:=1")
    camera, message = robot.camera("cam"), image_message(pictures["000000022705.jpg"])
    for _ in range(2):
        assert robot.ask(camera, message, "found").detections
        psutil.Process(robot.process.pid).children()[0].kill()
    assert robot.ask(camera, message, "found").detections


def test_a_misspelt_launch_argument_is_refused(robot, workspace):
    launch(robot, workspace, "imgae:=cam")
    assert robot.process.wait(120) and "Did you mean `image`?" in robot.log


def test_launch_with_no_arguments_runs_the_default_model(robot, workspace, pictures):
    launch(robot, workspace)
    reply = robot.ask(robot.camera(), image_message(pictures["000000022705.jpg"]))
    assert "person" in [label for label, score, _ in found_in(reply) if score > 0.9]
    assert "Running detr-resnet-50" in robot.log


@pytest.mark.parametrize("argument", ["model:=missing.onnx", "config:=missing.yaml"])
def test_launch_does_not_restart_bad_input(robot, workspace, argument):
    launch(robot, workspace, argument)
    robot.process.wait(120)
    assert robot.log.count("process started") == 1 and "exit code 2" in robot.log
    assert "amr-trt: " in robot.log
