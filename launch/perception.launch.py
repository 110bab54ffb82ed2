"""The perception nodes, composed in one process, and their watchdog in another.

It imports nothing of amr_trt, as `ros2` runs in the system's Python and we may be in a venv.
"""

import sys
from difflib import get_close_matches
from functools import partial
from itertools import pairwise
from pathlib import Path
from time import monotonic

from launch import LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    GroupAction,
    LogInfo,
    OpaqueFunction,
    Shutdown,
    TimerAction,
)
from launch.events.process import ProcessExited
from launch_ros.actions import Node
from launch_ros.substitutions import ExecutableInPackage

BAD_INPUT = 2
FIRST_PAUSE_S, LONGEST_PAUSE_S, STABLE_S = 2.0, 30.0, 60.0
ARGUMENTS = {
    "model": ("", "A shipped model's name, a manifest or an ONNX file. It replaces the config's."),
    "prompts": ("", "What owlvit looks for, with commas between. It replaces the config's."),
    "config": (str(Path(__file__).parents[1] / "config/perception.yaml"), "A parameter file."),
    "namespace": ("", "The namespace of the nodes and their topics."),
    "image": ("image", "The Image or CompressedImage topic."),
    "camera_info": ("", "Its CameraInfo topic. If empty, it is the one beside the image."),
    "depth": ("", "Its aligned depth topic, which turns depth on; or true or false."),
    "lidar": ("", "A PointCloud2 or LaserScan topic, which turns the lidar on; or true or false."),
    "tf": ("", "The TF topic. If empty, it is /tf. `tf` means the namespace's own."),
    "use_sim_time": ("", "Whether to follow /clock. If empty, the config decides."),
    "watchdog": ("true", "Whether to start the watchdog."),
    "watchdog_config": ("", "A file with your changes to config/watchdog.yaml."),
    "watchdog_root": ("", "The folder that stands in for / for the watchdog, in a container."),
    "metrics_port": ("", "The pipeline's port for Prometheus. The watchdog takes the next."),
    "metrics_address": ("", "The address that both serve metrics on. If empty, it is loopback."),
    "view_port": ("", "The port of the live view's page; empty for the config's."),
    "view_address": ("", "Where it listens; empty for the config's, which is loopback."),
    "bag": ("", "A bag to play on the image topic, in simulated time."),
    "bag_topic": ("", "The bag's image topic, if it has several."),
}
SWITCH = {"true": True, "1": True, "false": False, "0": False}
# Launch cannot tell what an includer passed to us from what it declared for itself. So any argument
# may have this prefix, and under an includer these need it: each could play a bag into a robot, or
# leave it without its watchdog, or open a port.
PREFIX = "amr_trt_"
GUARDED = ("watchdog", "bag", "metrics", "view")  # As the first word of a name.
LAUNCHS_OWN = ("launch-prefix", "launch-prefix-filter")


def start(context: LaunchContext) -> list[object]:
    given, notes = read_arguments(context)
    if (watched := SWITCH.get(given["watchdog"].lower())) is None:
        name = "watchdog" if is_alone() else f"{PREFIX}watchdog"
        raise RuntimeError(f"`{name}` is {given['watchdog']!r}; expected true or false.")
    sim_time = given["use_sim_time"].lower() or ("true" if given["bag"] else "")
    clock = ["-p", f"use_sim_time:={sim_time}"] if sim_time else []
    # launch_ros would skip a missing parameter file with a warning, where we must stop.
    ros_arguments = ["--params-file", str(Path(given["config"]).expanduser()), *clock]
    ros_arguments += served(given, "metrics") + served(given, "view")
    ros_arguments += ["-p", "expect_watchdog:=true"] if watched else []
    if given["image"] != "image":  # The first rule wins, so this would hide an includer's.
        ros_arguments += ["-r", f"image:={given['image']}"]
    ros_arguments += scene_inputs(given)

    def node(name: str, arguments: list[str], ros_arguments: list[str]) -> Node:
        return Node(
            package="amr_trt",
            executable="amr-trt",
            exec_name=name,
            arguments=arguments,
            ros_arguments=ros_arguments or None,
            namespace=given["namespace"] or None,
            output="screen",
            on_exit=partial(exited, name, FIRST_PAUSE_S, monotonic()),
        )

    prompts = [word.strip() for word in given["prompts"].split(",") if word.strip()]
    chosen = [*flags(model=given["model"]), *(["--prompts", *prompts] if prompts else [])]
    processes = [node("amr-trt", ["run", *chosen], ros_arguments)]
    if watched:
        own = flags(config=given["watchdog_config"], root=given["watchdog_root"])
        processes.append(node("watchdog", ["watchdog", *own], clock + served(given, "metrics", 1)))
    if given["bag"]:
        processes.append(player(context, given))
    return [*(LogInfo(msg=note) for note in notes), *processes]


