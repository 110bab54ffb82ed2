"""`amr-trt replay --live`."""

import argparse
import json
import logging
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING

from amr_trt.cli.console import log_to_stderr, progress, say
from amr_trt.cli.flags import add_settings, given_settings
from amr_trt.core.errors import UserError
from amr_trt.core.options import Option
from amr_trt.replay.job import SELECTION_OPTIONS
from amr_trt.replay.suite import SETTINGS
from amr_trt.sources.recording import BagRecording, open_recording

if TYPE_CHECKING:
    from amr_trt.bench.live import LiveReport

_OPTIONS = {
    "namespace": Option(str, "", "With `--live`: the nodes' namespace."),
    "image_topic": Option(str, "image", "With `--live`: where the nodes take images."),
    "detections_topic": Option(str, "", "With `--live`: where they answer; empty to find out."),
    "wait": Option(
        float, 60.0, "With `--live`: seconds to wait for the nodes; 0 for ever.", between=(0, 1e6)
    ),
}
_USED = (*SELECTION_OPTIONS, "camera_info_topic", "depth_topic")

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--live", action="store_true", help="Play the bag to running nodes, and time their answers."
    )
    add_settings(parser, _OPTIONS)


def execute(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    given = given_settings(arguments, _OPTIONS)
    for key, option in SETTINGS.items():
        if key not in _USED and getattr(arguments, key) != option.default:
            log.warning("`--live` ignores `--%s`: the nodes have their own.", key.replace("_", "-"))
    recording = open_recording(
        arguments.input, arguments.topic, arguments.start, arguments.end, arguments.stride
    )
    if not isinstance(recording, BagRecording):
        raise UserError(
            f"`--live` plays bags, and {arguments.input} is not one. Leave `--live` out, or give "
            "a video to the nodes as their `source`."
        )
    # A replay that is not live needs no ROS.
    from amr_trt.bench.live import offer_inputs, play, wait_for_nodes
    from amr_trt.ros.probes.player import Player

    topics = given["image_topic"], given["detections_topic"]
    with closing(Player(given["namespace"], recording.images.type, *topics)) as player:
        wait_for_nodes(player, given["wait"] or math.inf)
        inputs = offer_inputs(recording, player, arguments.camera_info_topic, arguments.depth_topic)
        report = play(recording, player, inputs, progress)
    if arguments.json:
        print(json.dumps(asdict(report)))
    else:
        say(*_lines(report))
    return 0 if report.answered and not report.cut_off else 1


def _lines(report: "LiveReport") -> Iterator[str]:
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
