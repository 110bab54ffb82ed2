"""`amr-trt`: picks the command, and turns its ending into an exit code."""

import argparse
import signal
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import takewhile
from types import ModuleType
from typing import Any, NoReturn

from amr_trt import __version__
from amr_trt.cli.console import plain_text, say
from amr_trt.core.errors import GpuFault, UserError, nearest, suggest
from amr_trt.core.interrupts import interrupt

BAD_INPUT, GPU_FAULT, INTERRUPTED = 2, 3, 130
_GROUPS = {
    "Start here": {
        "detect": "Draw what a model finds in pictures, a video or a bag.",
        "init": "Write a config for this robot, or a manifest for a model.",
        "doctor": "Check this machine, and give the fix for each fault.",
    },
    "On the robot": {
        "run": "Run the ROS nodes.",
        "watchdog": "Trade speed against heat, and slow a robot that cannot see.",
        "health": "Ask the running nodes whether they are well.",
        "calibrate": "Find a camera's pose on the robot, from depth or tags.",
        "power": "On a Jetson's host, change the power mode for the watchdog.",
    },
    "Test a release": {
        "replay": "Run a bag, a video or pictures, and compare with a golden run.",
        "suite": "Replay a list of bags against their golden runs.",
        "eval": "Measure a model's mAP on pictures with COCO or YOLO labels.",
        "track": "Give the objects in stored detections stable IDs.",
    },
    "Models and engines": {
        "build": "Build a model's TensorRT engine ahead of time.",
        "teach-floor": "Fit the indoor floor model to your own site.",
        "sign": "Sign a model's manifest, for robots that trust only signed ones.",
        "quantize": "Make an INT8 model that stays accurate on your pictures.",
        "compare": "Show where two models, precisions or back ends differ.",
        "tune": "Search for the fastest engine that is still accurate.",
        "profile": "Show an engine's time and precision, layer by layer.",
        "bench": "Measure latency, beside the bare engine and the usual node.",
    },
}
COMMANDS = {name: purpose for group in _GROUPS.values() for name, purpose in group.items()}
_HELP_FLAGS = {"-h", "--help", "--help-all"}
_INPUTS = ("topic", "data", "images", "coco")  # How the flags end that choose what is read.


class _Store(argparse.Action):
    """Given a flag twice, argparse would drop its first value and say nothing."""

    given = False

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        earlier: Any = getattr(namespace, self.dest, None)
        if self.given and isinstance(values, list):
            values = earlier + values
        elif self.given and self.dest == "lidar_topic":  # A list, with commas.
            values = f"{earlier},{values}"
        elif self.given and values != earlier:
            if self.dest.endswith(_INPUTS):
                raise UserError(
                    f"`{flag}` is given as {earlier} and as {values}, and takes one. "
                    "Run the command once for each."
                )
            # Scripts override their usual settings so. A value may be an address, and secret.
            say(f"`{flag}` is given more than once. The last one counts.", file=sys.stderr)
        self.given = True
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """For one command line."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _Store)

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: --"):
            flag = message.split()[2].partition("=")[0]
            near = nearest(flag, self._option_string_actions)
            hint = f"Did you mean `{near}`?" if near else f"See `{self.prog} --help-all`."
            raise UserError(f"Unknown flag {flag}. {hint}")
        raise UserError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # SIGTERM then cleans up as Ctrl-C does. A shell's background job goes on ignoring Ctrl-C.
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number, handler in before.items():
        if number == signal.SIGTERM or handler != signal.SIG_IGN:
            signal.signal(number, interrupt)
    try:
        with plain_text():
            return _dispatch(words)
    except (UserError, GpuFault) as error:
        say(f"amr-trt: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, UserError) else GPU_FAULT
    except KeyboardInterrupt:
        return 0 if words[:1] == ["run"] else INTERRUPTED
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is interrupt:  # A command's own lasts to the very end.
                signal.signal(number, handler)


def module_of(command: str) -> ModuleType:
    """It has `HELP`, `add_arguments` and `execute`."""
    return import_module(f"amr_trt.cli.{command.replace('-', '_')}")


def _overview() -> Iterator[str]:
    yield "usage: amr-trt COMMAND [FLAGS]"
    for title, commands in _GROUPS.items():
        yield from ("", f"{title}:")
        yield from (f"  {name:13}{purpose}" for name, purpose in commands.items())
    yield from ("", "`amr-trt COMMAND --help` shows examples and the common flags.")


def _dispatch(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name == "--version":
        print(__version__)
        return 0
    if name in _HELP_FLAGS:
        print(*_overview(), sep="\n")
        return 0 if argv else BAD_INPUT
    if name not in COMMANDS:
        raise UserError(f"Unknown command `{name}`. {suggest(name, COMMANDS)}")
    # An abbreviation that works today would break when a later flag shares it.
    parser = Parser(prog=f"amr-trt {name}", description=COMMANDS[name], allow_abbrev=False)
    command = module_of(name)
    command.add_arguments(parser)
    if asked := _HELP_FLAGS.intersection(takewhile(lambda w: w not in ("--", "--ros-args"), argv)):
        print(command.HELP.text(parser, everything="--help-all" in asked))
        return 0
    try:
        return int(command.execute(parser.parse_args(argv[1:])))
    except ModuleNotFoundError as error:
        raise UserError(
            f"`{name}` needs the Python module {error.name}. Source ROS 2 if it is one of ROS's, "
            "or run through `./dev run`, which installs everything."
        ) from None
