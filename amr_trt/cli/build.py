"""`amr-trt build`."""

import argparse
import json
from pathlib import Path

from amr_trt.cli.console import log_to_stderr
from amr_trt.cli.flags import BUILDER, ENGINE, add_json, add_options, pipeline_config
from amr_trt.pipeline.backends import build_ahead


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, *ENGINE, *BUILDER)
    parser.add_argument("--out", type=Path, help="Also write it here, as a plain .engine file.")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    built = build_ahead(pipeline_config(arguments), arguments.out)
    print(json.dumps(built) if arguments.json else built["plan"])
    return 0
