"""The watchdog in a process of its own, until a signal."""

import logging
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.exceptions import InvalidParameterTypeException
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node

from amr_trt.core.deadman import Deadman
from amr_trt.core.errors import UserError
from amr_trt.core.interrupts import ignore_further
from amr_trt.power.config import Config
from amr_trt.power.hardware import Hardware
from amr_trt.ros.link import PERIOD_S
from amr_trt.ros.logs import RosHandler
from amr_trt.ros.middleware.sim_time import SimTimeNode
from amr_trt.ros.middleware.start import creating_nodes, init_ros
from amr_trt.ros.middleware.watchdog_transport import udp_only
from amr_trt.ros.telemetry.settings import METRICS_OPTIONS
from amr_trt.ros.watchdog.node import Watchdog

if TYPE_CHECKING:
    from amr_trt.ros.telemetry.watchdog import WatchdogMetrics

_HUNG = 3  # The exit code.

log = logging.getLogger("amr_trt")


def run(config: Config, root: Path, dry_run: bool, ros_args: Sequence[str]) -> None:
    stopping = False

    def stop(number: int, frame: FrameType | None) -> None:
        """It only asks, so that no signal can cut the restoring short."""
        nonlocal stopping
        stopping = True

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
            signal.signal(number, stop)
    watchdog: Watchdog | None = None
    with ExitStack() as stack:
        deadman = Deadman(_HUNG, "the watchdog")
        stack.callback(deadman.close)
        with udp_only() as obstacle:
            init_ros(ros_args)
            stack.callback(rclpy.try_shutdown)
            try:
                with creating_nodes():
                    node = SimTimeNode("watchdog")
            except InvalidParameterTypeException as error:
                raise UserError(f"{error}. Correct it.") from None
        stack.callback(node.destroy_node)
        log.setLevel(logging.INFO)
        log.addHandler(RosHandler(node))
        if obstacle:
            log.info(f"{obstacle} If DDS uses shared memory, a stopped process can delay us.")
        metrics = _serve_metrics(node, stack)  # First, so that a busy port leaves the board alone.
        hardware = Hardware(root, config, dry_run)
        # Until the policy has had a reading, the board may be hot.
        stack.callback(lambda: hardware.close(watchdog is None or watchdog.governor.state.hot))
        watchdog = Watchdog(node, config, hardware)
        stack.callback(watchdog.leave)
        if metrics:
            stack.callback(watchdog.ticks.subscribe(metrics.hear))
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        stack.callback(deadman.hold)
        while not stopping and hardware.error is None:
            deadman.hold(PERIOD_S)
            executor.spin_once(PERIOD_S)
        if hardware.error:
            raise hardware.error
        ignore_further()


def _serve_metrics(node: Node, stack: ExitStack) -> "WatchdogMetrics | None":
    values = {}
    for key, option in METRICS_OPTIONS.items():
        about = ParameterDescriptor(description=option.help, dynamic_typing=True, read_only=True)
        given = node.declare_parameter(key, option.default, about).value
        values[key] = option.check(given, f"`{key}`")
    if not values["metrics_port"]:
        return None
    from amr_trt.ros.telemetry.endpoint import serving
    from amr_trt.ros.telemetry.watchdog import WatchdogMetrics

    metrics = WatchdogMetrics(node.get_namespace())
    stack.enter_context(serving(values["metrics_address"], values["metrics_port"], metrics))
    return metrics
