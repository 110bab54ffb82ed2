"""`amr-trt detect`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from amr_trt.cli.console import log_to_stderr, progress, say, say_above_progress
from amr_trt.cli.flags import (
    BUILDER,
    RUNNING,
    add_json,
    add_options,
    add_settings,
    given_settings,
    pipeline_config,
)
from amr_trt.cli.help import Help
from amr_trt.core.options import options_of
from amr_trt.core.output import default_file, unfailing_print
from amr_trt.core.results import Result
from amr_trt.pipeline import config
from amr_trt.replay.detect import FirstLook, detect, in_words
from amr_trt.replay.job import SELECTION_OPTIONS, Job
from amr_trt.scene.config import SceneConfig
from amr_trt.tasks.boxes.masking import MASK_OPTIONS

_OF_THE_JOB = SELECTION_OPTIONS | MASK_OPTIONS
_PEOPLE = options_of(SceneConfig, "people_classes")

HELP = Help(
    examples="""
    # Draw what the default model finds in a photograph.
    amr-trt detect photo.jpg
    # Try your own model on the first 10 seconds of a video.
    amr-trt detect walk.mp4 --model best.onnx --end 10
    # Make a video to share from one camera of a bag.
    amr-trt detect dock.mcap --topic /front/image_raw --mask-people
    """,
    common={
        "Input": "--topic --start --end --stride",
        "The model": "--model --prompts --score --classes --backend",
        "Output": "--out --overwrite --mask-people --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, help="A picture, a folder of pictures, a video or a bag.")
    add("--out", type=Path, metavar="DIR", help="Where to write. Default: detected, or a new name.")
    add("--overwrite", action="store_true", help="Replace results that are there.")
    add_options(parser, *RUNNING, *config.SELECTION_OPTIONS, "rotation", "bit_depth", *BUILDER)
    add_settings(parser, _OF_THE_JOB | _PEOPLE)
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    path, overwrite = arguments.input, arguments.overwrite
    job = Job(path.name, path, pipeline_config(arguments), **given_settings(arguments, _OF_THE_JOB))
    out = arguments.out or default_file("detected", overwrite)
    (people,) = given_settings(arguments, _PEOPLE).values()
    one_picture, pictures = not path.is_dir(), []

    def on_picture(result: Result) -> None:
        found = result.detections.named(result.labels)
        pictures.append({"source": result.frame.source, "detections": [n._asdict() for n in found]})
        if not arguments.json:
            boxes = [f"  {n:16} {s:.2f}  at {[round(x) for x in box]}" for n, s, box in found]
            with unfailing_print():
                headline = f"{result.frame.source}: {in_words(result)}"
                say_above_progress(headline, *boxes * one_picture)

    tally = detect(job, out, overwrite, people, progress, on_picture)
    with unfailing_print():
        if arguments.json:
            print(json.dumps(asdict(tally) | {"pictures": pictures}))
        else:
            say(*_lines(tally, out, table=len(pictures) != 1))
    return int(bool(tally.cut_off))


def _lines(tally: FirstLook, out: Path, table: bool) -> Iterator[str]:
    if table:
        yield f"{tally.frames} frames" + f", and {tally.dropped} dropped" * bool(tally.dropped)
        for label, row in sorted(tally.labels.items(), key=lambda item: -item[1]["frames"]):
            line = "up to {most:3} at once, best score {best_score:.2f}".format(**row)
            frames = "frame, " if row["frames"] == 1 else "frames,"
            yield f"  {label:16} in {row['frames']:5} {frames} {line}"
        for label, percent in tally.masks.items():
            yield f"  {label:16} covers {percent:.1f}% of a frame, on average"
    if tally.cut_off:
        yield f"Incomplete: {tally.cut_off}"
    count = len(tally.files)
    yield f"Wrote {tally.files[0]}" if count == 1 else f"Wrote {count} pictures to {out}"
