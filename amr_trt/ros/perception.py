"""The three lifecycle nodes, composed around one pipeline."""

import logging
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from rcl_interfaces.msg import SetParametersResult
from rclpy.exceptions import InvalidParameterTypeException
from rclpy.parameter import Parameter
from std_srvs.srv import SetBool

from amr_trt.core.backend import STAGES, Stages
from amr_trt.core.errors import GpuFault, UserError, suggest
from amr_trt.pipeline.health.monitor import GpuHung
from amr_trt.ros.link import STANDBY_SERVICE
from amr_trt.ros.logs import RosHandler
from amr_trt.ros.middleware.transport import room_for_frames
from amr_trt.ros.node import ACTIVE, UNCONFIGURED, StageNode
from amr_trt.ros.parameters import Parameters
from amr_trt.ros.params_files import ParamsFiles
from amr_trt.ros.reporter import Reporter
from amr_trt.ros.settings import Settings
from amr_trt.ros.updates import serve_updates
from amr_trt.ros.wiring import Wiring

if TYPE_CHECKING:
    from amr_trt.ros.recorder import Recorder


class Perception:
    """Add `nodes` to an executor, and call `close` before `rclpy.shutdown`.

    `stages` replaces built-in stages by name. `ros_args` is what `rclpy.init` was given, if that
    was not `sys.argv`. Other options go to each node. A bad setting raises `UserError`. After a
    fault, `error` holds it, and no more frames are taken.
    """

    def __init__(
        self,
        *,
        stages: Stages | None = None,
        ros_args: Sequence[str] | None = None,
        _on_fault: Callable[[BaseException], None] = lambda error: None,
        _alive: Callable[[float], None] = lambda hang_timeout_s: None,
        **node_options: Any,
    ) -> None:
        self.error: BaseException | None = None
        self._on_fault = _on_fault
        self._stages = dict(stages or {})
        for name in self._stages.keys() - STAGES:
            raise UserError(f"There is no stage `{name}`. {suggest(name, STAGES)}")
        self._lock = threading.RLock()
        self._states: dict[StageNode, str] = {}
        self._wiring: Wiring | None = None
        ros_args = sys.argv if ros_args is None else ros_args
        files = ParamsFiles([*ros_args, *(node_options.get("cli_args") or ())])
        with ExitStack() as stack:
            made = []
            for name in STAGES:
                try:
                    with room_for_frames():
                        made.append(StageNode(name, self._move, **node_options))
                except InvalidParameterTypeException as error:
                    raise UserError(
                        f"{files.origin('use_sim_time')}: {error}. Correct it."
                    ) from None
                stack.callback(made[-1].destroy_node)
            self.nodes = (made[0], made[1], made[2])
            self._forward_logs(stack)
            self._check_names(files)
            self._settings = Settings(self.nodes, files.origin)
            config = self._settings.unchecked()
            guarded = self._settings.inference.values["expect_watchdog"]
            self._reporter = Reporter(self.nodes, config, self._fail, _alive, guarded)
            self._recorder = self._open_recorder(stack)
            self._reporter.start()
            stack.callback(self._reporter.close)
            self._serve_metrics(stack)
            self.nodes[0].create_service(SetBool, STANDBY_SERVICE, self._stand_by)
            models = [model.name for model in config.models]
            serve_updates(self.nodes[1], models, lambda: self._wiring, self._lock)
            for parameters in self._settings.all:
                parameters.node.add_on_set_parameters_callback(partial(self._set, parameters))
            stack.callback(self._release)
            starting = [p.node for p in self._settings.all if p.values["autostart"]]
            if starting:
                self._wire()  # Outside a transition, so that the caller gets the error.
            for node in starting:
                node.trigger_configure()
                node.trigger_activate()
            self._stack = stack.pop_all()

    @property
    def holds_pipeline(self) -> bool:
        return self._wiring is not None

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> "Perception":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_names(self, files: ParamsFiles) -> None:
        names = [node.get_fully_qualified_name() for node in self.nodes]
        if len(set(names)) < len(names):
            raise UserError(
                f"The three nodes are named {', '.join(names)}. Rename one with "
                "`-r inference:__node:=NAME`, or set them all apart with a namespace."
            )
        files.check_sections(names)

    def _forward_logs(self, stack: ExitStack) -> None:
        logger, handler = logging.getLogger("amr_trt"), RosHandler(self.nodes[1])
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)

    def _serve_metrics(self, stack: ExitStack) -> None:
        """Before any build, so that a busy port is found at once, and the build can be seen."""
        values = self._settings.inference.values
        if port := values["metrics_port"]:
            from amr_trt.ros.telemetry.endpoint import serving
            from amr_trt.ros.telemetry.pipeline import PipelineMetrics

            self._reporter.metrics = metrics = PipelineMetrics(self.nodes[1].get_namespace())
            try:
                stack.enter_context(serving(values["metrics_address"], port, metrics))
            except UserError as error:
                raise self._settings.located(error) from None

    def _open_recorder(self, stack: ExitStack) -> "Recorder | None":
        if not self._settings.inference.values["incident_folder"]:
            return None
        from amr_trt.ros.recorder import Recorder

        try:
            recorder = Recorder(self.nodes, self._settings.inference.values)
        except UserError as error:
            raise self._settings.located(error) from None
        stack.callback(recorder.close)
        self._reporter.tap = recorder.observe
        return recorder

    def _move(self, node: StageNode, state: str) -> None:
        """The first to configure allocates, and the last to clean up frees. Frames need all."""
        with self._lock:
            states = {**self._states, node: state}
            try:
                if set(states.values()) == {UNCONFIGURED}:
                    self._release()
                else:
                    self._run(self._wire(), states)
            except GpuFault as error:
                self._fail(error)
                raise
            self._states = states

    def _run(self, wiring: Wiring, states: dict[StageNode, str]) -> None:
        active = all(states.get(node) == ACTIVE for node in self.nodes)
        wiring.run(active and not self._reporter.standby)

    def _stand_by(self, request: SetBool.Request, response: SetBool.Response) -> SetBool.Response:
        """The cameras close, and the engines stay loaded, so that leaving the dock is quick."""
        with self._lock:
            self._reporter.standby = request.data
            if self._wiring:
                self._run(self._wiring, self._states)
        response.success, response.message = True, "On standby." if request.data else "Resumed."
        return response

    def _wire(self) -> Wiring:
        if self._wiring is None:
            if self.error:
                raise UserError(f"The pipeline stopped on {self.error!r}. Start a new process.")
            try:
                config = self._settings.config()
                scenes = self._settings.scenes(config)
                with self._reporter.starting(config) as startup:
                    self._wiring = Wiring(
                        config, self.nodes, self._stages, self._fail, startup, scenes
                    )
                    self._reporter.watch(self._wiring)
                    if self._recorder:
                        self._recorder.watch(self._wiring)
            except UserError as error:
                raise self._settings.located(error) from None
            except GpuFault as error:
                self._fail(error)
                raise
        return self._wiring

    def _release(self) -> None:
        with self._lock:
            wiring, self._wiring = self._wiring, None
            self._reporter.watch(None)
            if wiring and not isinstance(self.error, GpuHung):  # That would wait for ever.
                wiring.close()

    def _fail(self, error: BaseException) -> None:
        if self.error is None:
            self.error = self._reporter.error = error
            if self._recorder:
                self._recorder.end(error, self._on_fault)
            else:
                self._on_fault(error)
            self.nodes[1].get_logger().fatal(f"Stopped: {error!r}")

    def _set(self, parameters: Parameters, changes: list[Parameter]) -> SetParametersResult:
        """The whole change is checked before any of it applies."""
        with self._lock:
            try:
                values = parameters.changed(changes)
                self._settings.refuse_new_code(values)
                if self._wiring:
                    self._apply(self._wiring, parameters, values)
            except UserError as error:
                return SetParametersResult(successful=False, reason=str(error))
            parameters.accept(values, changes)
            return SetParametersResult(successful=True)

    def _apply(self, wiring: Wiring, parameters: Parameters, values: dict[str, Any]) -> None:
        for key, option in parameters.options.items():
            if values.get(key) != parameters.values.get(key) and not option.live:
                raise UserError(f"`{key}` is read at configure. Clean up all three nodes first.")
        if parameters is self._settings.postprocess:
            lanes = wiring.pipeline.lanes
            wanted = self._settings.selections(values)
            with wiring.pipeline.selecting:
                selections = {name: lanes[name].model.select(**wanted[name]) for name in lanes}
                for name, selection in selections.items():
                    wiring.check(name, lanes[name].model, selection)
                for name, selection in selections.items():
                    lanes[name].selection = selection
