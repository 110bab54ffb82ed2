"""`amr-trt run`."""

import argparse

from amr_trt.cli.flags import BUILDER, RUNNING, add_options, given_options
from amr_trt.cli.help import Help

HELP = Help(
    examples="""
    # Detect on a camera's topic.
    amr-trt run --ros-args -r image:=/camera/image_raw
    # Run with a robot's config, which `amr-trt init` writes.
    amr-trt run --ros-args --params-file robot/perception.yaml
    """,
    common={
        "The model": "--model --prompts --precision --backend --optimization-level",
        "ROS": "--ros-args",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, *RUNNING, "class_scores", "jpeg_decoder", *BUILDER)
    parser.add_argument(
        "--ros-args",
        nargs=argparse.REMAINDER,
        default=[],
        help="Remappings and parameters, as for any node. The flags above win over them.",
    )


def execute(arguments: argparse.Namespace) -> int:
    from amr_trt.ros.run import run

    run(["--ros-args", *arguments.ros_args], given_options(arguments))
    return 0
