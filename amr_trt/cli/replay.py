"""`amr-trt replay`, which with `--live` plays to running nodes instead."""

import argparse
import json
import logging
import math
import sys
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amr_trt.cli.console import log_to_stderr, progress, say
from amr_trt.cli.flags import add_json, add_settings, add_stated, given_settings
from amr_trt.cli.help import Help
from amr_trt.core.errors import UserError
from amr_trt.core.options import Option
from amr_trt.core.output import unfailing_print
from amr_trt.replay.incident import Likeness, compare_with_robot
from amr_trt.replay.job import REPORT, SELECTION_OPTIONS, Folders, replay_into
from amr_trt.replay.report import scene_summary
from amr_trt.replay.store import RunSummary
from amr_trt.replay.suite import SETTINGS, make_job
from amr_trt.replay.verdict import Verdict
from amr_trt.sources.bags.incidents import is_masked
from amr_trt.sources.recording import BagRecording, open_recording

if TYPE_CHECKING:
    from amr_trt.bench.live import LiveReport

_FIGURES = [field.name for field in fields(RunSummary)]
_FIGURES += ["complete", "cut_off", "latency_ms", "tracks", "reuse", "problems", "tags_found"]
_NOT_LIVE = ["against", "update", "video", "mcap", "max_latency_ms"]
_NOT_LIVE += ["track", "detections_3d", "obstacles", "speed_limit", "floor_model", "tags"]
_LIVE_SETTINGS = (*SELECTION_OPTIONS, "camera_info_topic", "depth_topic")
_MARKS = ("people_masked", "input_masked")
_LIVE_OPTIONS = {
    "namespace": Option(str, "", "With `--live`: the nodes' namespace."),
    "image_topic": Option(str, "image", "With `--live`: where the nodes take images."),
    "detections_topic": Option(str, "", "With `--live`: where they answer; empty to find out."),
    "wait": Option(
        float, 60.0, "With `--live`: seconds to wait for the nodes; 0 for ever.", between=(0, 1e6)
    ),
}

log = logging.getLogger(__name__)

HELP = Help(
    examples="""
    # Record a golden run: results that you have checked.
    amr-trt replay dock.mcap --model old.yaml --out goldens/dock
    # Compare a new model with it. The exit code is 1 if it fails.
    amr-trt replay dock.mcap --model new.yaml --out run --against goldens/dock
    # Play a bag to the running nodes.
    amr-trt replay dock.mcap --live
    """,
    common={
        "Input": "--topic --start --end --stride",
        "The model": "--model --score --classes --backend",
        "The scene": "--track --detections-3d --obstacles --speed-limit --depth",
        "Comparing": "--against --update",
        "Output": "--out --overwrite --video --mcap --mask-people --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="A bag, a video, an image or a folder of images.")
    parser.add_argument("--out", type=Path, help="The folder for the results.")
    parser.add_argument("--overwrite", action="store_true", help="Replace results that are there.")
    parser.add_argument(
        "--against", type=Path, metavar="GOLDEN_DIR", help="An earlier replay's results to match."
    )
    parser.add_argument("--update", action="store_true", help="Make this run the golden one.")
    add_stated(parser, SETTINGS)
    parser.add_argument(
        "--live", action="store_true", help="Play the bag to running nodes, and time their answers."
    )
    add_settings(parser, _LIVE_OPTIONS)
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    settings = given_settings(arguments, SETTINGS)
    if arguments.live:
        defaults = {key: option.default for key, option in SETTINGS.items()}
        return _play(argparse.Namespace(**defaults | vars(arguments)))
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
        figures = {key: run[key] for key in (*_FIGURES, *_MARKS) if key in run}
        figures |= {"incident": asdict(likeness)} if likeness else {}
        print(json.dumps({**figures, **asdict(verdict)}))
    else:
        say(
            f"{run['detections']} detections in {run['frames']} frames ({len(run['dropped'])} "
            f"dropped, {run['truncated']} cut to their best), written to {out}"
        )
        if scene := scene_summary(run):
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
    given = given_settings(arguments, _LIVE_OPTIONS)
    for key, option in SETTINGS.items():
        if key not in _LIVE_SETTINGS and getattr(arguments, key) != option.default:
            log.warning("`--live` ignores `--%s`: the nodes have their own.", key.replace("_", "-"))
    recording = open_recording(
        arguments.input, arguments.topic, arguments.start, arguments.end or None, arguments.stride
    )
    if not isinstance(recording, BagRecording):
        raise UserError(
            f"`--live` plays bags, and {arguments.input} is not one. Leave `--live` out, or give "
            "a video to the nodes as their `source`."
        )
    if is_masked(arguments.input):
        log.warning("People are masked in this incident, so the nodes will not see them.")
    from amr_trt.bench.live import play_live  # A replay that is not live needs no ROS.

    report = play_live(
        recording,
        progress,
        namespace=given["namespace"],
        image_topic=given["image_topic"],
        detections_topic=given["detections_topic"],
        camera_info_topic=arguments.camera_info_topic,
        depth_topic=arguments.depth_topic,
        wait_s=given["wait"] or math.inf,
    )
    if arguments.json:
        print(json.dumps(asdict(report)))
    else:
        say(*_live_lines(report))
    return 0 if report.answered and not report.cut_off else 1


def _live_lines(report: "LiveReport") -> Iterator[str]:
    yield (
        f"{report.sent} frames sent, {report.answered} answered, {report.dropped} dropped, "
        f"{report.unreadable} unreadable. None was sent over {report.behind_ms:.1f} ms late."
    )
    if report.latency_ms:
        yield "Latency in ms: p50 {p50:.2f}, p99 {p99:.2f}, max {max:.2f}.".format(
            **report.latency_ms
        )
    elif report.answered:
        yield "The latency is unknown, as the frames' stamps repeat."
    else:
        yield "Failed: the nodes answered no frame. See their log."
    if report.cut_off:
        yield f"Incomplete: {report.cut_off}"
