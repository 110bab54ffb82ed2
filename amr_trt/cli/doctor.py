"""`amr-trt doctor`. It makes its own flags, as the shared ones import what it must check."""

import argparse
import json
import sys
import time
from pathlib import Path

from amr_trt.cli.console import log_to_stderr, say
from amr_trt.cli.help import Help
from amr_trt.core.errors import UserError
from amr_trt.core.files import checked_root
from amr_trt.core.options import Option
from amr_trt.core.output import check_file, default_file, unfailing_print, write_file
from amr_trt.doctor.parts import SelfTest
from amr_trt.doctor.report import anonymous, make_report, without_secrets
from amr_trt.doctor.run import Examination

HELP = Help(
    examples="""
    # Check this machine.
    amr-trt doctor
    # Also check that a camera's frames arrive.
    amr-trt doctor --topic /camera/image_raw
    # Try the GPU too, and write a file for a bug report.
    amr-trt doctor --self-test
    """,
    common={
        "What to check": "--topic --wait --self-test --model",
        "Output": "--out --overwrite --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--topic", nargs="+", action="extend", help="Image topics that must work. Default: any.")
    add(
        "--wait", type=float, default=2.0, help="Seconds to listen; 0 not to. Default: %(default)g."
    )
    add("--root", type=Path, metavar="DIR", help="Stands in for /, in a container or a test.")
    add("--self-test", action="store_true", help="Also try the GPU, sensors and levers.")
    add("--model", help="The self-test's detector. Default: the nodes' own.")
    add("--prompts", nargs="+", help="What that detector looks for, if it is owlvit.")
    add("--precision", choices=("fp16", "fp32"), help="Of its engine. Default: the nodes' own.")
    add(
        "--optimization-level",
        type=int,
        choices=range(6),
        help="Of its engine. Default: the nodes' own.",
    )
    add("--images", type=Path, help="An image, folder or video for it. Default: portraits.")
    add("--out", type=Path, metavar="FILE", help="The report. A self-test always writes one.")
    add("--overwrite", action="store_true", help="Replace a report that is there.")
    add("--json", action="store_true", help="Print the report as JSON.")


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    examination, out = _examination(arguments), _out(arguments)
    for finding in examination.run():
        found, fix = without_secrets([finding.found, finding.fix])
        if not arguments.json:
            _say(f"{finding.level:5}{finding.check:16}{found}")
            if fix:
                _say(f"{'':21}Fix: {fix}")
    report = make_report(examination.findings, examination.benchmark)
    if out:
        report = anonymous(report, examination.root, examination.topics, examination.self_test)
    if arguments.json:
        _say(json.dumps(report))
    if out:
        write_file(out, json.dumps(report, indent=1).encode(), arguments.overwrite)
        say(f"The file to attach to a bug report is {out}.", file=sys.stderr)
    if failed := dict.fromkeys(f.check for f in examination.findings if f.exit_code):
        print(f"amr-trt: failed: {', '.join(failed)}. Each is given with its fix.", file=sys.stderr)
    return int(report["exit_code"])


def _say(*lines: str) -> None:
    with unfailing_print():
        say(*lines)


def _examination(arguments: argparse.Namespace) -> Examination:
    for key in ("model", "prompts", "precision", "optimization_level", "images"):
        if getattr(arguments, key) is not None and not arguments.self_test:
            raise UserError(f"`--{key.replace('_', '-')}` does nothing without `--self-test`.")
    wait_s = Option(float, None, between=(0, 600)).check(arguments.wait, "`--wait`")
    if arguments.topic and not wait_s:
        raise UserError("`--topic` does nothing with `--wait 0`.")
    root = checked_root(arguments.root)
    given = arguments.model, arguments.precision, arguments.optimization_level, arguments.images
    test = SelfTest(*given, tuple(arguments.prompts or ())) if arguments.self_test else None
    return Examination(root, arguments.topic or (), wait_s, test)


def _out(arguments: argparse.Namespace) -> Path | None:
    if not (arguments.out or arguments.self_test):
        return None
    dated = time.strftime("amr-trt-doctor-%Y%m%d-%H%M%S.json")
    out: Path = arguments.out or default_file(dated, arguments.overwrite)
    check_file(out, arguments.overwrite)
    return out
