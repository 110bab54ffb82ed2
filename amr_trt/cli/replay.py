"""`amr-trt replay`."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from amr_trt.cli.console import log_to_stderr, progress
from amr_trt.cli.flags import BUILDER, RUNNING, add_json, add_options, pipeline_config
from amr_trt.frames.files import check_unused
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.run import replay
from amr_trt.replay.store import FILES, describe, store
from amr_trt.sources.files import count_frames, read_frames


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="An image, a folder of images, or a video.")
    parser.add_argument("--out", type=Path, required=True, help="The folder for the results.")
    parser.add_argument("--overwrite", action="store_true", help="Replace results that are there.")
    add_options(parser, *RUNNING, *BUILDER, "score", "iou", "classes", "rotation")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    config = pipeline_config(arguments)
    check_unused(arguments.out, FILES, arguments.overwrite)
    frames, count = read_frames(arguments.input), count_frames(arguments.input)
    with SerialPipeline(config) as pipeline:
        about = {"input": str(arguments.input), **describe(pipeline)}
        summary = store(arguments.out, about, progress(replay(pipeline, frames), count))
    if arguments.json:
        print(json.dumps(asdict(summary)))
    else:
        print(
            f"{summary.detections} detections in {summary.frames} frames ({len(summary.dropped)} "
            f"dropped, {summary.truncated} cut to their best), written to {arguments.out}"
        )
    return 0
