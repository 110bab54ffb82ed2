"""`amr-trt power`. It needs only Python's own library."""

import argparse
import logging
import signal
from pathlib import Path

from amr_trt.cli.help import Help
from amr_trt.power.mode_service import ModeService

HELP = Help(
    examples="""
    # Let the watchdog switch between two modes. Run it as root.
    amr-trt power --allow 25W 15W
    """,
    common={
        "Flags": "--allow --root",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--allow", nargs="*", default=[], metavar="MODE", help="By name, the usual one too.")
    add("--root", type=Path, default=Path("/"), metavar="DIR", help="Stands in for /.")


def execute(arguments: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    service = ModeService(arguments.root.expanduser().resolve(), arguments.allow)
    signals: list[int] = []
    for stop in (signal.SIGINT, signal.SIGTERM):  # They only ask, so that a switch finishes.
        signal.signal(stop, lambda number, _: signals.append(number))
    service.serve(lambda: signals)
    return 0
