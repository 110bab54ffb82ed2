"""`amr-trt suite`."""

import argparse
import json
import math
import sys
from dataclasses import asdict, replace
from pathlib import Path

from amr_trt.cli.console import log_to_stderr, say
from amr_trt.cli.flags import (
    RUNNING,
    add_json,
    add_options,
    add_settings,
    given_options,
    given_settings,
)
from amr_trt.cli.help import Help
from amr_trt.core.errors import UserError
from amr_trt.core.options import Option
from amr_trt.core.output import OutFolder, unfailing_print
from amr_trt.replay.job import JUNIT, REPORT
from amr_trt.replay.report import index
from amr_trt.replay.suite import INDEX, prepare_out, read_jobs
from amr_trt.replay.verdict import junit
from amr_trt.replay.workers import Assignment, JobOutcome, check_apart, run_locally, run_on_cluster

_OPTIONS = {
    "jobs": Option(int, 1, "Bags at once, each in a process of its own.", between=(1, 256)),
    "scheduler": Option(str, "", "The address of a Dask cluster to run them on."),
    "only": Option(str, (), "The names of the bags to run.", many=True),
    "timeout": Option(float, 0.0, "Seconds for each bag; 0 for any.", between=(0, 1e7)),
}
_SWITCHES = {
    "--overwrite": "Replace results that are there.",
    "--resume": "Skip each bag that has finished, if nothing that it rests on has changed.",
    "--update": "Make these runs the golden ones.",
}

HELP = Help(
    examples="""
    # Record the golden run of every bag in the list.
    amr-trt suite suite.yaml --update
    # Test a new model against them, two bags at a time.
    amr-trt suite suite.yaml --model candidate.yaml --jobs 2 --overwrite
    """,
    common={
        "What to run": "--only --model --backend --update",
        "How": "--jobs --timeout --resume",
        "Output": "--out --overwrite --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="The suite: a YAML list of bags and golden runs.")
    parser.add_argument(
        "--out", type=Path, default=Path("suite-results"), help="Default: %(default)s."
    )
    for flag, meaning in _SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    add_settings(parser, _OPTIONS)
    add_options(parser, *RUNNING, "jpeg_decoder")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    own, out = given_settings(arguments, _OPTIONS), arguments.out
    if own["scheduler"] and own["jobs"] > 1:
        raise UserError("A cluster's workers decide how many bags run at once. Leave `--jobs` out.")
    jobs = read_jobs(arguments.file, given_options(arguments), own["only"])
    assignments = [
        Assignment(
            replace(job, update=arguments.update),
            out.absolute() / job.name,
            arguments.resume,
            own["timeout"] or math.inf,
        )
        for job in jobs
    ]
    check_apart(assignments)
    with OutFolder(out, (JUNIT, INDEX), overwrite=True) as folder:
        prepare_out(out, jobs, arguments.overwrite or arguments.resume)
        finished: dict[str, JobOutcome] = {}
        for outcome in (
            run_on_cluster(assignments, own["scheduler"])
            if own["scheduler"]
            else run_locally(assignments, own["jobs"])
        ):
            finished[outcome.name] = outcome
            if not arguments.json:
                with unfailing_print():
                    say(*_lines(outcome, out))
        verdicts = {job.name: finished[job.name].verdict for job in jobs}
        try:
            folder.write(JUNIT, junit(verdicts))
            links = {n: f"{n}/{REPORT}" for n, v in verdicts.items() if v.status != "error"}
            folder.write(INDEX, index(str(arguments.file), verdicts, links))
            folder.commit()
        except UserError as error:
            if not any(verdict.status == "updated" for verdict in verdicts.values()):
                raise
            say(f"The golden runs are stored, but {JUNIT} is not. {error}", file=sys.stderr)
    failed = [name for name, verdict in verdicts.items() if not verdict.passed]
    with unfailing_print():
        if arguments.json:
            bags = {n: {**asdict(v), "skipped": finished[n].skipped} for n, v in verdicts.items()}
            print(json.dumps({"failed": failed, "bags": bags}))
        else:
            verb = "updated" if arguments.update else "passed"
            done = f"{len(jobs) - len(failed)} of {len(jobs)} {verb}"
            print(done + (f". Failed: {', '.join(failed)}." if failed else "."))
            say(f"See {out / INDEX}")
    return int(bool(failed))


def _lines(outcome: JobOutcome, out: Path) -> list[str]:
    name, verdict, skipped = outcome
    headline, *rest = verdict.text().split("\n")
    if verdict.status == "failed":
        rest.append(f"See {out / name / REPORT}")
    earlier = " (From an earlier run.)" * skipped
    return [f"{name}: {headline}{earlier}", *(f"  {line}" for line in rest)]
