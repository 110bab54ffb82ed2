"""The inference node: the models' parameters, the pipeline that runs them, and their status.

It also serves updates. Each of those services answers once its change has ended.
"""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rcl_interfaces.msg import ParameterType, SetParametersResult
from rcl_interfaces.srv import SetParametersAtomically
from rclpy.node import Node
from std_srvs.srv import Trigger

from amr_trt.core.backend import Stages
from amr_trt.core.errors import UserError, printable, suggest
from amr_trt.core.health import MODEL, Health
from amr_trt.core.options import Option, read_yaml
from amr_trt.model.load import ENGINE_SUFFIXES, locate
from amr_trt.model.manifest import is_manifest
from amr_trt.pipeline.config import (
    FLEET_OPTIONS,
    MODEL_HEALTH_OPTIONS,
    MODEL_OPTIONS,
    PROCESS_HEALTH_OPTIONS,
    PROCESS_OPTIONS,
    PipelineConfig,
)
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.pipeline.scheduler import Listener
from amr_trt.pipeline.startup import Startup
from amr_trt.pipeline.update.state import default_path
from amr_trt.pipeline.update.updater import Approve, UpdateOutcome, Updater, refused
from amr_trt.ros.logs import Problems
from amr_trt.ros.middleware.unspun import LateService
from amr_trt.ros.names import topic_name
from amr_trt.ros.node import ERROR, WARN, Diagnosis, Move, StageNode
from amr_trt.ros.parameters import Parameters, values_for
from amr_trt.ros.telemetry.settings import METRICS_OPTIONS, VIEW_OPTIONS
from amr_trt.tasks.boxes.masking import MASK_OPTIONS

UPDATE_SERVICE, ROLLBACK_SERVICE = "update_model", "roll_back_model"

_MODEL = MODEL_OPTIONS | MODEL_HEALTH_OPTIONS
_PROCESS = PROCESS_OPTIONS | PROCESS_HEALTH_OPTIONS | FLEET_OPTIONS
_WATCHDOG = {
    "expect_watchdog": Option(bool, False, "Send the blind speed limit if no watchdog ever speaks.")
}
# These are not with the recorder, which is loaded only when it is on.
_INCIDENTS = {
    "incident_folder": Option(str, "", "The folder for incidents; empty to record none."),
    "incident_s": Option(float, 20.0, "The seconds that an incident holds.", between=(1, 3600)),
    "incident_mib": Option(
        int, 256, "Frames are thinned out to fit this much memory.", between=(1, 2**16)
    ),
    "incident_folder_mib": Option(
        int,
        2048,
        "Past this size of the folder, the oldest incidents are deleted.",
        between=(1, 2**24),
    ),
    "incident_days": Option(
        float, 0.0, "Older incidents are deleted; 0 to keep them.", between=(0, 36500)
    ),
    **MASK_OPTIONS,
}
# Any node can set a parameter. These say what may load, and which file we write.
_TRUST = ("trusted_keys", "model_folder", "model_state", "plugins")
_MODEL_KEYS = ("model", "int8_model")
# On a command line, `type` is easily left out.
_TEXT = (ParameterType.PARAMETER_STRING, ParameterType.PARAMETER_NOT_SET)

_Change = Callable[[Updater, Any], "Future[UpdateOutcome]"]  # It takes a service's request.

log = logging.getLogger(__name__)


