"""`amr-trt track`."""

import argparse
import json
import sys
from pathlib import Path

from amr_trt.cli.console import progress, say
from amr_trt.cli.flags import add_json, add_settings, given_settings
from amr_trt.cli.help import Help
from amr_trt.core.errors import UserError
from amr_trt.core.options import Option
from amr_trt.core.output import check_file, write_file
from amr_trt.replay.track_files import read_track_file
from amr_trt.scene.tracking.config import TRACK_OPTIONS, TrackConfig

_OPTIONS = {
    "fps": Option(float, 0.0, "Frames a second, for a file without times.", between=(0, 1000)),
    "smooth": Option(bool, True, "In MOTChallenge text, write the tracker's steadier boxes."),
}

HELP = Help(
    examples="""
    # Track the results of a replay.
    amr-trt track results/detections.jsonl --out tracked.jsonl
    # Track a MOTChallenge file, which has no times.
    amr-trt track det.txt --fps 7 --out tracks.txt
    """,
    common={
        "Tracking": "--fps --smooth --track-keep-s --track-confirm",
        "Output": "--out --overwrite --json",
    },
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="A detections.jsonl, or MOTChallenge text.")
    parser.add_argument("--out", type=Path, required=True, help="The file to write.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a file that is there.")
    add_settings(parser, {**_OPTIONS, **TRACK_OPTIONS})
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    settings, out = given_settings(arguments, _OPTIONS), arguments.out
    config = TrackConfig(**given_settings(arguments, TRACK_OPTIONS))
    if 0 < settings["fps"] * config.track_keep_s < 1:
        raise UserError(
            "At this `--fps`, no track lasts to the next frame. Raise `--track-keep-s`."
        )
    check_file(out, arguments.overwrite)
    file = read_track_file(arguments.file, settings["fps"])
    if others := file.other_lines:
        print(
            f"Lines that hold no readable detections are copied as they are: {len(others)}, "
            f"from line {others[0]}.",
            file=sys.stderr,
        )
    counts = file.track(config, settings["smooth"], progress)
    write_file(out, file.encoded(), arguments.overwrite)
    if arguments.json:
        print(json.dumps(counts))
    else:
        say(
            "{tracks} tracks in {frames} frames ({without_id} of {detections} detections have no "
            "ID; {restarts} restarts at a gap or a clock jump), written to {}".format(out, **counts)
        )
    return 0
