"""The nodes in a process of their own, until a signal or a fault."""

import os
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter

from amr_trt.core.deadman import Deadman
from amr_trt.core.errors import GpuFault, one_line
from amr_trt.core.interrupts import ignore_further, postponed
from amr_trt.core.process import settle_interpreter
from amr_trt.pipeline.params_files import ParamsFiles
from amr_trt.ros.middleware.start import init_ros
from amr_trt.ros.perception import Perception

_POLL_S = 0.25
_CLEAN_UP_S = 15.0
_LAST_WORDS_S = 0.5  # For `health` to name a fault before the process ends.
_GPU_FAULT = 3
# Fetching or making a model, building its engine, and waiting for a child, a lock or a cool board.
_MAY_BE_LONG = tuple(
    f"amr_trt.{name}"
    for name in ("model.", "engines.", "core.child:", "core.files:", "pipeline.startup:")
)


def run(ros_args: Sequence[str], overrides: Mapping[str, Any]) -> None:
    """`overrides` win over `ros_args`."""
    perception: Perception | None = None
    stopping = ending = False
    spun = threading.Event()

    def stop(number: int, frame: FrameType | None) -> None:
        """It only asks, unless a start is in a step that may be long.

        Under `ros2 launch` Ctrl-C comes twice, and the second must not stop the clean-up.
        """
        nonlocal stopping, ending
        first, stopping = not stopping, True
        if first:
            _give_up_later()
        started = perception is not None and perception.holds_pipeline
        if not (started or ending or postponed(number, frame, _MAY_BE_LONG)):
            ending = True
            raise KeyboardInterrupt

    def alive(hang_timeout_s: float) -> None:
        """From the thread that reports health. Only a start may keep the executor for long."""
        if spun.is_set() or perception is None or not perception.holds_pipeline:
            spun.clear()
            deadman.hold(hang_timeout_s)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    ParamsFiles(ros_args)  # For our message, before ROS refuses the file with its own.
    deadman = Deadman(_GPU_FAULT, "the GPU, a stage or ROS")
    try:
        init_ros(ros_args)
        parameters = [Parameter(key, value=value) for key, value in overrides.items()]
        perception = Perception(
            ros_args=ros_args,
            _on_fault=_end_soon,
            _alive=alive,
            parameter_overrides=parameters,
        )
        with perception:
            executor = SingleThreadedExecutor()
            for node in perception.nodes:
                executor.add_node(node)
            settle_interpreter()
            while not stopping and perception.error is None:
                executor.spin_once(_POLL_S)
                spun.set()
            ending = True
            executor.shutdown()
            if isinstance(perception.error, GpuFault):
                threading.Event().wait()  # For `_end_soon`: freeing things could hang.
            if perception.error is not None:
                _give_up_later()
                time.sleep(_LAST_WORDS_S)
                raise perception.error
    except KeyboardInterrupt:
        pass
    finally:
        if stopping:
            ignore_further()
        deadman.close()
        rclpy.try_shutdown()


def _end_soon(error: BaseException) -> None:
    """From a thread of its own, since the main one may be the one that hangs."""
    if isinstance(error, GpuFault):
        _abandon_in(_LAST_WORDS_S, str(error))


def _give_up_later() -> None:
    """Cleaning up waits for the frames in hand, which a hung GPU never gives back."""
    _abandon_in(_CLEAN_UP_S, "a frame never finished, so the GPU or a stage hangs. Start again.")


def _abandon_in(seconds: float, reason: str) -> None:
    timer = threading.Timer(seconds, _abandon, [reason])
    timer.daemon = True
    timer.start()


def _abandon(reason: str) -> None:
    os.write(2, f"amr-trt: {one_line(reason)}\n".encode())
    os._exit(_GPU_FAULT)
