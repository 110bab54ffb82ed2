"""Nodes, cameras and models on /diagnostics. ERROR means that the robot cannot see."""

from dataclasses import asdict
from statistics import median
from time import monotonic
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue

from amr_trt.core.errors import printable
from amr_trt.core.health import CAMERA, MODEL, Fault, Health, Part, Problem
from amr_trt.ros.intake import SILENCE_S
from amr_trt.ros.link import part_status
from amr_trt.ros.logs import Problems
from amr_trt.ros.node import StageNode
from amr_trt.ros.wiring import Wiring

PERIOD_S = 1.0
OK, WARN, ERROR = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR
_OWNERS = {CAMERA: 0, MODEL: 1}  # The node that speaks for each.

Findings = list[tuple[bytes, str]]
Report = tuple[Findings, dict[str, Any]]


class Diagnostics:
    def __init__(self, nodes: tuple[StageNode, StageNode, StageNode]) -> None:
        self._nodes = nodes
        self._publishers = [n.create_publisher(DiagnosticArray, "/diagnostics", 10) for n in nodes]
        self._alarms = [Problems(node) for node in nodes]
        self._progress: dict[str, tuple[int, int, float]] = {}
        self._parts: dict[tuple[str, str], Part] = {}
        self._due_s = 0.0
        self._watchdog_loss = ""

    def update(self, wiring: Wiring | None, health: Health, idle: str, watchdog_loss: str) -> None:
        """Publishes once a period, and at once when a state changes."""
        changed = bool(watchdog_loss) != bool(self._watchdog_loss)
        self._watchdog_loss = watchdog_loss
        for part in health.parts:
            before = self._parts.get((part.kind, part.name))
            self._parts[part.kind, part.name] = part
            if before and (before.state, before.fault) != (part.state, part.fault):
                changed = True
                if part.fault is not Fault.NONE:
                    self._alarms[_OWNERS[part.kind]].add(
                        f"The {part.label} is {part.state.value}. {part.reason}"
                    )
        if changed or monotonic() >= self._due_s:
            self._due_s = monotonic() + PERIOD_S
            self._publish(wiring, idle, health.standby)

    def _publish(self, wiring: Wiring | None, idle: str, standby: bool) -> None:
        reporters = (self._preprocess, self._inference, self._postprocess)
        for index, node in enumerate(self._nodes):
            findings, values = reporters[index](wiring) if wiring else ([], {})
            if idle:
                self._progress.clear()
                findings = [(OK if standby else WARN, idle)]
            if self._watchdog_loss and index == _OWNERS[MODEL]:
                findings.append((WARN, self._watchdog_loss))
            status = DiagnosticStatus(
                level=max((level for level, _ in findings), default=OK),
                name=node.get_fully_qualified_name(),
                message=" ".join(text for _, text in sorted(findings, reverse=True)) or "OK",
                hardware_id=wiring.pipeline.backend.describe()["device"] if wiring else "",
                values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
            )
            parts = [part_status(p) for p in self._parts.values() if _OWNERS[p.kind] == index]
            for part in parts:
                part.name, part.hardware_id = f"{status.name}: {part.name}", status.hardware_id
            message = DiagnosticArray(status=[status, *parts])
            message.header.stamp = node.get_clock().now().to_msg()
            self._publishers[index].publish(message)

    def _preprocess(self, wiring: Wiring) -> Report:
        findings: Findings = []
        values: dict[str, Any] = {}
        for intake in wiring.intakes:
            feed, part = intake.feed, self._parts[CAMERA, intake.config.name]
            level = ERROR if part.required else WARN
            values[f"{intake.name} received"] = feed.received
            values[f"{intake.name} malformed"] = feed.malformed
            lost = intake.count_lost()
            values[f"{intake.name} lost"] = "unknown" if lost is None else lost
            values[f"{intake.name} lost_is_estimate"] = intake.lost_is_estimate
            blind = self._stuck(intake.name, feed.received, feed.received - feed.malformed)
            if part.fault is Fault.SILENT and (silence := intake.silence()):
                findings.append((level, silence))
                self._alarms[0].add(silence)
            if intake.problems.recent:
                findings.append((level if blind else WARN, intake.problems.recent))
        return findings, values

    def _inference(self, wiring: Wiring) -> Report:
        pipeline = wiring.pipeline
        findings: Findings = [(WARN, wiring.failures.recent)] if wiring.failures.recent else []
        findings += [(WARN, note) for note in pipeline.notes]
        values = pipeline.describe()
        if wiring.updater:
            values["update"] = printable(wiring.updater.status)
        if pipeline.scheduler.fault:
            findings.append((ERROR, f"Stopped by a fault: {pipeline.scheduler.fault}"))
        for name, lane in pipeline.lanes.items():
            values[f"{name or 'model'} sha256"] = lane.model.sha256
            findings += [(WARN, note) for note in lane.runner.notes]
        return findings, values

    def _postprocess(self, wiring: Wiring) -> Report:
        findings: Findings = []
        values: dict[str, Any] = {}
        snapshot = wiring.pipeline.scheduler.counts()
        for model, lane in wiring.pipeline.lanes.items():
            for route in lane.routes:
                outlet, counts = wiring.outlets[route.camera.name, model], snapshot[route]
                values |= {f"{outlet.topic} {key}": n for key, n in asdict(counts).items()}
                if latencies_ns := list(route.latencies_ns):
                    values[f"{outlet.topic} latency_p50_ms"] = round(median(latencies_ns) / 1e6, 3)
                    values[f"{outlet.topic} latency_max_ms"] = round(max(latencies_ns) / 1e6, 3)
                scene = wiring.scene_routes.get((route.camera.name, model))
                if scene and (ages_ns := list(scene.inference_ages_ns)):
                    values[f"{outlet.topic} inference_age_max_ms"] = round(max(ages_ns) / 1e6, 3)
                if outlet.problems.recent:
                    findings.append((WARN, outlet.problems.recent))
                owed = counts.offered - counts.rate_limited - counts.reused
                if self._stuck(outlet.topic, owed, counts.delivered):
                    alarm = (
                        f"Frames come in, but {outlet.topic} has had no result for {SILENCE_S:.0f} "
                        f"s ({counts.late} late, {counts.failed} failed, {counts.replaced} "
                        "replaced). Check `deadline_ms`, and the load of higher priorities."
                    )
                    needed = route.camera.required and lane.config.required
                    findings.append((ERROR if needed else WARN, alarm))
                    self._alarms[2].add(alarm)
        for camera, topics in wiring.scenes.items():
            if topics.config.speed_limit:
                values[f"{camera} speed_limit_percent".lstrip()] = round(topics.speed_percent, 1)
            blindness = sight.reason if isinstance(sight := topics.sight(), Problem) else ""
            if problem := blindness or topics.problems.recent:
                alarming = blindness and self._parts[CAMERA, camera].required
                findings.append((ERROR if alarming else WARN, problem))
        return findings, values

    def _stuck(self, key: str, inputs: int, outputs: int) -> bool:
        """Whether there has been input, and no output, for too long."""
        old_inputs, old_outputs, since_s = self._progress.get(key, (-1, -1, 0.0))
        if outputs != old_outputs or inputs == old_inputs:
            self._progress[key] = inputs, outputs, monotonic()
            return False
        return monotonic() - since_s > SILENCE_S
