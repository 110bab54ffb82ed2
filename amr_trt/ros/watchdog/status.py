"""The status on /diagnostics, once a second and on a change; and each change in the log."""

import math

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from amr_trt.core.errors import causes
from amr_trt.power.config import Config
from amr_trt.power.governor import Governor
from amr_trt.power.hardware import Hardware
from amr_trt.power.pipelines import PipelineSight
from amr_trt.ros.logs import Problems
from amr_trt.ros.watchdog.brakes import Brakes

_PERIOD_S = 1.0
_OK, _WARN, _ERROR = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR


class Status:
    def __init__(
        self, node: Node, config: Config, hardware: Hardware, governor: Governor, brakes: Brakes
    ) -> None:
        self._node, self._hardware, self._governor, self._brakes = node, hardware, governor, brakes
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._log, self._sent_s = Problems(node), -math.inf
        self._causes: set[str] = set()
        self._notes = []
        if not hardware.sensors:
            self._notes.append("Found no Jetson or NVML sensors, so heat is not watched.")
        elif (throttle_c := hardware.sensors.throttle_c) and throttle_c <= config.emergency_c:
            self._notes.append(f"This board throttles at {throttle_c:g} °C: lower `emergency_c`.")

    def publish(self, sight: PipelineSight, warnings: list[str], now_s: float) -> None:
        found = self._findings(sight, now_s) + [(_WARN, text) for text in warnings]
        findings = sorted((each for each in found if each[1]), key=lambda f: f[0], reverse=True)
        by_cause = {"".join(c for c in text if not c.isdigit()): text for _, text in findings}
        if by_cause.keys() == self._causes and now_s - self._sent_s < _PERIOD_S:
            return
        for cause in by_cause.keys() - self._causes:
            self._log.add(by_cause[cause])
        self._causes, self._sent_s = set(by_cause), now_s
        values = self._values(sight).items()
        status = DiagnosticStatus(
            level=findings[0][0] if findings else _OK,
            name=self._node.get_fully_qualified_name(),
            message=causes(*by_cause.values()) or "OK",
            hardware_id=self._hardware.sensors.name if self._hardware.sensors else "",
            values=[KeyValue(key=key, value=str(v)) for key, v in values if v is not None],
        )
        message = DiagnosticArray(status=[status])
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)

    def _findings(self, sight: PipelineSight, now_s: float) -> list[tuple[bytes, str]]:
        governor, levers = self._governor, self._hardware.levers
        errors = [*governor.faults(now_s), *self._brakes.faults()]
        warnings = [*governor.warnings(now_s), *self._notes, *self._brakes.warnings()]
        warnings += levers.problems.values() if levers else ()
        if governor.state.reason:
            warnings.append(f"On the rung `{governor.step.name}`: {governor.state.reason}.")
        (errors if sight.alarm else warnings).append(sight.text)
        return [(_ERROR, text) for text in errors] + [(_WARN, text) for text in warnings]

    def _values(self, sight: PipelineSight) -> dict[str, object]:
        state, sample = self._governor.state, self._governor.sample
        numbers = {
            "speed_percent": self._brakes.percent,
            **{f"{topic} percent": p for topic, p in self._brakes.limits.percents.items()},
            "temp_c": state.temp_c,
            "trend_c_per_s": None if state.temp_c is None else state.trend_c_per_s,
            **{f"{zone} temp_c": temp_c for zone, temp_c in sample.temps_c.items()},
            "watts": sample.watts,
            "over_currents": sample.over_currents,
            "gpu_load_percent": sample.gpu_load_percent,
            "gpu_hz": sample.gpu_hz,
            "gpu_cap_hz": sample.gpu_cap_hz,
            "battery_percent": self._governor.battery.percent,
        }
        return {
            "healthy": sight.healthy,
            "rung": self._governor.step.name,
            "hot": state.hot,
            "power_mode": sample.power_mode,
            **{key: round(number, 2) for key, number in numbers.items() if number is not None},
        }
