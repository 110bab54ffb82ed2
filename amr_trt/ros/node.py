"""What the three nodes share: their lifecycle transitions, and their status on /diagnostics."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.lifecycle import LifecycleState, TransitionCallbackReturn

from amr_trt.core.errors import GpuFault, UserError, causes
from amr_trt.core.health import Fault, Health, Part
from amr_trt.core.redaction import redact_text
from amr_trt.ros.bond import Bond
from amr_trt.ros.link import part_status
from amr_trt.ros.logs import Problems
from amr_trt.ros.middleware.lifecycle import GuardedNode

UNCONFIGURED, INACTIVE, ACTIVE = "unconfigured", "inactive", "active"
# ERROR means that the robot cannot see.
OK, WARN, ERROR = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR
DIAGNOSTICS_PERIOD_S = 1.0
SILENCE_S = 5.0  # After this long with no frame, or no result, a node says what to check.

# It is told the state that a node is going to, and raises to keep it from there.
Move = Callable[["StageNode", str], None]


@dataclass
class Diagnosis:
    findings: list[tuple[bytes, str]] = field(default_factory=list)  # Each with its level.
    values: dict[str, Any] = field(default_factory=dict)

    def add(self, level: bytes, text: str) -> None:
        """An empty text is no finding."""
        if text:
            self.findings.append((level, text))


class StageNode(GuardedNode):
    """The executor calls its transitions, and the health thread calls the rest."""

    stage: str  # The node's name, unless that is remapped.
    speaks_for = ""  # The kind of `Part` whose statuses go out with its own.

    def __init__(self, move: Move, **options: Any) -> None:
        self._move = move
        self.bond, self._starts_itself = Bond(), False
        super().__init__(self.stage, **options)
        self._alarms = Problems(self)
        self._diagnostics = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._parts: dict[str, Part] = {}
        self._progress: dict[str, tuple[int, int, float]] = {}

    def autostart(self) -> None:
        """No manager has asked for these transitions, so none gets a bond."""
        self._starts_itself = True
        self.trigger_configure()
        self.trigger_activate()
        self._starts_itself = False

    def on_configure(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._go("configure", INACTIVE)

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._go("activate", ACTIVE)

    def on_deactivate(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._go("deactivate", INACTIVE)

    def on_cleanup(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._go("clean up", UNCONFIGURED)

    def on_shutdown(self, state: LifecycleState) -> TransitionCallbackReturn:
        return self._go("shut down", UNCONFIGURED)

    def notice(self, health: Health) -> bool:
        """Whether a part that it speaks for has changed its state. A new fault is logged."""
        changed = False
        for part in (part for part in health.parts if part.kind == self.speaks_for):
            before, self._parts[part.name] = self._parts.get(part.name), part
            if before and (before.state, before.fault) != (part.state, part.fault):
                changed = True
                if part.fault is not Fault.NONE:
                    self._alarms.add(f"The {part.label} is {part.state.value}. {part.reason}")
        return changed

    def diagnose(self, health: Health, device: str | None, idle: str, warning: str = "") -> None:
        """`device` is None while there is no pipeline. `idle` is why no frames are taken, if so."""
        diagnosis = Diagnosis() if device is None else self._examine(health)
        if idle:
            self._progress.clear()
            diagnosis.findings = [(OK if health.standby else WARN, idle)]
        diagnosis.add(WARN, warning)
        # Within a level they keep their order, in which a cause comes before what follows from it.
        findings = sorted(diagnosis.findings, key=lambda finding: finding[0], reverse=True)
        status = DiagnosticStatus(
            level=findings[0][0] if findings else OK,
            name=self.get_fully_qualified_name(),
            message=causes(*(text for _, text in findings)) or "OK",
            hardware_id=device or "",
            values=[KeyValue(key=key, value=str(value)) for key, value in diagnosis.values.items()],
        )
        parts = [part_status(part) for part in self._parts.values()]
        for part in parts:
            part.name, part.hardware_id = f"{status.name}: {part.name}", status.hardware_id
        message = DiagnosticArray(status=[status, *parts])
        message.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics.publish(message)

    def _examine(self, health: Health) -> Diagnosis:
        """The node's own findings. There is a pipeline, and it stays until this returns."""
        raise NotImplementedError

    def _is_stuck(self, key: str, inputs: int, outputs: int) -> bool:
        """Whether there has been input, and no output, for too long."""
        old_inputs, old_outputs, since_s = self._progress.get(key, (-1, -1, 0.0))
        if outputs != old_outputs or inputs == old_inputs:
            self._progress[key] = inputs, outputs, monotonic()
            return False
        return monotonic() - since_s > SILENCE_S

    def _go(self, verb: str, state: str) -> TransitionCallbackReturn:
        """rclpy would swallow the exception."""
        try:
            self._move(self, state)
        except Exception as error:
            expected = isinstance(error, (UserError, GpuFault))
            self.get_logger().error(
                f"Cannot {verb}: {error if expected else redact_text(traceback.format_exc())}"
            )
            return TransitionCallbackReturn.FAILURE
        if state != ACTIVE:
            self.bond.end()
        elif not self._starts_itself:
            self.bond.make(self)
        return TransitionCallbackReturn.SUCCESS
