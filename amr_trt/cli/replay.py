"""`amr-trt replay`."""

import argparse
import json
import sys
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from amr_trt.cli import live
from amr_trt.cli.console import log_to_stderr, progress, say
from amr_trt.cli.flags import add_json, add_stated, given_settings
from amr_trt.core.errors import UserError
from amr_trt.core.output import unfailing_print
from amr_trt.replay.incident import Likeness, compare_with_robot
from amr_trt.replay.job import REPORT, Folders, replay_into
from amr_trt.replay.scene.section import summary
from amr_trt.replay.store import RunSummary
from amr_trt.replay.suite import SETTINGS, make_job
from amr_trt.replay.verdict import Verdict

_FIGURES = [field.name for field in fields(RunSummary)]
_FIGURES += ["complete", "cut_off", "latency_ms", "tracks", "reuse", "problems"]
_NOT_LIVE = ["against", "update", "video", "mcap", "max_latency_ms"]
_NOT_LIVE += ["track", "detections_3d", "obstacles", "speed_limit", "floor_model"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="A bag, a video, an image or a folder of images.")
    parser.add_argument("--out", type=Path, help="The folder for the results.")
    parser.add_argument("--overwrite", action="store_true", help="Replace results that are there.")
    parser.add_argument(
        "--against", type=Path, metavar="GOLDEN_DIR", help="An earlier replay's results to match."
    )
    parser.add_argument("--update", action="store_true", help="Make this run the golden one.")
    add_stated(parser, SETTINGS)
    live.add_arguments(parser)
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    settings = given_settings(arguments, SETTINGS)
    if arguments.live:
        defaults = {key: option.default for key, option in SETTINGS.items()}
        return _play(argparse.Namespace(**defaults | vars(arguments)))
    log_to_stderr()
    path, out = arguments.input, arguments.out
    if out is None:
        raise UserError("`--out` is required. Give it a folder for the results.")
    job = make_job(path.absolute().name, path, arguments.against, settings)
    job = replace(job, update=arguments.update)
    with Folders(job, out, arguments.overwrite) as folders:
        staging = folders.out.staging()
        run, verdict = replay_into(staging, job, out, progress)
        likeness = compare_with_robot(path, run, staging)
        folders.commit(verdict)
    with unfailing_print():
        _print(arguments, run, verdict, likeness)
    return int(not verdict.passed)


def _print(
    arguments: argparse.Namespace, run: dict[str, Any], verdict: Verdict, likeness: Likeness | None
) -> None:
    out = arguments.out
    if arguments.json:
        figures = {key: run[key] for key in _FIGURES if key in run}
        figures |= {"incident": asdict(likeness)} if likeness else {}
        print(json.dumps({**figures, **asdict(verdict)}))
    else:
        say(
            f"{run['detections']} detections in {run['frames']} frames ({len(run['dropped'])} "
            f"dropped, {run['truncated']} cut to their best), written to {out}"
        )
        if scene := summary(run):
            print(scene)
        if likeness:
            say(likeness.text)
        if verdict.status != "recorded" or verdict.notes:
            say(*verdict.text().split("\n"), f"See {out / REPORT}")


def _play(arguments: argparse.Namespace) -> int:
    for key in (key for key in _NOT_LIVE if getattr(arguments, key)):
        raise UserError(
            f"`--live` stores and judges nothing, so it takes no `--{key.replace('_', '-')}`. "
            "Leave one of them out."
        )
    if arguments.out:
        print("`--live` writes nothing to `--out`.", file=sys.stderr)
    arguments.end = arguments.end or None
    return live.execute(arguments)
