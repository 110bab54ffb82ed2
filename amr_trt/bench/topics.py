"""Topic to topic: a camera in this process, and the node under test in another."""

import os
import select
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from time import monotonic, monotonic_ns, sleep
from typing import Any

import cv2

from amr_trt.bench.peers import Process, baseline, our_nodes, private_namespace, running
from amr_trt.bench.timing import CAMERA_HZ, SPIN_NS, Run
from amr_trt.core.errors import GpuFault, UserError
from amr_trt.core.image import Bytes
from amr_trt.ros.probes.probe import CameraProbe
from amr_trt.ros.probes.typed import jpeg_message, serialized

_FIRST_RESEND_NS, _ANSWER_NS = 250_000_000, 10 * 10**9
_DISCOVERY_S = 60.0


def check_alive(process: Process) -> None:
    if (status := process.poll()) is not None:
        kind = GpuFault if status == 3 else UserError
        raise kind(f"The node ended with code {status}; see above.")


class TopicLink:
    """A probe, and the process that answers it."""

    def __init__(self, probe: CameraProbe, process: Process, cameras: int = 1) -> None:
        self.probe, self.process, self._cameras = probe, process, cameras

    def ask(
        self, message: bytes, camera: int = 0, patience_s: float = _DISCOVERY_S
    ) -> tuple[bytes, float]:
        """The reply, and its latency in ms. Discovery takes a while, so it sends until answered."""
        sent_ns: dict[int, int] = {}
        give_up_s, resend_ns = monotonic() + patience_s, _FIRST_RESEND_NS
        while self.process.poll() is None and monotonic() < give_up_s:
            now_ns = monotonic_ns()
            sent_ns[self.probe.send(camera, message)] = now_ns
            while (left_ns := now_ns + resend_ns - monotonic_ns()) > 0:
                for answered, arrived_ns, reply in self.probe.receive(min(left_ns, 200_000_000)):
                    if answered in sent_ns:
                        return reply, (arrived_ns - sent_ns[answered]) / 1e6
            resend_ns += resend_ns // 10
        check_alive(self.process)
        raise UserError("The node does not answer. Check that ROS works over localhost.")

    def counted(self, name: str) -> int:
        """A count in the nodes' next diagnostics, summed over their cameras."""
        self.probe.diagnostics()
        give_up_s = monotonic() + _DISCOVERY_S
        while monotonic() < give_up_s:
            check_alive(self.process)
            if found := [int(n) for k, n in self.probe.diagnostics().items() if k.endswith(name)]:
                return sum(found)
            sleep(0.05)
        raise UserError(f"The node reports no `{name}`. Check that ROS works over localhost.")

    def paced(self, messages: Sequence[bytes], frames: int, rate_hz: float | None) -> Run:
        """With several cameras they take turns, and `rate_hz` is for all together."""
        run = Run(frames, rate_hz, self.process.pid)
        sent: dict[int, int] = {}  # Each stamp's place in the run.

        def collect(until_ns: int, awaited: int) -> None:
            while not run.done_ns[awaited]:
                left_ns = until_ns - monotonic_ns()
                for stamp_ns, arrived_ns, _ in self.probe.receive(min(left_ns - SPIN_NS, 10**8)):
                    if stamp_ns in sent:
                        run.done_ns[sent[stamp_ns]] = arrived_ns
                if monotonic_ns() >= until_ns:
                    return

        with run.measuring():
            for index in range(frames):
                message, due_ns = messages[index % len(messages)], run.due(index)
                if rate_hz:
                    collect(due_ns, index)
                sent[self.probe.send(index % self._cameras, message)] = index
                if not rate_hz or index == frames - 1:
                    collect(monotonic_ns() + _ANSWER_NS, index)
                    check_alive(self.process)
        return run


@contextmanager
def linked(
    kind: str, settings: dict[str, Any], quiet: bool = True, compressed: bool = False
) -> Iterator[TopicLink]:
    """`kind` is ours, usual or hop."""
    namespace = private_namespace()
    command = baseline(kind, namespace, settings)
    with (
        running(our_nodes(namespace, settings, quiet) if kind == "ours" else command) as process,
        CameraProbe(namespace, [""], compressed) as probe,
    ):
        yield TopicLink(probe, process)


def jpeg_messages(pictures: Sequence[Bytes]) -> list[bytes]:
    jpegs = (cv2.imencode(".jpg", picture)[1].tobytes() for picture in pictures)
    return [serialized(jpeg_message(jpeg)) for jpeg in jpegs]


def several_cameras(
    settings: dict[str, Any], pictures: Sequence[Bytes], cameras: int, frames: int
) -> dict[str, Any]:
    """JPEG cameras, on one core each; and again while a subscriber's process is frozen."""
    namespace, names = private_namespace(), [f"camera{index}" for index in range(cameras)]
    cores = sorted(os.sched_getaffinity(0))[-cameras:]
    messages = jpeg_messages(pictures)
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
        "jpeg_kib": sum(map(len, messages)) // len(messages) // 1024,
        "healthy": asdict(healthy),
        "stalled": asdict(stalled),
    }
