"""`amr-trt bench`."""

import argparse
import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from amr_trt.bench.agreement import Disagreement
from amr_trt.bench.pictures import load_pictures
from amr_trt.bench.report import PARTS, gap_table, plot_png, table
from amr_trt.cli.console import log_to_stderr, say
from amr_trt.cli.flags import RUNNING, add_json, add_options, pipeline_config
from amr_trt.cli.help import Help
from amr_trt.core.errors import UserError
from amr_trt.core.image import Bytes
from amr_trt.core.options import Option
from amr_trt.core.output import OutFolder
from amr_trt.core.process import settle_interpreter
from amr_trt.pipeline.config import PipelineConfig

_SIZE, _SCENE_SIZE = "1920x1080", (1280, 720)
_FIGURES, _PLOT = _FILES = ("bench.json", "bench.png")
_UPDATE_HZ = 200.0  # Faster than a camera, whose period would hide a short stall.
_LIMITS = {"frames": (8, 10**6), "rate": (0.1, 10**5), "cameras": (1, 16), "soak": (1, 10**9)}

HELP = Help(
    examples="""
    # Time the default model.
    amr-trt bench
    # Time your model on your pictures, and keep the figures and a plot.
    amr-trt bench --model best.onnx --images images/ --out results
    """,
    common={
        "The model": "--model --precision --backend",
        "The load": "--images --size --frames --rate --cameras --parts",
        "Output": "--out --overwrite --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_options(parser, *RUNNING, "score", "iou")
    add(
        "--images",
        type=Path,
        help="An image, folder or video. Default: scikit-image's photographs.",
    )
    add("--size", help=f"Frames are stretched to this. Default: {_SIZE}, and 720p for the scene.")
    add("--frames", type=int, help="For each path. Default: 600, or 60 on the CPU.")
    add("--rate", type=float, help="Frames a second. Default: 30, or less for slower paths.")
    add("--parts", nargs="*", choices=PARTS, help="Default: all; with --scene, only the scene.")
    add("--scene", default="", metavar="FLOOR_MODEL", help="Time the scene with this floor model.")
    add("--sweep", type=Path, help="Time the lidar with this KITTI .bin. Default: a rendered one.")
    add("--int8-model", default="", metavar="MANIFEST", help="Also time this variant's engine.")
    add("--beside", default="", metavar="MODEL", help="Also time it while this runs flat out.")
    add("--cameras", type=int, help="Also time this many JPEG cameras, on as many cores.")
    add("--soak", type=int, metavar="FRAMES", help="Also watch memory over this many frames.")
    add("--update", type=Path, metavar="MANIFEST", help="Only time the gaps in an update to this.")
    add(
        "--stock-dds",
        action="store_true",
        help="Use no DDS profile, as with a camera left as it is: frames go over UDP.",
    )
    add("--out", type=Path, help="A folder for bench.json and bench.png.")
    add("--overwrite", action="store_true", help="Replace results that are there.")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    for name, limits in _LIMITS.items():
        if (value := getattr(arguments, name)) is not None:
            Option(type(value), None, between=limits).check(value, f"`--{name}`")
    stated = _SIZE if arguments.size is None else arguments.size
    if not (size := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", stated)):
        raise UserError(f"`--size` is {arguments.size!r}; expected WIDTHxHEIGHT, as in 1280x720.")
    if arguments.out and arguments.update:
        raise UserError("`--update` stores nothing, so remove `--out`. `--json` prints it all.")
    out = arguments.out
    with OutFolder(out, _FILES, arguments.overwrite) if out else nullcontext() as folder:
        return _measure(arguments, (int(size[1]), int(size[2])), folder)


def _measure(arguments: argparse.Namespace, size: tuple[int, int], out: OutFolder | None) -> int:
    from amr_trt.bench.suite import Plan, benchmark  # `--help` needs no ROS.

    config = pipeline_config(arguments)
    pictures = load_pictures(arguments.images, size)
    if arguments.update:
        return _update(config, pictures, arguments)
    plan = Plan(
        () if arguments.parts is None and arguments.scene else arguments.parts,
        frames=arguments.frames,
        rate_hz=arguments.rate,
        beside=arguments.beside,
        int8_model=arguments.int8_model,
        cameras=arguments.cameras or 0,
        soak=arguments.soak or 0,
        stock_dds=arguments.stock_dds,
        floor_model=arguments.scene,
        scene_size=None if arguments.size else _SCENE_SIZE,
        sweep=arguments.sweep,
    )
    report: dict[str, Any] = {}
    try:
        benchmark(config, pictures, plan, report)
    except Disagreement as error:
        say(f"amr-trt: {error}", file=sys.stderr)
        return 1
    finally:
        if report.get("paths"):
            _show(report, arguments.json, out)
    return 0


def _update(config: PipelineConfig, pictures: list[Bytes], arguments: argparse.Namespace) -> int:
    from amr_trt.bench.stress import update_gaps

    settle_interpreter()  # As the nodes do.
    report = update_gaps(config, arguments.update, pictures, arguments.rate or _UPDATE_HZ)
    print(json.dumps(report) if arguments.json else gap_table(report))
    return 0


def _show(report: dict[str, Any], as_json: bool, out: OutFolder | None) -> None:
    print(json.dumps(report) if as_json else table(report), flush=True)
    if out is None:
        return
    if not report["complete"] and (out.path / _FIGURES).exists():
        say(f"This run is not complete, so {out.path} keeps the earlier one.", file=sys.stderr)
        return
    out.write(_FIGURES, json.dumps(report, indent=1).encode())
    out.write(_PLOT, plot_png(report))
    out.commit()
