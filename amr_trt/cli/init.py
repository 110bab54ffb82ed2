"""`amr-trt init`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from amr_trt.cli.console import log_to_stderr, say
from amr_trt.cli.flags import add_json, add_settings, add_stated, given_settings
from amr_trt.cli.help import Help
from amr_trt.core.options import Option, options_of
from amr_trt.core.output import unfailing_print
from amr_trt.onboarding.run import DEFAULT_OUT, FirstFiles, RobotSearch, initialise
from amr_trt.scene.config import SceneConfig

_OPTIONS = {
    "model": Option(str, "", "The model to run. A file with no manifest gets one."),
    "topic": Option(str, (), "The cameras' image topics. Default: one of each camera.", many=True),
    "namespace": Option(str, "", "The namespace that the nodes will run in."),
    "wait": Option(float, 5.0, "Seconds to wait for each live topic.", between=(1, 600)),
}
_OUTLINE = options_of(SceneConfig, "robot_radius_m", "footprint")

HELP = Help(
    examples="""
    # Write a config, an RViz layout and Nav2's keys for the robot that is running.
    amr-trt init --robot-radius-m 0.3
    # The same from a bag, with your own model.
    amr-trt init dock.mcap --model best.onnx
    # With no robot, write only the model's manifest.
    amr-trt init --model best.onnx
    """,
    common={
        "The model": "--model",
        "The robot": "--topic --namespace --robot-radius-m --footprint --wait",
        "Output": "--out --overwrite --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bag", type=Path, nargs="?", help="A recording of the robot. Default: its live topics.")
    add_settings(parser, _OPTIONS)
    add_stated(parser, _OUTLINE)
    where = f"The folder for all files. Default: {DEFAULT_OUT}, with a manifest beside its model."
    add("--out", type=Path, metavar="DIR", help=where)
    add("--overwrite", action="store_true", help="Replace files that are there.")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    given, outline = given_settings(arguments, _OPTIONS), given_settings(arguments, _OUTLINE)
    search = RobotSearch(arguments.bag, given["topic"], given["namespace"], given["wait"], outline)
    report = initialise(search, given["model"], arguments.out, arguments.overwrite)
    with unfailing_print():
        say(*[json.dumps(asdict(report))] if arguments.json else _lines(report))
    return int(not report.ready)


def _lines(report: FirstFiles) -> Iterator[str]:
    yield from report.found
    yield f"Wrote {', '.join(report.files) or 'nothing'}."
    for file, questions in report.to_do.items():
        yield from ("", f"To do in {file}:")
        yield from (f"  {number}. {question}" for number, question in enumerate(questions, 1))
    if report.ready:
        yield from ("", "Next:", *(f"  {command}" for command in report.commands))
    else:
        yield from ("", "The model cannot load yet. Answer, and run this again with `--overwrite`.")