class InferenceNode(StageNode):
    stage, speaks_for = "inference", MODEL

    def __init__(self, move: Move, **options: Any) -> None:
        super().__init__(move, **options)
        self.failures = Problems(self)  # Of frames that gave no result.
        self._pipeline: Pipeline | None = None
        self._updater: Updater | None = None

    def open(
        self,
        stack: ExitStack,
        config: PipelineConfig,
        listener: Listener,
        stages: Stages,
        startup: Startup,
    ) -> Pipeline:
        """Loads and warms the models, which can take minutes. `stack` frees them."""
        stack.callback(self._forget)
        self._pipeline = stack.enter_context(_RobotPipeline(config, listener, stages, startup))
        return self._pipeline

    def open_updates(
        self,
        stack: ExitStack,
        is_hot: Callable[[], bool],
        approve: Approve,
        people: Mapping[str, Collection[str]],
    ) -> None:
        if self._pipeline and self._pipeline.config.model_folder:
            self._updater = Updater(self._pipeline, is_hot, approve, people)
            stack.callback(self._updater.close)

    def serve_updates(
        self, stack: ExitStack, models: Sequence[str], lock: AbstractContextManager[object]
    ) -> None:
        """While the `lock` is held, no pipeline opens or closes."""
        for model in models:
            for kind, name, change, respond in (
                (SetParametersAtomically, UPDATE_SERVICE, _update, _as_result),
                (Trigger, ROLLBACK_SERVICE, _roll_back, _as_trigger),
            ):
                start = partial(self._start_change, lock, partial(change, model))
                service = LateService(self, kind, topic_name(model, name), start, respond)
                stack.callback(service.close)

    def _start_change(
        self, lock: AbstractContextManager[object], change: _Change, request: Any
    ) -> "Future[UpdateOutcome]":
        with lock:
            if self._pipeline is None:
                return refused("No model is loaded. Configure the nodes first.")
            if self._updater is None:
                return refused("Updates are off. Set `model_folder` on the inference node.")
            try:
                return change(self._updater, request)
            except UserError as error:
                return refused(str(error))

    def _examine(self, health: Health) -> Diagnosis:
        pipeline = self._pipeline
        assert pipeline
        diagnosis = Diagnosis(values=pipeline.describe())
        for note in (self.failures.recent, *pipeline.notes):
            diagnosis.add(WARN, note)
        if self._updater:
            diagnosis.values["update"] = printable(self._updater.status)
        if pipeline.scheduler.fault:
            diagnosis.add(ERROR, f"Stopped by a fault: {pipeline.scheduler.fault}")
        for name, lane in pipeline.lanes.items():
            diagnosis.values[f"{name or 'model'} sha256"] = lane.model.sha256
            for note in lane.runner.notes:
                diagnosis.add(WARN, note)
        return diagnosis

    def _forget(self) -> None:
        self._pipeline, self._updater, self.failures = None, None, Problems(self)


class InferenceParameters(Parameters):
    def __init__(self, node: Node, origin: Callable[[str], str]) -> None:
        super().__init__(node, origin)
        self.names = self.declare_names("models")
        self.declare(_MODEL, self.names, fixed=_TRUST)
        self.declare(_PROCESS, fixed=_TRUST)
        for options in (_WATCHDOG, METRICS_OPTIONS, VIEW_OPTIONS, _INCIDENTS):
            self.declare(options, fixed=options)

    def of_model(self, name: str) -> dict[str, Any]:
        return values_for(name, _MODEL, self.values)

    def of_process(self) -> dict[str, Any]:
        process = values_for("", _PROCESS, self.values)
        if process["model_folder"] and not process["model_state"]:
            process["model_state"] = str(default_path(self.node.get_fully_qualified_name()))
        return process

    def check(self) -> None:
        self.refuse_new_code(self.values)  # The file may be newer than the parameter.
        if "model" in self.given and all(f"{name}.model" in self.values for name in self.names):
            log.warning("`model` is not used, since each of `models` has its own.")

    def _refuse_code(self, key: str, value: Any) -> None:
        is_model = key.rpartition(".")[2] in _MODEL_KEYS
        if is_model and not self.values["trusted_keys"] and _is_code(value):
            raise UserError(
                f"`{key}` is a built engine or has its own `family`. That is code, which "
                "without `trusted_keys` only start-up may give. Start again with it."
            )


class _RobotPipeline(Pipeline):
    takes_refused_models = False

    @property
    def topics_fill_buffers(self) -> bool:
        """Pixels that follow a header are aligned to only 4 bytes. Users' kernels may need more."""
        return not self._stages


def _is_code(model: str) -> bool:
    with suppress(UserError, OSError):  # Loading it says what is wrong.
        path = locate(model)
        keys = read_yaml(path) if is_manifest(path) else {"source": path}
        # An address may have a query after the file's name.
        names = re.split("[?#]", str(keys.get("source")))
        is_engine = any(Path(name).suffix.lower() in ENGINE_SUFFIXES for name in names)
        return is_engine or ":" in str(keys.get("family"))
    return False


def _update(name: str, updater: Updater, request: Any) -> "Future[UpdateOutcome]":
    given: dict[str, str] = {}
    for parameter in request.parameters:
        key, value = parameter.name, parameter.value
        if key not in _MODEL_KEYS:
            raise UserError(f"An update has no `{key}`. {suggest(key, _MODEL_KEYS)}")
        if key in given or value.type not in _TEXT:
            raise UserError(f"Give `{key}` once, as a `string_value`.")
        given[key] = value.string_value
    if not given.get("model"):
        raise UserError("Give the parameter `model`: a manifest in `model_folder`.")
    return updater.update(name, **given)


def _roll_back(name: str, updater: Updater, request: Any) -> "Future[UpdateOutcome]":
    return updater.roll_back(name)


def _as_result(outcome: UpdateOutcome) -> Any:
    result = SetParametersResult(successful=outcome.done, reason=printable(outcome.message))
    return SetParametersAtomically.Response(result=result)


def _as_trigger(outcome: UpdateOutcome) -> Any:
    return Trigger.Response(success=outcome.done, message=printable(outcome.message))
