"""`amr-trt replay`, which with `--live` plays to running nodes instead."""

import argparse
import json
import logging
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amr_trt.cli.console import log_to_stderr, progress, say
from amr_trt.cli.flags import add_json, add_settings, add_stated, given_settings
from amr_trt.cli.help import Help
from amr_trt.core.errors import UserError
from amr_trt.core.options import Option
from amr_trt.core.output import unfailing_print
from amr_trt.replay.dataset import DATASET_OPTIONS, DatasetSettings, DatasetWriter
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
_NOT_LIVE = ["against", "update", "video", "mcap", "max_latency_ms", "labels", "dataset"]
_NOT_LIVE += ["track", "detections_3d", "obstacles", "speed_limit", "floor_model", "tags"]
_LIVE_SETTINGS = (*SELECTION_OPTIONS, "camera_info_topic", "depth_topic", "namespace")
_MARKS = ("people_masked", "input_masked")
_LIVE_OPTIONS = {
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
    # Run every camera and model of the robot's own config.
    amr-trt replay dock.mcap --config robot.yaml --out run
    # Play a bag to the running nodes.
    amr-trt replay dock.mcap --live
    """,
    common={
        "Input": "--topic --start --end --stride",
        "The model": "--config --model --score --classes --backend",
        "The scene": "--track --detections-3d --obstacles --speed-limit --depth",
        "Comparing": "--against --update --labels",
        "Output": "--out --overwrite --video --mcap --dataset --mask-people --json",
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
    add_settings(parser, DATASET_OPTIONS)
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
    wanted = DatasetSettings(**given_settings(arguments, DATASET_OPTIONS))
    if wanted.dataset:
        wanted.check_apart(out, job.golden)
    with ExitStack() as stack:
        folders, dataset = stack.enter_context(Folders(job, out, arguments.overwrite)), None
        if wanted.dataset:
            dataset = stack.enter_context(DatasetWriter(wanted, arguments.overwrite))
        staging = folders.out.staging()
        run, verdict = replay_into(staging, job, out, progress, dataset)
        likeness = compare_with_robot(path, run, staging)
        if dataset:
            dataset.commit()
        folders.commit(verdict)
    with unfailing_print():
        if arguments.json:
            figures = _figures(run) | ({"dataset": dataset.figures} if dataset else {})
            figures |= {"incident": asdict(likeness)} if likeness else {}
            parts = {n: _figures(own) for n, own in run.get("parts", {}).items()}
            print(json.dumps({**figures, **asdict(verdict), **({"runs": parts} if parts else {})}))
        else:
            say(*_lines(out, run, verdict, likeness, dataset))
    return int(not verdict.passed)


def _figures(run: dict[str, Any]) -> dict[str, Any]:
    return {key: run[key] for key in (*_FIGURES, *_MARKS) if key in run}


def _lines(
    out: Path,
    run: dict[str, Any],
    verdict: Verdict,
    likeness: Likeness | None,
    dataset: DatasetWriter | None,
) -> Iterator[str]:
    for folder, own in run.get("parts", {"": run}).items():
        yield (
            f"{own['detections']} detections in {own['frames']} frames ({len(own['dropped'])} "
            f"dropped, {own['truncated']} cut to their best), written to {out / folder}"
        )
        yield from filter(None, [scene_summary(own)])
    if likeness:
        yield likeness.text
    if dataset:
        yield (
            "{pictures} distinct pictures of those {frames} frames, with {boxes} model-labelled "
            "boxes, written to {0}. Correct the labels before you train on them."
        ).format(dataset.path, **dataset.figures)
    if verdict.status != "recorded" or verdict.notes or verdict.accuracy:
        yield from verdict.text().split("\n")
    yield f"See {out / REPORT}"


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
        namespace=arguments.namespace,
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
