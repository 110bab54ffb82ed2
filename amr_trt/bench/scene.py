"""Image to obstacle, topic to topic, with a detector, a floor model and the whole scene on."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from statistics import median
from time import monotonic, monotonic_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.bench.peers import (
    Process,
    baseline,
    our_nodes,
    private_namespace,
    running,
    settings_of,
)
from amr_trt.bench.timing import SPIN_NS, Run
from amr_trt.bench.topics import CAMERA_HZ, check_alive
from amr_trt.core.errors import UserError
from amr_trt.core.image import Bytes
from amr_trt.pipeline.backends import load_for
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.ros.probes.probe import HOP_OUTPUTS, OUTPUTS, SceneProbe
from amr_trt.ros.probes.typed import image_message, serialized

_HEIGHT_M, _WALL_M, _FOCAL = 1.0, 5.0, 0.62  # The last is in image widths.
_HOLD = 15  # Frames that each picture lasts, so that there is something to track.
_TRIAL = 8
_START_S, _SETTLE_S, _ANSWER_S, _STEP_NS = 120.0, 30.0, 2.0, 10**8

log = logging.getLogger(__name__)


def check_floor_model(config: PipelineConfig, floor: str) -> None:
    if not load_for(config, ModelConfig(model=floor)).task.mask_labels:
        raise UserError(f"`--scene` is {floor}, which gives no masks. Give a segmentation model.")


def image_to_obstacle(
    config: PipelineConfig,
    floor: str,
    pictures: Sequence[Bytes],
    frames: int,
    rate_hz: float | None,
) -> dict[str, Any]:
    (detector,) = config.models
    # Its engine is built here, where that may take its time.
    with SerialPipeline(replace(config, models=(replace(detector, model=floor),))) as built:
        report: dict[str, Any] = {"floor_model": built.model.name, "sha256": built.model.sha256}
    parameters = _parameters(config, floor)
    messages = [serialized(image_message(picture)) for picture in pictures]
    messages = [message for message in messages for _ in range(_HOLD)]
    with _linked(pictures[0], parameters) as link:
        slowest_ms = link.warm_up(messages[0])
        rate_hz = rate_hz or min(CAMERA_HZ, 1e3 / (2 * slowest_ms))
        log.info("That takes %.0f s, at %.0f Hz, and so does the hop.", frames / rate_hz, rate_hz)
        report |= link.paced(messages, frames, rate_hz)
    with _linked(pictures[0], None) as link:
        link.warm_up(messages[0])
        report["hop"] = link.paced(messages, frames, rate_hz)["detections"]
    return report


def _parameters(config: PipelineConfig, floor: str) -> dict[str, Any]:
    labels = load_for(config, config.models[0]).labels
    return {
        **settings_of(config),
        "models": ["boxes", "floor"],
        "boxes.priority": 1,
        "floor.model": floor,
        "floor_model": "floor",
        **dict.fromkeys(("track", "depth", "detections_3d", "obstacles", "speed_limit"), True),
        "people_classes": ["person" if "person" in labels else labels[0]],
        "camera_xyz_m": [0.0, 0.0, _HEIGHT_M],
        # These pictures repeat, may be black, and wait for the nodes to start.
        **dict.fromkeys(("frozen_s", "covered_s", "max_age_s"), 0),
    }


def _depth_mm(height: int, width: int) -> NDArray[Any]:
    """A level camera's view of a floor, a wall, and a pillar halfway to it."""
    below = np.maximum(np.arange(height) - height / 2, 1e-3)[:, None]
    upright_m = np.where(np.abs(np.arange(width) / width - 0.5) < 0.1, _WALL_M / 2, _WALL_M)
    return np.asarray(1000 * np.minimum(_HEIGHT_M * _FOCAL * width / below, upright_m), np.uint16)


@contextmanager
def _linked(picture: Bytes, parameters: dict[str, Any] | None) -> Iterator["_SceneLink"]:
    """Our nodes, or with no parameters the empty hop."""
    namespace, (height, width) = private_namespace(), picture.shape[:2]
    command, outputs = baseline("hop", namespace), HOP_OUTPUTS
    if parameters:
        command, outputs = our_nodes(namespace, parameters), OUTPUTS
        for topic in ("/tf", "/tf_static"):  # Our camera is no part of a robot on this machine.
            command += ["-r", f"{topic}:={namespace}{topic}"]
    with (
        running(command) as process,
        SceneProbe(namespace, outputs, _depth_mm(height, width), _FOCAL * width) as probe,
    ):
        yield _SceneLink(probe, process, [*outputs])


class _SceneLink:
    def __init__(self, probe: SceneProbe, process: Process, topics: list[str]) -> None:
        self._probe, self._process, self._topics = probe, process, topics
        self._arrivals_ns: dict[tuple[str, int], int] = {}

    def warm_up(self, message: bytes) -> float:
        """Sends until several frames have had every output. Gives the usual ms to the last."""
        give_up_s, wait_s, stamp_ns = monotonic() + _START_S, 0.4, 0
        latencies_ms: list[float] = []
        while len(latencies_ms) < _TRIAL:
            check_alive(self._process)
            if monotonic() > give_up_s:
                missing = self._missing(stamp_ns) or self._topics
                cause = self._probe.complaints() or "Check that ROS works over localhost."
                raise UserError(f"Nothing comes on {', '.join(missing)}. {cause}")
            self._probe.announce_depth()
            sent_ns, answered = monotonic_ns(), bool(self._arrivals_ns)
            stamp_ns = self._probe.send(message)
            if self._await(stamp_ns, wait_s):
                latencies_ms.append((monotonic_ns() - sent_ns) / 1e6)
                give_up_s = monotonic() + _SETTLE_S
            elif answered:  # Else discovery has not ended.
                wait_s = min(2 * wait_s, _SETTLE_S / 2)
            elif self._arrivals_ns:
                give_up_s = monotonic() + _SETTLE_S
        return median(latencies_ms)

    def paced(self, messages: Sequence[bytes], frames: int, rate_hz: float) -> dict[str, Any]:
        """Each topic's figures."""
        stamps_ns = []
        with Run(frames, rate_hz, self._process.pid).measuring() as run:
            for number in range(frames):
                due_ns = run.due(number)
                while (left_ns := due_ns - monotonic_ns()) > 0:
                    self._collect(left_ns - SPIN_NS)
                stamps_ns.append(self._probe.send(messages[number % len(messages)]))
                check_alive(self._process)
            self._await(stamps_ns[-1], _ANSWER_S)
            check_alive(self._process)
        figures = {}
        for topic in self._topics:
            run.done_ns[:] = [self._arrivals_ns.get((topic, stamp), 0) for stamp in stamps_ns]
            if not run.done_ns.any():
                raise UserError(
                    f"Nothing came on {topic}. Change `--rate`. {self._probe.complaints()}"
                )
            figures[topic] = asdict(run.figures())
        return figures

    def _missing(self, stamp_ns: int) -> list[str]:
        return [topic for topic in self._topics if (topic, stamp_ns) not in self._arrivals_ns]

    def _await(self, stamp_ns: int, seconds: float) -> bool:
        until_s = monotonic() + seconds
        while (missing := self._missing(stamp_ns)) and monotonic() < until_s:
            self._collect(_STEP_NS)
        return not missing

    def _collect(self, timeout_ns: int) -> None:
        for topic, stamp_ns, arrived_ns in self._probe.receive(min(timeout_ns, _STEP_NS)):
            self._arrivals_ns[topic, stamp_ns] = arrived_ns
