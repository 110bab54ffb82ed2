"""`amr-trt health`. A container runs it twice a minute, so it imports little."""

import argparse
import json

from amr_trt.cli.console import say
from amr_trt.cli.help import Help
from amr_trt.core.options import Option
from amr_trt.doctor.health import Checkup, describe_rungs, rung_of

_WAIT = Option(
    float, 10.0, "Seconds to wait for a report. Default: %(default)g.", between=(0.1, 3600)
)

HELP = Help(
    examples="""
    # The exit code is 0 if the nodes in /robot are well.
    amr-trt health --namespace /robot
    """,
    common={
        "Flags": "--namespace --wait --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--namespace", default="/", help="The nodes' namespace.")
    parser.add_argument("--wait", type=float, default=_WAIT.default, help=_WAIT.help)
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")


def execute(arguments: argparse.Namespace) -> int:
    wait_s = _WAIT.check(arguments.wait, "`--wait`")
    from amr_trt.ros.probes.listener import hear_health

    topic, reports = hear_health(arguments.namespace, wait_s)
    healths = [report.health for report in reports]
    well, seeing, parts = Checkup.of(healths, [report.watchdog_loss for report in reports])
    if arguments.json:
        rows = [
            {"name": p.label, "state": p.state.value, "fault": p.fault.value, "reason": p.reason}
            | ({"file": p.file, "sha256": p.sha256} if p.file else {})
            for p in parts
        ]
        print(json.dumps({"well": well, "seeing": seeing, "rung": rung_of(healths), "parts": rows}))
    elif not healths:
        say(
            f"Nothing came on {topic} in {wait_s:g} s. "
            "Check that the nodes run, `--namespace` and ROS_DOMAIN_ID."
        )
    else:
        for part in parts:
            label = f"{part.label} ({part.file})" if part.file else part.label
            say(f"{label}: {part.state.value}. {part.reason}")
        for line in describe_rungs(healths):
            say(line)
        if len(healths) > 1:
            say(
                f"{len(healths)} processes report on {topic}. If they are not all this robot's, "
                "give each robot its own namespace or ROS_DOMAIN_ID."
            )
    return 0 if well else 1
