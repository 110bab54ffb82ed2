"""`amr-trt calibrate`."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from amr_trt.cli.console import log_to_stderr, progress, say
from amr_trt.cli.flags import add_json, add_stated, given_settings
from amr_trt.cli.help import Help
from amr_trt.core.errors import UserError
from amr_trt.core.options import Option
from amr_trt.core.output import OutFolder, default_file, unfailing_print
from amr_trt.optimize.calibrate.evidence import MOST_FRAMES, read_evidence
from amr_trt.optimize.calibrate.files import FILES, GRID, files_of, people_detector
from amr_trt.optimize.calibrate.run import FoundPose, find_pose
from amr_trt.optimize.calibrate.settings import CALIBRATION_OPTIONS, CalibrationSettings

_LIVE = {"seconds": Option(float, 3.0, "With `--live`: how long to listen.", between=(0.5, 600))}

HELP = Help(
    examples="""
    # From a depth camera that is running now.
    amr-trt calibrate --live --topic /camera/color/image_raw
    # From a bag in which a tag lies on the floor.
    amr-trt calibrate floor_tag.mcap --tags tag36h11 --tag-size-m 0.16
    """,
    common={
        "Input": "--live --seconds --topic --depth-topic --start --end --base-frame",
        "Tags": "--tags --tag-size-m",
        "Output": "--out --overwrite --mask-people --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bag", type=Path, nargs="?", help="A recording of the camera's topics.")
    parser.add_argument("--live", action="store_true", help="Listen to the running camera.")
    add_stated(parser, _LIVE | CALIBRATION_OPTIONS)
    parser.add_argument(
        "--out", type=Path, help="The folder for the results. Default: calibration, or a new name."
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace results that are there.")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    settings = CalibrationSettings.among(given_settings(arguments, CALIBRATION_OPTIONS))
    seconds = given_settings(arguments, _LIVE).get("seconds")
    if arguments.live == bool(arguments.bag):
        raise UserError("Give either a bag or `--live`.")
    if (settings.start or settings.end) if arguments.live else seconds:
        raise UserError("`--seconds` is for `--live`, and `--start` and `--end` are for a bag.")
    out = arguments.out or default_file("calibration", arguments.overwrite)
    with (
        OutFolder(out, FILES, arguments.overwrite) as folder,
        people_detector(settings) as detector,
    ):
        with _recording(arguments.bag, settings, seconds) as (bag, settings):
            evidence = read_evidence(bag, settings, progress)
        found = find_pose(evidence, settings)
        files = files_of(found, evidence, settings, detector)
        for name, content in files.items():
            folder.write(name, content)
        folder.commit()
    base = settings.scene.base_frame
    with unfailing_print():
        if arguments.json:
            about = {"base_frame": base, "out": str(out) if files else None}
            print(json.dumps(found.figures() | about))
        elif found.observed:
            say(f"The camera {evidence.frame_id}, in {base}:", "", *_table(found), "")
    if not found.observed:
        raise UserError(" ".join(["Nothing of the pose was observed.", *found.notes]))
    written = f"Wrote {', '.join(files)} to {out}. Check that {GRID}'s lines lie on the floor."
    if lines := found.notes + [written] * bool(files):
        say(*lines, file=sys.stderr)
    return 0


@contextmanager
def _recording(
    bag: Path | None, settings: CalibrationSettings, seconds: float | None
) -> Iterator[tuple[Path, CalibrationSettings]]:
    """Live topics go through a bag too, so that both are read by the same rules."""
    if bag:
        yield bag, settings
        return
    from amr_trt.ros.probes.camera_bag import record_camera

    with tempfile.TemporaryDirectory(prefix="amr_trt_calibrate_") as folder:
        bag, depth = Path(folder, "live.mcap"), settings.depth_topic if settings.depth else None
        seconds = seconds or _LIVE["seconds"].default
        topic = record_camera(bag, settings.topic, depth, seconds, MOST_FRAMES)
        yield bag, replace(settings, topic=topic)


def _table(found: FoundPose) -> Iterator[str]:
    yield f"{'':16}{'measured':>12}{'within':>8}  {'by':12}before"
    for value in found.values:
        digits = 3 if value.unit == "m" else 2
        measured, within, before = (
            "" if number is None else f"{number:.{digits}f}"
            for number in (value.measured, value.within, value.before)
        )
        name, origin = f"{value.name} ({value.unit})", value.origin and f"({value.origin})"
        row = f"{name:16}{measured or 'not observed':>12}{within:>8}  {value.source:12}"
        yield f"{row}{before} {origin}".rstrip()
