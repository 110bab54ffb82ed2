"""The three lifecycle nodes, composed around one pipeline, and those who observe it."""

import logging
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rcl_interfaces.msg import SetParametersResult
from rclpy.exceptions import InvalidParameterTypeException, NameValidationException
from rclpy.parameter import Parameter

from amr_trt.core.backend import STAGES, Stages
from amr_trt.core.errors import GpuFault, UserError, suggest
from amr_trt.core.observers import Observers
from amr_trt.pipeline.health.monitor import GpuHung
from amr_trt.pipeline.params_files import ParamsFiles
from amr_trt.ros.inference import InferenceNode
from amr_trt.ros.logs import RosHandler
from amr_trt.ros.middleware.start import cause_of, creating_nodes
from amr_trt.ros.middleware.transport import room_for_frames
from amr_trt.ros.node import ACTIVE, UNCONFIGURED, StageNode
from amr_trt.ros.parameters import Parameters
from amr_trt.ros.postprocess import PostprocessNode
from amr_trt.ros.preprocess import PreprocessNode
from amr_trt.ros.reporter import Reporter
from amr_trt.ros.settings import Settings
from amr_trt.ros.wiring import StageNodes, Wiring

if TYPE_CHECKING:
    from amr_trt.ros.recorder import Recorder

_Node = TypeVar("_Node", bound=StageNode)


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
        self._standby = False
        self._wiring: Wiring | None = None
        # Each wiring before its first frame, and None once that is about to close.
        self._wirings: Observers[[Wiring | None]] = Observers()
        ros_args = sys.argv if ros_args is None else ros_args
        files = ParamsFiles([*ros_args, *(node_options.get("cli_args") or ())])
        with ExitStack() as stack:
            self.nodes = nodes = self._make_nodes(stack, files, node_options)
            self._forward_logs(stack)
            self._check_names(files)
            self._settings = settings = Settings(nodes, files.origin)
            guarded = settings.inference.values["expect_watchdog"]
            self._reporter = Reporter(nodes, settings.unchecked(), self._fail, _alive, guarded)
            self._wirings.subscribe(self._reporter.watch)
            self._recorder = self._open_recorder(stack)
            self._reporter.start()
            stack.callback(self._reporter.close)
            self._serve_metrics(stack)
            self._serve_view(stack)
            nodes.preprocess.serve_standby(self._stand_by)
            nodes.inference.serve_updates(stack, settings.inference.names, self._lock)
            for parameters in settings.all:
                parameters.node.add_on_set_parameters_callback(partial(self._set, parameters))
            stack.callback(self._release)
            starting = [p.node for p in settings.all if p.values["autostart"]]
            if starting:
                self._wire()  # Outside a transition, so that the caller gets the error.
            for node in starting:
                node.autostart()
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

    def _make_nodes(
        self, stack: ExitStack, files: ParamsFiles, options: dict[str, Any]
    ) -> StageNodes:
        def make(kind: type[_Node]) -> _Node:
            try:
                with creating_nodes(), room_for_frames():
                    node = kind(self._move, **options)
            except InvalidParameterTypeException as error:
                raise UserError(f"{files.origin('use_sim_time')}: {error}. Correct it.") from None
            except NameValidationException as error:
                raise UserError(f"{cause_of(error)}. Correct it.") from None
            stack.callback(node.destroy_node)
            return node

        return StageNodes(make(PreprocessNode), make(InferenceNode), make(PostprocessNode))

    def _check_names(self, files: ParamsFiles) -> None:
        names = [node.get_fully_qualified_name() for node in self.nodes]
        if len(set(names)) < len(names):
            raise UserError(
                f"The three nodes are named {', '.join(names)}. Rename one with "
                "`-r inference:__node:=NAME`, or set them all apart with a namespace."
            )
        files.check_sections(names)

    def _forward_logs(self, stack: ExitStack) -> None:
        logger, handler = logging.getLogger("amr_trt"), RosHandler(self.nodes.inference)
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

            metrics = PipelineMetrics(self.nodes.inference.get_namespace())
            try:
                stack.enter_context(serving(values["metrics_address"], port, metrics))
            except UserError as error:
                raise self._settings.located(error) from None
            self._wirings.subscribe(metrics.watch)
            self._reporter.reports.subscribe(metrics.hear)

    def _serve_view(self, stack: ExitStack) -> None:
        values = self._settings.inference.values
        if port := values["view_port"]:
            from amr_trt.ros.telemetry.server import listening
            from amr_trt.ros.telemetry.view import LiveView

            view = LiveView(self.nodes.inference.get_namespace(), self._reporter)
            try:
                stack.enter_context(listening("view", values["view_address"], port, view))
            except UserError as error:
                raise self._settings.located(error) from None
            stack.callback(self._wirings.subscribe(view.watch))
            stack.callback(self._reporter.reports.subscribe(view.hear))

    def _open_recorder(self, stack: ExitStack) -> "Recorder | None":
        if not self._settings.inference.values["incident_folder"]:
            return None
        from amr_trt.ros.recorder import Recorder

        try:
            recorder = Recorder(self.nodes, self._settings)
        except UserError as error:
            raise self._settings.located(error) from None
        stack.callback(recorder.close)
        self._wirings.subscribe(recorder.watch)
        self._reporter.reports.subscribe(recorder.observe)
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
        wiring.run(all(states.get(node) == ACTIVE for node in self.nodes) and not self._standby)

    def _stand_by(self, standby: bool) -> None:
        """The cameras close, and the engines stay loaded, so that leaving the dock is quick."""
        with self._lock:
            self._standby = standby
            self._reporter.stand_by(standby)
            if self._wiring:
                self._run(self._wiring, self._states)

    def _wire(self) -> Wiring:
        if self._wiring is None:
            if self.error:
                raise UserError(f"The pipeline stopped on {self.error!r}. Start a new process.")
            try:
                config = self._settings.config()
                scenes = self._settings.postprocess.scenes(config)
                tags = self._settings.postprocess.tags(config)
                infos, search = self._settings.calibrations(config), self._settings.people_search()
                parts = config, scenes, tags, infos, search, self._stages
                with self._reporter.starting(config) as startup:
                    self._wiring = Wiring(self.nodes, *parts, startup, self._fail)
                    self._wirings.notify(self._wiring)
            except UserError as error:
                raise self._settings.located(error) from None
            except GpuFault as error:
                self._fail(error)
                raise
        return self._wiring

    def _release(self) -> None:
        with self._lock:
            wiring, self._wiring = self._wiring, None
            try:
                self._wirings.notify(None)
            finally:
                if wiring and not isinstance(self.error, GpuHung):  # That would wait for ever.
                    wiring.close()

    def _fail(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error
            self._reporter.fail(error)
            if self._recorder:
                self._recorder.end(error, self._on_fault)
            else:
                self._on_fault(error)
            self.nodes.inference.get_logger().fatal(f"Stopped: {error!r}")

    def _set(self, parameters: Parameters, changes: list[Parameter]) -> SetParametersResult:
        """The whole change is checked before any of it applies."""
        with self._lock:
            try:
                values = parameters.changed(changes)
                if self._wiring:
                    parameters.refuse_unless_live(values)
                    if parameters is self._settings.postprocess:
                        self.nodes.postprocess.select(self._settings.postprocess.selections(values))
            except UserError as error:
                return SetParametersResult(successful=False, reason=str(error))
            parameters.accept(values, changes)
            return SetParametersResult(successful=True)