def read_arguments(context: LaunchContext) -> tuple[dict[str, str], list[str]]:
    """Each argument's value, and what to tell an includer about its own."""
    alone, found = is_alone(), context.launch_configurations
    for name in (word.partition(":=")[0] for word in context.argv if alone):
        if name.removeprefix(PREFIX) not in (*ARGUMENTS, *LAUNCHS_OWN):
            near = get_close_matches(name.removeprefix(PREFIX).lower(), ARGUMENTS, 1, 0.8)
            hint = f"Did you mean `{near[0]}`?" if near else f"Choose from: {', '.join(ARGUMENTS)}."
            raise RuntimeError(f"Unknown launch argument `{name}`. {hint}")
    given, taken, notes = {}, [], []
    for name, (default, _) in ARGUMENTS.items():
        given[name] = found.get(PREFIX + name, found[name])
        if alone or PREFIX + name in found or given[name] == default:
            continue
        if name.partition("_")[0] in GUARDED:
            given[name] = default
            notes.append(
                f"amr_trt ignores `{name}` of the launch file that includes it. If that was meant "
                f"for amr_trt, name it `{PREFIX}{name}`."
            )
        else:
            taken.append(f"{name}:={given[name]}")
    if taken:
        notes.append(f"amr_trt takes from the launch file that includes it: {' '.join(taken)}")
    return given, notes


def served(given: dict[str, str], name: str, offset: int = 0) -> list[str]:
    port, address = given[f"{name}_port"], given[f"{name}_address"]
    if port and not (port.isdecimal() and int(port) < 65535):
        raise RuntimeError(f"`{name}_port` is {port!r}; expected 1 to 65534, or 0 for none.")
    arguments = ["-p", f"{name}_port:={int(port) and int(port) + offset}"] if port else []
    return [*arguments, "-p", f"{name}_address:='{address}'"] if address else arguments


def scene_inputs(given: dict[str, str]) -> list[str]:
    tf, words = given["tf"], []
    remaps = {"camera_info": given["camera_info"], "/tf": tf, "/tf_static": tf and f"{tf}_static"}
    for name in filter(given.get, ("depth", "lidar")):
        switch = SWITCH.get(given[name].lower())
        remaps[name] = given[name] if switch is None else ""
        words += ["-p", f"{name}:={'false' if switch is False else 'true'}"]
    return [
        *(word for name, to in remaps.items() if to for word in ("-r", f"{name}:={to}")),
        *words,
    ]


def player(context: LaunchContext, given: dict[str, str]) -> ExecuteProcess:
    """It takes no ROS arguments, so an includer's namespace and remappings go in its flags."""
    outer = context.launch_configurations.get("ros_namespace") or ""
    inner = given["namespace"]
    namespace = inner if inner.startswith("/") else f"{outer.rstrip('/')}/{inner}"
    remapped = dict(reversed(context.launch_configurations.get("ros_remaps", [])))
    own = flags(
        namespace=namespace.rstrip("/"),
        image_topic=remapped.get("image", "") if given["image"] == "image" else given["image"],
        detections_topic=remapped.get("detections", ""),
        topic=given["bag_topic"],
        wait="0",  # An engine may have to be built first.
    )
    bag = str(Path(given["bag"]).expanduser().absolute())
    return ExecuteProcess(
        cmd=[ExecutableInPackage("amr-trt", "amr_trt"), "replay", bag, "--live", *own],
        name="replay",
        output="screen",
        on_exit=lambda _, context: the_end(context),
    )


def flags(**values: str) -> list[str]:
    return [f"--{key.replace('_', '-')}={value}" for key, value in values.items() if value]


def exited(
    name: str, pause_s: float, started_s: float, event: ProcessExited, context: LaunchContext
) -> list[object]:
    if context.is_shutdown:
        return []
    if event.returncode in (0, BAD_INPUT):
        said = LogInfo(msg=f"{name} stopped on the bad input above, so it stays down.")
        ending = the_end(context) if name == "amr-trt" or event.returncode else []
        return [said, *ending] if event.returncode else ending
    if monotonic() - started_s > STABLE_S:
        pause_s = FIRST_PAUSE_S
    # The command as it ran: an includer's namespace and remappings are out of scope by now.
    again = ExecuteProcess(
        cmd=event.cmd,
        cwd=event.cwd,
        env=event.env,
        name=name,
        output="screen",
        on_exit=partial(exited, name, min(2 * pause_s, LONGEST_PAUSE_S), monotonic() + pause_s),
    )
    said = LogInfo(msg=f"Starting {name} again in {pause_s:g} s.")
    return [said, TimerAction(period=pause_s, actions=[again])]


def the_end(context: LaunchContext) -> list[object]:
    """In a robot's launch file the rest runs on, and the watchdog keeps that robot still."""
    return [Shutdown()] if is_alone() and not context.is_shutdown else []


def is_alone() -> bool:
    """Whether `ros2 launch` was given this very file, and not an includer of the same name."""
    valued = [f"--{name}" for name in LAUNCHS_OWN]
    words = [
        word
        for before, word in pairwise(sys.argv)
        if not word.startswith("-") and ":=" not in word and before not in valued
    ]
    here = Path(__file__).absolute()  # Installed, it is share/PACKAGE/launch/NAME.
    if len(words) == 2 and words[0] == "launch":
        return Path(words[1]).resolve() == here.resolve()
    return words == ["launch", here.parents[1].name, here.name]


def generate_launch_description() -> LaunchDescription:
    declared = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in ARGUMENTS.items()
    ]
    # In a group, so that our defaults do not become those of an includer's own arguments.
    return LaunchDescription([GroupAction([*declared, OpaqueFunction(function=start)])])
