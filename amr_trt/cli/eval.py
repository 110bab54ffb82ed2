"""`amr-trt eval`."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from amr_trt.cli.console import log_to_stderr, progress, say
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
from amr_trt.core.errors import UserError, one_line
from amr_trt.core.output import check_file, write_file
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.accuracy import open_labels
from amr_trt.replay.evaluation import EVAL_OPTIONS, LEAST_SCORE, EvalSettings, evaluate
from amr_trt.replay.store import describe

HELP = Help(
    examples="""
    # With COCO labels.
    amr-trt eval --model best.onnx --labels val.json --images val/
    # With a YOLO data set, at the robot's threshold, and with a plot.
    amr-trt eval --model best.onnx --labels data.yaml --threshold 0.4 --out ap.png
    # A segmentation model, with a PNG mask for each picture.
    amr-trt eval --model floor.yaml --labels masks/ --images images/
    """,
    common={
        "Data": "--labels --images",
        "The model": "--model --threshold --class-scores --iou --precision --backend",
        "Output": "--out --overwrite --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--labels",
        "--coco",
        dest="coco",
        metavar="LABELS",
        type=Path,
        required=True,
        help="COCO's JSON, YOLO's folder or data.yaml, or a folder of PNG masks.",
    )
    parser.add_argument(
        "--images", type=Path, help="The folder of the pictures. Default: found from the labels."
    )
    add_options(parser, *RUNNING, *BUILDER, "iou", "rotation", score=LEAST_SCORE)
    add_settings(parser, EVAL_OPTIONS)
    parser.add_argument("--out", type=Path, metavar="PNG", help="Also plot the figures there.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a plot that is there.")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    settings = EvalSettings(**given_settings(arguments, EVAL_OPTIONS))
    if out := arguments.out:
        if out.suffix.lower() != ".png":
            raise UserError(f"`--out` is {out}, and the plot is a PNG. Give a name such as ap.png.")
        check_file(out, arguments.overwrite)
    own = {key: value for key, value in vars(arguments).items() if key not in EVAL_OPTIONS}
    config = pipeline_config(argparse.Namespace(**own))
    labels = open_labels(arguments.coco, arguments.images, "--images", config.cameras[0].exif)
    with SerialPipeline(config) as pipeline:
        figures, curves = evaluate(pipeline, labels, settings, progress)
        about = describe(pipeline)
    if arguments.json:
        print(json.dumps({**figures, **about}))
    else:
        say(*_lines(figures))
        if "instances" in figures:
            say("", "By each object's mask:", *_lines(figures["instances"]))
    if out:
        from amr_trt.replay.plots import accuracy_png

        measure = "mAP" if "mAP" in figures else "mIoU"
        title = f"{about['model']['name']}: {measure} {figures[measure]}"
        title += f" on {figures['images']:,} pictures"
        write_file(out, accuracy_png(title, figures["classes"], curves), arguments.overwrite)
    return 0


def _lines(figures: dict[str, Any]) -> Iterator[str]:
    for name, value in figures.items():
        if not isinstance(value, dict):
            yield f"{name:11}{'-' if value is None else value}"
    classes = sorted(figures["classes"].items(), key=lambda item: -item[1]["labelled"])
    if classes:
        rows = [["class", *classes[0][1]]]
        rows += [[one_line(name), *own.values()] for name, own in classes]
        cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        yield ""
        for name, *row in cells:
            yield "  ".join([name.ljust(first), *map(str.rjust, row, widths)])
