"""`amr-trt profile`."""

import argparse
import json

from amr_trt.cli.console import log_to_stderr
from amr_trt.cli.flags import BUILDER, ENGINE, add_json, add_options, pipeline_config
from amr_trt.cli.help import Help
from amr_trt.optimize.profile import profile, table

HELP = Help(
    examples="""
    # See which layers take the time.
    amr-trt profile --model best.onnx
    """,
    common={
        "The engine": "--model --precision --optimization-level --no-details",
        "Output": "--json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, *ENGINE, *BUILDER)
    parser.add_argument(
        "--no-details",
        action="store_true",
        help="Profile the very plan that the nodes run. It needs no build, and hides precisions.",
    )
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    report = profile(pipeline_config(arguments), details=not arguments.no_details)
    print(json.dumps(report) if arguments.json else table(report))
    return 0
