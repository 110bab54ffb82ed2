"""Whether frames that we can read come on the cameras' topics."""

from collections.abc import Sequence

from amr_trt.core.errors import FrameError, UserError
from amr_trt.doctor.finding import OK, SKIP, WARN, Finding, failure, refusal
from amr_trt.ros.probes.survey import Heard, hear_cameras
from amr_trt.sensors.camera.messages import COMPRESSED_IMAGE, holds_depth
from amr_trt.sensors.camera.sensor import CameraSensor

_START = "Start the camera, and check that its ROS_DOMAIN_ID is ours."


def check_cameras(topics: Sequence[str], wait_s: float) -> list[Finding]:
    """A fault fails a topic that was named. Any other may be no business of ours."""
    try:
        existing, all_heard = hear_cameras(topics, wait_s)
    except UserError as error:
        return [refusal("cameras", error)]
    if not all_heard:
        fix = f"{_START} A `source` needs no topic."
        return [Finding("cameras", WARN, "No image topic has a publisher.", fix)]
    findings = [_judge(heard, existing, wait_s, bool(topics)) for heard in all_heard]
    if not topics and (rest := existing[len(all_heard) :]):
        findings.append(Finding("cameras", SKIP, f"Not heard: {', '.join(rest)}. Use `--topic`."))
    return findings


def _judge(heard: Heard, existing: list[str], wait_s: float, named: bool) -> Finding:
    def bad(found: str, fix: str) -> Finding:
        return failure("cameras", found, fix) if named else Finding("cameras", WARN, found, fix)

    topic, kind = heard.topic, heard.type
    if heard.fault:
        raise heard.fault
    if not heard.frames and topic not in existing:
        fix = f"Choose from {', '.join(existing)}." if existing else _START
        return bad(f"Nothing publishes images on {topic}.", fix)
    if not heard.frames:
        fix = f"Check its camera, or `--wait` longer. If it does send frames: {heard.advice}"
        return bad(f"{topic} has a publisher, and no frame came in {wait_s:g} s.", fix)
    try:
        if not named and holds_depth(heard.message, kind, topic):
            return Finding("cameras", SKIP, f"{topic} holds depth.")
        image = CameraSensor.read(heard.message, kind, topic, heard.last_ns).image
    except FrameError as error:
        why = refusal("cameras", error)
        return bad(f"{topic}: {why.found}", why.fix)
    found = f"{topic}: {image.width}x{image.height} "
    found += "compressed" if kind == COMPRESSED_IMAGE else image.layout.name
    if span_s := (heard.last_ns - heard.first_ns) / 1e9:
        found += f", {(heard.frames - 1) / span_s:.1f} Hz"
    if heard.lost:
        count = f"by their stamps, about {heard.lost}" if heard.estimated else heard.lost
        return Finding("cameras", WARN, f"{found}; {count} frames were lost.", heard.advice)
    if heard.lost is None:
        found += "; whether any were lost is unknown"
    elif heard.estimated:
        found += "; their stamps show no gap"
    return Finding("cameras", OK, f"{found}.")
