"""The perception nodes, composed in one process."""

import sys
from pathlib import Path

from launch import LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    LogInfo,
    OpaqueFunction,
    RegisterEventHandler,
    TimerAction,
)
from launch.event_handlers import OnProcessExit
from launch.events.process import ProcessExited
from launch_ros.actions import Node

BAD_INPUT = 2
RESPAWN_S = 2.0
ARGUMENTS = {
    "model": ("", "A shipped model's name, a manifest or an ONNX file; empty for the config's."),
    "config": (str(Path(__file__).parents[1] / "config/perception.yaml"), "A parameter file."),
    "namespace": ("", "For the nodes and their topics."),
    "image": ("image", "The Image or CompressedImage topic."),
    "use_sim_time": ("", "true to follow /clock; empty for the config's."),
}


def start(context: LaunchContext, given: dict[str, str] | None = None) -> list[object]:
    # Read once: by the time of a restart, an including launch file's scope has ended.
    given = given or {name: context.launch_configurations[name] for name in ARGUMENTS}
    # launch_ros would skip a missing parameter file with a warning, where we must stop.
    ros_arguments = ["--params-file", given["config"], "-r", f"image:={given['image']}"]
    if given["use_sim_time"]:
        ros_arguments += ["-p", f"use_sim_time:={given['use_sim_time'].lower()}"]
    model = [f"--model={given['model']}"] if given["model"] else []
    process = Node(
        executable=sys.executable,
        exec_name="amr-trt",
        arguments=["-m", "amr_trt", "run", *model],
        ros_arguments=ros_arguments,
        namespace=given["namespace"] or None,
        output="screen",
    )

    def exited(event: ProcessExited, context: LaunchContext) -> list[object]:
        if event.returncode == 0 or context.is_shutdown:
            return []
        if event.returncode == BAD_INPUT:
            return [LogInfo(msg="amr-trt stopped on the bad input above, so it stays down.")]
        again = OpaqueFunction(function=start, args=[given])
        return [TimerAction(period=RESPAWN_S, actions=[again])]

    return [RegisterEventHandler(OnProcessExit(target_action=process, on_exit=exited)), process]


def generate_launch_description() -> LaunchDescription:
    declared = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in ARGUMENTS.items()
    ]
    return LaunchDescription([*declared, OpaqueFunction(function=start)])
