"""The services that update a model and roll it back. Each answers once the change has ended."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from rcl_interfaces.msg import ParameterType, SetParametersResult
from rcl_interfaces.srv import SetParametersAtomically
from rclpy.node import Node
from std_srvs.srv import Trigger

from amr_trt.core.errors import UserError, printable, suggest
from amr_trt.pipeline.update.updater import UpdateOutcome, Updater, refused
from amr_trt.ros.names import topic_name
from amr_trt.ros.wiring import Wiring

UPDATE_SERVICE, ROLLBACK_SERVICE = "update_model", "roll_back_model"
_KEYS = ("model", "int8_model")
# On a command line, `type` is easily left out.
_TEXT = (ParameterType.PARAMETER_STRING, ParameterType.PARAMETER_NOT_SET)


def serve_updates(
    node: Node,
    models: Sequence[str],
    wiring: Callable[[], Wiring | None],
    lock: AbstractContextManager[object],
) -> None:
    """While the `lock` is held, the wiring stays."""

    def start(
        change: Callable[[Updater, Any], "Future[UpdateOutcome]"], request: Any, _: Any
    ) -> Any:
        try:
            with lock:
                return change(_updater(wiring()), request)
        except UserError as error:
            return refused(str(error))

    for name in models:
        for kind, service_name, change, pack in (
            (SetParametersAtomically, UPDATE_SERVICE, _update, _as_result),
            (Trigger, ROLLBACK_SERVICE, _roll_back, _as_trigger),
        ):
            callback = partial(start, partial(change, name))
            service = node.create_service(kind, topic_name(name, service_name), callback)
            # rclpy has no late answer but a coroutine, which would hold up the executor's shutdown.
            service.send_response = partial(_answer_later, service.send_response, pack)


def _updater(wiring: Wiring | None) -> Updater:
    if wiring is None:
        raise UserError("No model is loaded. Configure the nodes first.")
    if wiring.updater is None:
        raise UserError("Updates are off. Set `model_folder` on the inference node.")
    return wiring.updater


def _update(name: str, updater: Updater, request: Any) -> "Future[UpdateOutcome]":
    given: dict[str, str] = {}
    for parameter in request.parameters:
        key, value = parameter.name, parameter.value
        if key not in _KEYS:
            raise UserError(f"An update has no `{key}`. {suggest(key, _KEYS)}")
        if key in given or value.type not in _TEXT:
            raise UserError(f"Give `{key}` once, as a `string_value`.")
        given[key] = value.string_value
    if not given.get("model"):
        raise UserError("Give the parameter `model`: a manifest in `model_folder`.")
    return updater.update(name, **given)


def _roll_back(name: str, updater: Updater, request: Any) -> "Future[UpdateOutcome]":
    return updater.roll_back(name)


def _as_result(done: bool, text: str) -> Any:
    result = SetParametersResult(successful=done, reason=text)
    return SetParametersAtomically.Response(result=result)


def _as_trigger(done: bool, text: str) -> Any:
    return Trigger.Response(success=done, message=text)


def _answer_later(
    send: Callable[[Any, Any], None],
    pack: Callable[[bool, str], Any],
    future: "Future[UpdateOutcome]",
    header: Any,
) -> None:
    def answer(_: object) -> None:
        done, text = future.result()
        with suppress(RuntimeError):  # The caller has left, or ROS is shutting down.
            send(pack(done, printable(text)), header)

    future.add_done_callback(answer)
