"""The perception nodes, composed in one process."""

import sys
from pathlib import Path

from launch import LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    LogInfo,
    OpaqueFunction,
    TimerAction,
)
from launch.events.process import ProcessExited
from launch_ros.actions import Node

from amr_trt.frames.errors import suggest

BAD_INPUT = 2
RESPAWN_S = 2.0
ARGUMENTS = {
    "model": ("", "A shipped model's name, a manifest or an ONNX file; empty for the config's."),
    "config": (str(Path(__file__).parents[1] / "config/perception.yaml"), "A parameter file."),
    "namespace": ("", "For the nodes and their topics."),
    "image": ("image", "The Image or CompressedImage topic."),
    "use_sim_time": ("", "true to follow /clock; empty for the config's."),
}


def start(context: LaunchContext) -> list[Node]:
    # Under another launch file, the command line's arguments may be that file's.
    if any(Path(word).name == Path(__file__).name for word in sys.argv):
        for name in {word.partition(":=")[0] for word in context.argv} - ARGUMENTS.keys():
            raise RuntimeError(f"Unknown launch argument `{name}`. {suggest(name, ARGUMENTS)}")
    given = {name: context.launch_configurations[name] for name in ARGUMENTS}
    # launch_ros would skip a missing parameter file with a warning, where we must stop.
    ros_arguments = ["--params-file", str(Path(given["config"]).expanduser())]
    if given["image"] != "image":  # The first rule wins, so this would hide an includer's.
        ros_arguments += ["-r", f"image:={given['image']}"]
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
        on_exit=exited,
    )
    return [process]


def exited(event: ProcessExited, context: LaunchContext) -> list[object]:
    if event.returncode == 0 or context.is_shutdown:
        return []
    if event.returncode == BAD_INPUT:
        return [LogInfo(msg="amr-trt stopped on the bad input above, so it stays down.")]
    # The command as it ran: an includer's namespace and remappings are out of scope by now.
    again = ExecuteProcess(
        cmd=event.cmd, cwd=event.cwd, env=event.env, name="amr-trt", output="screen", on_exit=exited
    )
    return [TimerAction(period=RESPAWN_S, actions=[again])]


def generate_launch_description() -> LaunchDescription:
    declared = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in ARGUMENTS.items()
    ]
    return LaunchDescription([*declared, OpaqueFunction(function=start)])
