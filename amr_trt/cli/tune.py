"""`amr-trt tune`."""

import argparse
import json
import math
from dataclasses import asdict
from pathlib import Path

from amr_trt.cli.console import log_to_stderr
from amr_trt.cli.flags import (
    BUILDER,
    ENGINE,
    add_json,
    add_options,
    add_settings,
    given_settings,
    pipeline_config,
)
from amr_trt.cli.help import Help
from amr_trt.core.child import run_child
from amr_trt.core.errors import UserError
from amr_trt.core.options import Option, options_of
from amr_trt.engines.recipe import Recipe
from amr_trt.optimize.tune.report import table
from amr_trt.optimize.tune.routes import (
    DEFAULT_EXPRESSION,
    Knob,
    KnobSpace,
    our_knobs,
    tensorrt_knobs,
)
from amr_trt.optimize.tune.search import Rules, tune
from amr_trt.optimize.tune.trials import Trials, ask_knobs
from amr_trt.pipeline.backends import load_for
from amr_trt.sources.recording import open_data

_OPTIONS = {
    **options_of(Rules, "search"),
    "frames": Option(int, 200, "How many of `--data` to judge by.", between=(1, 10**5)),
    **options_of(Rules, "max_mismatch"),
    "budget": Option(float, 0.0, "Seconds for the search; 0 for any.", between=(0, 1e8)),
    "timeout": Option(float, Rules.timeout_s, "Seconds for one route.", between=(1, 1e6)),
}

HELP = Help(
    examples="""
    # Search for an hour at most.
    amr-trt tune --model best.onnx --data images/ --budget 3600
    # See what it would try.
    amr-trt tune --model best.onnx --dry-run
    """,
    common={
        "Input": "--model --data --topic",
        "The search": "--routes --search --budget --max-mismatch --list-knobs --dry-run",
        "An earlier search": "--continue --overwrite",
        "Output": "--json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, help="Pictures, a video or a bag, like what the robot sees.")
    add("--topic", default="", help="In a bag: the image topic, if there are several.")
    add("--routes", default=DEFAULT_EXPRESSION, help="Default: --routes='%(default)s'")
    add_settings(parser, _OPTIONS)
    add("--list-knobs", action="store_true", help="List what `--routes` can set.")
    add("--dry-run", action="store_true", help="List the routes, and build nothing.")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier("--continue", action="store_true", dest="resume", help="Go on from the log.")
    earlier("--overwrite", action="store_true", help="Discard the log, and start again.")
    add_options(parser, *ENGINE, *(key for key in BUILDER if key != "tuned"))
    add_options(parser, "score", "iou", "rotation", "bit_depth")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    given_settings(arguments, _OPTIONS)
    config = pipeline_config(arguments)
    base = Recipe.of(config.models[0], config.models[0].precision, config.optimization_level)

    def ask_tensorrt() -> list[Knob]:
        return tensorrt_knobs(run_child("listing TensorRT's knobs", ask_knobs, arguments.timeout))

    if arguments.list_knobs:
        knobs = [*our_knobs(base), *ask_tensorrt()]
        lines = [f"-{k.name}={k.values}  (now {k.default or 'none'})  {k.help}" for k in knobs]
        print(json.dumps(list(map(asdict, knobs))) if arguments.json else "\n".join(lines))
        return 0
    space = KnobSpace(arguments.routes, base, ask_tensorrt)
    if arguments.dry_run:
        load_for(config, config.models[0])
        base.profile()
        names = [route.name for route in space.routes(arguments.search)]
        print(json.dumps(names) if arguments.json else "\n".join(names))
        return 0
    if arguments.data is None:
        raise UserError("Tuning judges accuracy on your own pictures. Give them with `--data`.")
    rules = Rules(
        search=arguments.search,
        max_mismatch=arguments.max_mismatch,
        budget_s=arguments.budget or math.inf,
        timeout_s=arguments.timeout,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
    )
    topic = open_data(arguments.data, arguments.topic).topic
    report = tune(Trials(config, arguments.data, arguments.frames, topic), base, space, rules)
    print(json.dumps(report) if arguments.json else table(report))
    return 0 if report["winner"] else 1
