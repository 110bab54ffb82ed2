"""`amr-trt compare`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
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
from amr_trt.core.options import Option, options_of
from amr_trt.optimize.compare.run import CompareSettings, compare, reference_for
from amr_trt.pipeline.config import MODEL_OPTIONS, PROCESS_OPTIONS
from amr_trt.sources.recording import open_data

_REFERENCE = {
    "reference": Option(str, "", "The model to compare with, if not the same one."),
    "reference_precision": replace(MODEL_OPTIONS["precision"], default="fp32"),
    "reference_backend": replace(PROCESS_OPTIONS["backend"], default="cpu"),
}
_SETTINGS = options_of(CompareSettings)
_FINDINGS = {
    "first_nan": "NaN starts in",
    "first_overflow": "Values pass FP16's range in",
    "first_diverged": "First to diverge",
    "to_blame": "To blame",
}

HELP = Help(
    examples="""
    # FP16 on the GPU, against FP32 on the CPU.
    amr-trt compare --model best.onnx --data images/
    # An INT8 model, against its original.
    amr-trt compare --model int8/model.yaml --reference best.onnx --data images/
    """,
    common={
        "Data": "--data --topic",
        "The model": "--model --precision --backend --score",
        "The reference": "--reference --reference-precision --reference-backend",
        "Output": "--json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="Images, a video or a bag.")
    parser.add_argument(
        "--topic", default="", help="In a bag: the image topic, if there are several."
    )
    add_options(parser, *RUNNING, *BUILDER, "score", "iou", "classes", "rotation", "bit_depth")
    add_settings(parser, _REFERENCE | _SETTINGS)
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    candidate, given = pipeline_config(arguments), given_settings(arguments, _REFERENCE)
    reference = reference_for(
        candidate, given["reference"], given["reference_precision"], given["reference_backend"]
    )
    settings = CompareSettings(**given_settings(arguments, _SETTINGS))
    data = open_data(arguments.data, arguments.topic, candidate.cameras[0].exif)
    report = compare(reference, candidate, data, settings, progress)
    if arguments.json:
        print(json.dumps(report))
    else:
        say(*_lines(report))
    return 0 if report["passed"] else 1


def _lines(report: dict[str, Any]) -> Iterator[str]:
    for side in ("reference", "model"):
        model, settings, hardware = (report[side][k] for k in ("model", "settings", "hardware"))
        yield (
            f"{side:11}{model['name']} ({model['sha256'][:8]}), {settings['precision']}, "
            f"on {hardware['backend']}"
        )
    found, layers = report["detections"], report["layers"]
    counts = "{same} same, {rescored} rescored, {missing} missing, {extra} extra"
    yield ("detections " + counts + ", in {frames} frames").format(**found)
    if found["mean_iou"] is not None:
        yield "pairs      mean IoU {mean_iou}, mean score change {mean_score_change}".format(
            **found
        )
    for frame in found["worst_frames"]:
        when = f" at {frame['stamp_ns'] / 1e9:.2f} s" if frame["stamp_ns"] else ""
        yield f"  {frame['source']}{when}: {counts.format(**frame)}"
    if "skipped" in layers:
        yield f"Layers were not compared. {layers['skipped']}"
    elif not any(layers[key] for key in _FINDINGS):
        yield f"None of {len(layers['all'])} layers diverges, overflows or gives NaN."
    for key, title in _FINDINGS.items():
        if layers.get(key):
            yield f"{title}:"
        for row in layers.get(key, ()):
            yield (
                f"  {row['layer']} ({row['operator']}{', INT8' * row['int8']}): error "
                f"{row['error']:.1%}, its own {row['own_error']:.1%}; peak {row['peak']:g}"
            )
    passed = f"Passed: {found['agreement']}% of detections agree."
    yield passed if report["passed"] else "Failed: " + " ".join(report["reasons"])
