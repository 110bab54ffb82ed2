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
from amr_trt.core.errors import UserError, suggest
from amr_trt.core.options import Option
from amr_trt.core.output import OutFolder, current, tidy, unfailing_print, writing_to
from amr_trt.replay.job import JUNIT, REPORT, REPORTS, Job
from amr_trt.replay.store import FILES
from amr_trt.replay.suite import read_jobs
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="The suite: a YAML list of bags and golden runs.")
    parser.add_argument(
        "--out", type=Path, default=Path("suite-results"), help="Default: suite-results."
    )
    for flag, meaning in _SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    add_settings(parser, _OPTIONS)
    add_options(parser, *RUNNING)
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    own, out = given_settings(arguments, _OPTIONS), arguments.out
    if own["scheduler"] and own["jobs"] > 1:
        raise UserError("A cluster's workers decide how many bags run at once. Leave `--jobs` out.")
    jobs = _chosen(read_jobs(arguments.file, given_options(arguments)), own["only"])
    orders = [
        Assignment(
            replace(job, update=arguments.update),
            out.absolute() / job.name,
            arguments.resume,
            own["timeout"] or math.inf,
        )
        for job in jobs
    ]
    check_apart(orders)
    with OutFolder(out, (JUNIT,), overwrite=True) as folder:
        _prepare(out, jobs, arguments.overwrite or arguments.resume)
        finished: dict[str, JobOutcome] = {}
        for outcome in (
            run_on_cluster(orders, own["scheduler"])
            if own["scheduler"]
            else run_locally(orders, own["jobs"])
        ):
            finished[outcome.name] = outcome
            if not arguments.json:
                with unfailing_print():
                    say(*_lines(outcome, out))
        verdicts = {job.name: finished[job.name].verdict for job in jobs}
        try:
            folder.write(JUNIT, junit(verdicts))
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
    return int(bool(failed))


def _prepare(out: Path, jobs: list[Job], may_replace: bool) -> None:
    results = [out / JUNIT]
    with writing_to(out):
        for job in jobs:
            results += [current(out / job.name, name) for name in (*FILES, *REPORTS, *job.extras())]
        if not may_replace and any(path.exists() for path in results):
            raise UserError(f"{out} holds results already. Add `--resume`, or `--overwrite`.")
        (out / JUNIT).unlink(missing_ok=True)  # An interrupted run must not leave an old pass.
        for folder in list(out.iterdir()):  # A killed suite may have had other bags.
            tidy(folder)


def _chosen(jobs: list[Job], only: tuple[str, ...]) -> list[Job]:
    names = [job.name for job in jobs]
    for name in (name for name in only if name not in names):
        raise UserError(f"The suite has no bag called `{name}`. {suggest(name, names)}")
    return [job for job in jobs if job.name in (only or names)]


def _lines(outcome: JobOutcome, out: Path) -> list[str]:
    name, verdict, skipped = outcome
    headline, *rest = verdict.text().split("\n")
    if verdict.status == "failed":
        rest.append(f"See {out / name / REPORT}")
    earlier = " (From an earlier run.)" * skipped
    return [f"{name}: {headline}{earlier}", *(f"  {line}" for line in rest)]
