"""`amr-trt build`."""

import argparse
import json
from pathlib import Path

from amr_trt.cli.console import log_to_stderr, say
from amr_trt.cli.flags import BUILDER, ENGINE, add_json, add_options, given_options, pipeline_config
from amr_trt.cli.help import Help
from amr_trt.core.errors import UserError
from amr_trt.core.output import check_file
from amr_trt.pipeline.ahead import build_all
from amr_trt.pipeline.backends import build_ahead

HELP = Help(
    examples="""
    # Build one model's engine, so that the nodes start at once.
    amr-trt build --model best.onnx
    # Build every engine that a robot needs, for other boards of its kind.
    amr-trt build --config robot.yaml --out fleet_cache
    """,
    common={
        "The engine": "--model --precision --optimization-level --fp32-layers --dla-core",
        "A whole robot": "--config --namespace --also",
        "Output": "--out --overwrite --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, *ENGINE, *BUILDER)
    add = parser.add_argument
    add("--config", type=Path, help="The nodes' parameter file: build all that it can run.")
    add("--namespace", default="", help="With --config: the nodes', if its sections name one.")
    add("--also", nargs="+", default=[], metavar="MODEL", help="With --config: coming updates.")
    add("--out", type=Path, help="A plain .engine file; with --config, a folder for other boards.")
    add("--overwrite", action="store_true", help="Replace what is in `--out`.")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    if arguments.config:
        return _build_config(arguments)
    if arguments.also or arguments.namespace:
        raise UserError("`--also` and `--namespace` go with `--config`. Add it, or remove them.")
    if arguments.out:
        check_file(arguments.out, arguments.overwrite)
    built = build_ahead(pipeline_config(arguments), arguments.out)
    say(json.dumps(built) if arguments.json else built["plan"])
    return 0


def _build_config(arguments: argparse.Namespace) -> int:
    from amr_trt.ros.config_file import read_config

    config = read_config(arguments.config, arguments.namespace, given_options(arguments))
    built = build_all(config, arguments.also, arguments.out, arguments.overwrite)
    say(*[json.dumps(built)] if arguments.json else [built["folder"], *built["files"]])
    return 0
