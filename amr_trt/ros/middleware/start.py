"""Starts ROS, and leaves the signals to us."""

from collections.abc import Sequence
from contextlib import ExitStack

import rclpy
from rclpy.signals import SignalHandlerOptions

from amr_trt.core.errors import UserError
from amr_trt.ros.middleware.transport import close_our_dead_ports


def init_ros(ros_args: Sequence[str]) -> None:
    try:
        rclpy.init(args=["amr-trt", *ros_args], signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise UserError(f"ROS refuses its arguments: {cause_of(error)}. Correct them.") from None


def private_context(stack: ExitStack, ros_args: Sequence[str] = ()) -> rclpy.Context:
    """For a short-lived node beside a robot's. The stack shuts it down."""
    context = rclpy.Context()
    rclpy.init(args=[*ros_args], context=context, signal_handler_options=SignalHandlerOptions.NO)
    stack.callback(context.try_shutdown)
    close_our_dead_ports()
    return context


def cause_of(error: Exception) -> str:
    """On one line, and without the place in ROS's source."""
    return " ".join(str(error).split(", at ")[0].split())
