"""`amr-trt eval`."""

import argparse
import json
from pathlib import Path

from amr_trt.cli.console import log_to_stderr, progress
from amr_trt.cli.flags import BUILDER, RUNNING, add_json, add_options, pipeline_config
from amr_trt.cli.help import Help
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.accuracy import Dataset
from amr_trt.replay.store import describe

HELP = Help(
    examples="""
    # With COCO labels.
    amr-trt eval --model best.onnx --labels val.json --images val/
    # With a YOLO data set.
    amr-trt eval --model best.onnx --labels data.yaml
    """,
    common={
        "Data": "--labels --images",
        "The model": "--model --score --iou --precision --backend",
        "Output": "--json",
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
        help="COCO's JSON, or YOLO's folder or data.yaml.",
    )
    parser.add_argument(
        "--images", type=Path, help="The folder of the pictures. Default: found from the labels."
    )
    add_options(parser, *RUNNING, *BUILDER, "iou", "rotation", score=0.01)
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    config = pipeline_config(arguments)
    dataset = Dataset(arguments.coco, arguments.images, exif=config.cameras[0].exif)
    with SerialPipeline(config) as pipeline:
        pipeline.model.require_boxes()
        categories = dataset.categories(pipeline.model.labels)
        outcomes = progress(pipeline.process(dataset.frames()), len(dataset.images))
        figures = dataset.score(outcomes, categories)
        about = describe(pipeline)
    if arguments.json:
        print(json.dumps({**figures, **about}))
    else:
        print("\n".join(f"{name:11}{'-' if n is None else n}" for name, n in figures.items()))
    return 0
