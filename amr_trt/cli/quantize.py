"""`amr-trt quantize`."""

import argparse
import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from amr_trt.cli.console import log_to_stderr, progress, say
from amr_trt.cli.flags import add_json, add_options, add_settings, given_settings, pipeline_config
from amr_trt.cli.help import Help
from amr_trt.core.errors import UserError
from amr_trt.core.options import Option, options_of
from amr_trt.model.load import load_model
from amr_trt.optimize.quantize import store
from amr_trt.optimize.quantize.gate import Gate, conclusion, critical_classes
from amr_trt.optimize.quantize.run import quantize
from amr_trt.optimize.quantize.samples import MIN_FRAMES, Data
from amr_trt.replay.accuracy import Dataset
from amr_trt.sources.files import is_bag
from amr_trt.sources.recording import Recording, open_data

_SETTINGS = {
    **options_of(Gate),
    "max_frames": Option(int, 400, "Spread over the data.", between=(2 * MIN_FRAMES, 10000)),
}

HELP = Help(
    examples="""
    # With labels, which judge the result.
    amr-trt quantize --model best.onnx --data images/ --labels val.json --out int8
    # From a bag, for the watchdog to use when the board is hot.
    amr-trt quantize --model best.onnx --data drive.mcap --register
    """,
    common={
        "Input": "--model --data --topic --labels --max-frames",
        "Accuracy": "--max-drop --max-recall-drop --critical --fp16-layers",
        "Output": "--out --register --overwrite --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="Images, a video or a bag.")
    parser.add_argument(
        "--topic", default="", help="In a bag: the image topic, if there are several."
    )
    parser.add_argument(
        "--labels",
        "--coco",
        dest="coco",
        metavar="LABELS",
        type=Path,
        help="The images' labels: COCO's JSON, or YOLO's folder or data.yaml.",
    )
    parser.add_argument("--out", type=Path, help="The folder for the INT8 model.")
    parser.add_argument(
        "--register",
        action="store_true",
        help="If it passes, the watchdog swaps it in on this robot.",
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace a model that is there.")
    add_options(parser, "model", "prompts", "score", "iou", "rotation", "bit_depth")
    add_settings(parser, _SETTINGS)
    parser.add_argument(
        "--critical",
        nargs="*",
        metavar="CLASS",
        help="Gate their recall. Default: the labels that mean a person.",
    )
    parser.add_argument(
        "--all-int8", action="store_true", help="Skip the search for layers. The gate still judges."
    )
    parser.add_argument(
        "--fp16-layers",
        nargs="+",
        default=(),
        metavar="NODE",
        help="ONNX nodes to keep out of INT8; * is a wildcard.",
    )
    parser.add_argument(
        "--rescale",
        action="store_true",
        help="Add nodes that fit tensors to INT8. More layers pass, and each is slower.",
    )
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    config, given = pipeline_config(arguments), given_settings(arguments, _SETTINGS)
    (settings,), (camera,) = config.models, config.cameras
    out, overwrite = arguments.out, arguments.overwrite
    if not (out or arguments.register):
        raise UserError("The INT8 model needs a place. Give `--out FOLDER`, `--register`, or both.")
    with ExitStack() as stack:
        folder = out and stack.enter_context(store.out_folder(out, settings.model, overwrite))
        model = load_model(settings.model, prompts=settings.prompts)
        score = model.select(settings.score, settings.iou).score
        home = arguments.register and stack.enter_context(store.registered(model, overwrite))
        critical = critical_classes(model, arguments.critical)
        gate = Gate(score, settings.iou, critical, given["max_drop"], given["max_recall_drop"])
        data = Data(arguments.data, _source(arguments, camera.exif), camera, given["max_frames"])
        choices = arguments.fp16_layers, arguments.rescale
        outcome = quantize(model, data, gate, arguments.all_int8, progress, *choices)
        report = outcome.report
        for place in filter(None, (folder, report["accuracy"]["passed"] and home)):
            store.store(place, model, outcome)
    if arguments.json:
        print(json.dumps(report))
    else:
        say(*_lines(report, out, home.path if home else None))
    return 0 if report["accuracy"]["passed"] else 1


def _source(arguments: argparse.Namespace, exif: bool) -> Dataset | Recording:
    if not arguments.coco:
        return open_data(arguments.data, arguments.topic, exif)
    if arguments.topic or is_bag(arguments.data):
        raise UserError(
            "`--labels` (`--coco`) is for picture files, not a bag's topic. Give one or the other."
        )
    return Dataset(arguments.coco, arguments.data, "--data", exif)


def _lines(report: dict[str, Any], out: Path | None, home: Path | None) -> Iterator[str]:
    accuracy = report["accuracy"]
    yield (
        f"{accuracy['int8_layers']} of {len(report['layers'])} layers are INT8, with "
        f"{accuracy['int8_multiply_adds']:.1%} of the multiply-adds. "
        f"On {accuracy['frames']} held-out frames, in points:"
    )
    for check in accuracy["checks"]:
        figures = ""
        if check["drop"] is not None:
            figures = (
                "{fp32:.2f} to {int8:.2f}, a drop of {drop:.2f} (95% interval {interval[0]:.2f} "
                "to {interval[1]:.2f}; limit {limit:g}), "
            ).format(**check)
        yield f"  {check['name']}: {figures}{check['examples']} examples: {check['verdict']}"
    if not accuracy["passed"]:
        kept = f" The best result found is in {out}, marked as failed." if out else ""
        unused = ", and not registered" if home else ""
        yield f"Refused{unused}.{kept} {conclusion(accuracy['checks'])}"
    elif home:
        yield f"Passed, and registered in {home}. The nodes load it at their next start."
    elif out:
        yield f"Passed. Run it with `--model {out / store.MANIFEST}`."
