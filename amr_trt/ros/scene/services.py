"""The services by which a recovery or an operator changes the memory of obstacles."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from rclpy.node import Node
from std_srvs.srv import Trigger

from amr_trt.ros.scene.worker import Worker
from amr_trt.scene.perceiver import Perceiver

log = logging.getLogger(__name__)


def serve_memory(stack: ExitStack, node: Node, perceiver: Perceiver, worker: Worker) -> None:
    def serve(kind: Any, name: str, answer: Callable[[Any, Any], Any]) -> None:
        stack.callback(node.destroy_service, node.create_service(kind, name, answer))

    def forget(operator: bool, request: Any, response: Any) -> Any:
        side_m = getattr(request, "reset_distance", math.inf)
        with worker.lock:
            count = perceiver.forget(side_m, operator)
        log.info("Forgot %d marks for %s.", count, "an operator" if operator else "a recovery")
        if isinstance(response, Trigger.Response):
            response.success, response.message = True, f"Forgot {count} marks."
        return response

    def leave_dock(request: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        with worker.lock:
            response.success = bool(perceiver.suppose_dock())
        response.message = (
            "The dock is marked before the camera. Back away from it."
            if response.success
            else "No camera with odometry shows a blank picture, so nothing has changed."
        )
        return response

    serve(Trigger, "obstacles/reset", partial(forget, True))
    serve(Trigger, "obstacles/leave_dock", leave_dock)
    # These are the types that Nav2's behaviour tree can call. With no Nav2, it has no recoveries.
    with suppress(ImportError):
        from nav2_msgs.srv import ClearCostmapAroundRobot, ClearEntireCostmap

        serve(ClearEntireCostmap, "obstacles/forget", partial(forget, False))
        serve(ClearCostmapAroundRobot, "obstacles/forget_around", partial(forget, False))
        serve(ClearCostmapAroundRobot, "obstacles/reset_around", partial(forget, True))
