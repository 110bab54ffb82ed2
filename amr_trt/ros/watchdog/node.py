"""Each tick: judge the board and the pipeline, then tell the pipeline and the robot."""

import os
from time import monotonic, time_ns
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from sensor_msgs.msg import BatteryState
from std_srvs.srv import Trigger

from amr_trt.core.errors import UserError
from amr_trt.core.observers import Observers
from amr_trt.power.config import Config
from amr_trt.power.governor import Governor
from amr_trt.power.hardware import Hardware
from amr_trt.power.pipelines import Pipelines
from amr_trt.power.state_file import state_path
from amr_trt.ros import link
from amr_trt.ros.logs import Problems
from amr_trt.ros.middleware.inbox import Inbox
from amr_trt.ros.middleware.lifecycle import given_parameters
from amr_trt.ros.watchdog.brakes import Brakes
from amr_trt.ros.watchdog.status import Status

_STALL_S = 0.4  # Between two ticks.
_SENDERS = 10  # The depth for `health`, so that one pipeline's report does not replace another's.
_RESET_SERVICE = "~/reset"
_REPORT_TYPE = "diagnostic_msgs/msg/DiagnosticArray"


class Watchdog:
    def __init__(self, node: Node, config: Config, hardware: Hardware) -> None:
        self._node, self._config, self._hardware = node, config, hardware
        # The governor, when its sample was taken, whether all is healthy, the speed, and its cause.
        self.ticks: Observers[[Governor, float, bool, float, str]] = Observers()
        self.governor = Governor(config, hardware.left_on)
        node.create_service(Trigger, _RESET_SERVICE, self._reset)
        service = node.resolve_service_name(_RESET_SERVICE)
        reset = f"ros2 service call {service} std_srvs/srv/Trigger"
        owner = f"{os.environ.get('ROS_DOMAIN_ID') or 0} {node.get_fully_qualified_name()}"
        self._brakes = Brakes(node, config, state_path("limits", owner), reset)
        self._status = Status(node, config, hardware, self.governor, self._brakes)
        self._pipelines = Pipelines(config, state_path("pipelines", owner), reset, monotonic())
        self._problems = Problems(node)
        self._ticked_s = self._woke_s = 0.0
        self._orders = node.create_publisher(DiagnosticArray, link.RUNG_TOPIC, link.QOS)
        self._reports = Inbox(node, DiagnosticArray, link.HEALTH_TOPIC, QoSProfile(depth=_SENDERS))
        node.create_subscription(
            BatteryState, "battery_state", self._hear_battery, qos_profile_sensor_data
        )
        about = ParameterDescriptor(description="A rung's name, to stay on.", dynamic_typing=True)
        self.governor.pin(str(node.declare_parameter("pin", "", about).value))
        about = ParameterDescriptor(description="The rungs that ask for INT8.", read_only=True)
        int8_rungs = ", ".join(rung.name for rung in config.rungs if rung.precision == "int8")
        node.declare_parameter("int8_rungs", int8_rungs, about, ignore_override=True)
        node.add_on_set_parameters_callback(self._set)
        for key in sorted(key for key in given_parameters(node) if not node.has_parameter(key)):
            node.get_logger().warning(f"Ignoring the parameter `{key}`. Settings go in `--config`.")
        # Simulated time can stand still, and silence must be noticed all the same.
        node.create_timer(link.PERIOD_S, self._tick, clock=Clock(clock_type=ClockType.STEADY_TIME))
        self._tick()

    def leave(self) -> None:
        """Nav2 keeps the last limit that it heard."""
        percent = min(self._config.blind_speed_percent, self.governor.step.speed_percent)
        self._brakes.publish(False, percent)
        self._brakes.close()
        self._pipelines.close()
        self._reports.close()

    def _tick(self) -> None:
        for message, sent_ns in self._reports.take():
            self._hear_health(message, sent_ns)
        governor, (sample, sampled_s), now_s = self.governor, self._hardware.latest, monotonic()
        if now_s - self._ticked_s > _STALL_S or not self._hardware.sensors:
            self._woke_s = now_s  # Nobody asked the sensors meanwhile, so they owe nothing.
        self._ticked_s = now_s
        governor.update(sample, max(sampled_s, self._woke_s), now_s)
        self._hardware.goal = governor.state.rung, governor.throttled
        ends = self._node.get_publishers_info_by_topic(self._reports.topic)
        publishers = sum(end.topic_type == _REPORT_TYPE for end in ends)
        # The time is read anew, so that a stall earlier in this tick cannot give an old verdict.
        sight = self._pipelines.sight(monotonic(), publishers)
        self._brakes.publish(sight.healthy, min(sight.speed_percent, governor.step.speed_percent))
        health = "degraded" if sight.healthy else "blind"
        own = {health: sight.speed_percent, "rung": governor.step.speed_percent}
        limit = self._brakes.percent, self._brakes.cause(own)
        board = (governor.state.temp_c, sample.watts) if now_s - sampled_s < 1 else (None, None)
        news = link.BoardNews(*limit, *board, governor.state.reason)
        self._orders.publish(link.pack_order(governor.order, self._brakes.fallback(), news))
        self._status.publish(sight, self._pipelines.warnings(), now_s)
        self.ticks.notify(governor, sampled_s, sight.healthy, *limit)

    def _hear_health(self, message: DiagnosticArray, sent_ns: int) -> None:
        """A report may have waited in a queue, or come through a bridge or from a bag."""
        try:
            report = link.unpack_report(message)
        except ValueError as error:
            self._pipelines.hear_stranger(message.header.frame_id)
            self._problems.add(f"Ignoring a message on `{link.HEALTH_TOPIC}`: {error}.")
            return
        stamp_ns = message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
        if stamp_ns and not (report.simulated or self._node.get_clock().ros_time_is_active):
            sent_ns = stamp_ns
        self._pipelines.hear(report, (time_ns() - sent_ns) / 1e9, monotonic())

    def _reset(self, request: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        said = [f"Forgot the pipeline {name}." for name in self._pipelines.reset(monotonic())]
        said += [f"Took {source} to set no limit." for source in self._brakes.reset()]
        response.success, response.message = True, " ".join(said) or "There was nothing to reset."
        self._node.get_logger().warning(f"An operator's reset: {response.message}")
        return response

    def _hear_battery(self, message: BatteryState) -> None:
        self.governor.battery.hear(
            message.percentage, message.charge, message.capacity, message.present, monotonic()
        )

    def _set(self, parameters: list[Any]) -> SetParametersResult:
        try:
            for parameter in parameters:
                if parameter.name == "pin":
                    self.governor.pin(str(parameter.value))
        except UserError as error:
            return SetParametersResult(successful=False, reason=str(error))
        return SetParametersResult(successful=True)
