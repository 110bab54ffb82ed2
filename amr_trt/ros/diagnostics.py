"""Each node's status on /diagnostics. ERROR means that the robot cannot see."""

from dataclasses import asdict
from statistics import median
from time import monotonic
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.clock import Clock, ClockType

from amr_trt.ros.intake import SILENCE_S
from amr_trt.ros.logs import Problems
from amr_trt.ros.node import StageNode
from amr_trt.ros.wiring import Wiring

PERIOD_S = 1.0
OK, WARN, ERROR = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR

Findings = list[tuple[bytes, str]]
Report = tuple[Findings, dict[str, Any]]


class Diagnostics:
    def __init__(self, nodes: tuple[StageNode, StageNode, StageNode]) -> None:
        self._nodes = nodes
        self.wiring: Wiring | None = None
        self._publishers = [n.create_publisher(DiagnosticArray, "/diagnostics", 10) for n in nodes]
        self._alarms = [Problems(node) for node in nodes]
        self._progress: dict[str, tuple[int, int, float]] = {}
        # Simulated time can stand still, and silence must be noticed all the same.
        nodes[0].create_timer(PERIOD_S, self.publish, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def publish(self) -> None:
        wiring = self.wiring
        reporters = (self._preprocess, self._inference, self._postprocess)
        for node, publisher, report in zip(self._nodes, self._publishers, reporters, strict=True):
            findings, values = report(wiring) if wiring else ([], {})
            if not (wiring and wiring.running):
                self._progress.clear()
                waiting = [
                    f"{n.get_name()} is {n.state}" for n in self._nodes if n.state != "active"
                ]
                findings = [(WARN, f"Taking no frames: {', '.join(waiting)}.")]
            status = DiagnosticStatus(
                level=max((level for level, _ in findings), default=OK),
                name=node.get_fully_qualified_name(),
                message=" ".join(text for _, text in sorted(findings, reverse=True)) or "OK",
                hardware_id=wiring.pipeline.describe()["device"] if wiring else "",
                values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
            )
            message = DiagnosticArray(status=[status])
            message.header.stamp = node.get_clock().now().to_msg()
            publisher.publish(message)

    def _preprocess(self, wiring: Wiring) -> Report:
        findings: Findings = []
        values: dict[str, Any] = {}
        for intake in wiring.intakes:
            values[f"{intake.name} received"] = intake.received
            values[f"{intake.name} malformed"] = intake.malformed
            values[f"{intake.name} lost"] = intake.count_lost()
            good = intake.received - intake.malformed
            blind = self._stuck(intake.name, intake.received, good)
            if wiring.running and (silence := intake.silence()):
                findings.append((ERROR, silence))
                self._alarms[0].add(silence)
            if intake.problems.recent:
                findings.append((ERROR if blind else WARN, intake.problems.recent))
        return findings, values

    def _inference(self, wiring: Wiring) -> Report:
        pipeline = wiring.pipeline
        findings: Findings = [(WARN, wiring.failures.recent)] if wiring.failures.recent else []
        values = pipeline.describe()
        if pipeline.scheduler.fault:
            findings.append((ERROR, f"Stopped by a fault: {pipeline.scheduler.fault}"))
        for name, lane in pipeline.lanes.items():
            values[f"{name or 'model'} sha256"] = lane.model.sha256
            findings += [(WARN, note) for note in lane.runner.notes]
        return findings, values

    def _postprocess(self, wiring: Wiring) -> Report:
        findings: Findings = []
        values: dict[str, Any] = {}
        for model, lane in wiring.pipeline.lanes.items():
            for route in lane.routes:
                outlet, counts = wiring.outlets[route.camera.name, model], route.counts
                values |= {f"{outlet.topic} {key}": n for key, n in asdict(counts).items()}
                if latencies_ns := list(route.latencies_ns):
                    values[f"{outlet.topic} latency_p50_ms"] = round(median(latencies_ns) / 1e6, 3)
                    values[f"{outlet.topic} latency_max_ms"] = round(max(latencies_ns) / 1e6, 3)
                if outlet.problems.recent:
                    findings.append((WARN, outlet.problems.recent))
                if self._stuck(
                    outlet.topic, counts.offered - counts.rate_limited, counts.delivered
                ):
                    alarm = (
                        f"Frames come in, but {outlet.topic} has had no result for {SILENCE_S:.0f} "
                        f"s ({counts.late} late, {counts.failed} failed, {counts.replaced} "
                        "replaced). Check `deadline_ms`, and the load of higher priorities."
                    )
                    findings.append((ERROR, alarm))
                    self._alarms[2].add(alarm)
        return findings, values

    def _stuck(self, key: str, inputs: int, outputs: int) -> bool:
        """Whether there has been input, and no output, for too long."""
        old_inputs, old_outputs, since_s = self._progress.get(key, (-1, -1, 0.0))
        if outputs != old_outputs or inputs == old_inputs:
            self._progress[key] = inputs, outputs, monotonic()
            return False
        return monotonic() - since_s > SILENCE_S
