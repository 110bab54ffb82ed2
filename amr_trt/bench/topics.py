"""Topic to topic: a camera in this process, and the node under test in another."""

import os
import select
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from time import monotonic, monotonic_ns
from typing import Any

import cv2

from amr_trt.bench.peers import Process, baseline, our_nodes, private_namespace, running
from amr_trt.bench.timing import SPIN_NS, Run
from amr_trt.core.errors import GpuFault, UserError
from amr_trt.core.image import Bytes
from amr_trt.ros.probes.probe import CameraProbe
from amr_trt.ros.probes.typed import jpeg_message, serialized

CAMERA_HZ = 30.0
_RESEND_NS = 2_000_000_000
_DISCOVERY_S = 60.0


def check_alive(process: Process) -> None:
    if (status := process.poll()) is not None:
        kind = GpuFault if status == 3 else UserError
        raise kind(f"The node ended with code {status}; see above.")


class TopicLink:
    """A probe, and the process that answers it."""

    def __init__(self, probe: CameraProbe, process: Process, cameras: int = 1) -> None:
        self.probe, self.process, self._cameras = probe, process, cameras
        self._numbers = count(10**9)  # Past those of any run.

    def ask(
        self, message: bytes, camera: int = 0, patience_s: float = _DISCOVERY_S
    ) -> tuple[bytes, float]:
        """The reply, and its latency in ms. Discovery takes a while, so it sends until answered."""
        sent_ns: dict[int, int] = {}
        give_up_s = monotonic() + patience_s
        while self.process.poll() is None and monotonic() < give_up_s:
            number = next(self._numbers)
            sent_ns[number] = monotonic_ns()
            self.probe.send(camera, message, number)
            while (left_ns := sent_ns[number] + _RESEND_NS - monotonic_ns()) > 0:
                for answered, arrived_ns, reply in self.probe.receive(min(left_ns, 200_000_000)):
                    if answered in sent_ns:
                        return reply, (arrived_ns - sent_ns[answered]) / 1e6
        check_alive(self.process)
        raise UserError("The node does not answer. Check that ROS works over localhost.")

    def paced(self, messages: Sequence[bytes], frames: int, rate_hz: float) -> Run:
        """With several cameras they take turns, and `rate_hz` is for all together."""
        run = Run(frames, rate_hz, self.process.pid)

        def collect(until_ns: int) -> None:
            while not run.done_ns[-1]:
                left_ns = until_ns - monotonic_ns()
                for number, arrived_ns, _ in self.probe.receive(min(left_ns - SPIN_NS, 10**8)):
                    if number < frames and run.due_ns[number]:
                        run.done_ns[number] = arrived_ns
                if monotonic_ns() >= until_ns:
                    return

        with run.measuring():
            for number in range(frames):
                collect(run.due(number))
                self.probe.send(number % self._cameras, messages[number % len(messages)], number)
            collect(monotonic_ns() + _RESEND_NS)
            check_alive(self.process)
        return run


@contextmanager
def linked(kind: str, settings: dict[str, Any], quiet: bool = True) -> Iterator[TopicLink]:
    """`kind` is ours, usual or hop."""
    namespace = private_namespace()
    command = baseline(kind, namespace, settings)
    with (
        running(our_nodes(namespace, settings, quiet) if kind == "ours" else command) as process,
        CameraProbe(namespace, [""]) as probe,
    ):
        yield TopicLink(probe, process)


def several_cameras(
    settings: dict[str, Any], pictures: Sequence[Bytes], cameras: int, frames: int
) -> dict[str, Any]:
    """JPEG cameras, on one core each; and again while a subscriber's process is frozen."""
    namespace, names = private_namespace(), [f"camera{index}" for index in range(cameras)]
    cores = sorted(os.sched_getaffinity(0))[-cameras:]
    jpegs = [cv2.imencode(".jpg", picture)[1].tobytes() for picture in pictures]
    messages = [serialized(jpeg_message(jpeg)) for jpeg in jpegs]
    with (
        running(
            our_nodes(namespace, {**settings, "cameras": names, "cpu_affinity": cores})
        ) as ours,
        running(baseline("listener", namespace, names)) as listener,
        CameraProbe(namespace, names, compressed=True) as probe,
    ):
        link, heard, give_up_s = TopicLink(probe, ours, cameras), b"", monotonic() + _DISCOVERY_S
        assert listener.stdout
        while heard.count(b"\n") < cameras:
            if monotonic() > give_up_s:
                raise UserError(
                    "The subscriber hears nothing. Check that ROS works over localhost."
                )
            for camera in range(cameras):
                link.ask(messages[0], camera)
            if select.select([listener.stdout], [], [], 0.2)[0]:
                heard += os.read(listener.stdout.fileno(), 4096)
        healthy = link.paced(messages, frames, CAMERA_HZ * cameras).figures()
        listener.send_signal(signal.SIGSTOP)
        stalled = link.paced(messages, frames, CAMERA_HZ * cameras).figures()
    return {
        "cameras": cameras,
        "cores": len(cores),
        "jpeg_kib": sum(map(len, jpegs)) // len(jpegs) // 1024,
        "healthy": asdict(healthy),
        "stalled": asdict(stalled),
    }
