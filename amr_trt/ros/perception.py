"""The three lifecycle nodes, composed around one pipeline."""

import logging
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from rcl_interfaces.msg import SetParametersResult
from rclpy.exceptions import InvalidParameterTypeException
from rclpy.parameter import Parameter

from amr_trt.frames.backend import STAGES, Stages
from amr_trt.frames.errors import GpuFault, UserError, suggest
from amr_trt.ros.diagnostics import Diagnostics
from amr_trt.ros.logs import RosHandler
from amr_trt.ros.node import ACTIVE, UNCONFIGURED, StageNode
from amr_trt.ros.parameters import Parameters
from amr_trt.ros.params_files import ParamsFiles
from amr_trt.ros.settings import Settings
from amr_trt.ros.wiring import Wiring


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
        **node_options: Any,
    ) -> None:
        self.error: BaseException | None = None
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
            self._diagnostics = Diagnostics(self.nodes)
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

    def _move(self, node: StageNode, state: str) -> None:
        """The first to configure allocates, and the last to clean up frees. Frames need all."""
        with self._lock:
            states = {**self._states, node: state}
            try:
                if set(states.values()) == {UNCONFIGURED}:
                    self._release()
                else:
                    self._wire().run(all(states.get(each) == ACTIVE for each in self.nodes))
            except GpuFault as error:
                self._fail(error)
                raise
            self._states = states

    def _wire(self) -> Wiring:
        if self._wiring is None:
            if self.error:
                raise UserError(f"The pipeline stopped on {self.error!r}. Start a new process.")
            try:
                self._wiring = Wiring(self._settings.config(), self.nodes, self._stages, self._fail)
            except UserError as error:
                raise self._settings.located(error) from None
            self._diagnostics.wiring = self._wiring
        return self._wiring

    def _release(self) -> None:
        with self._lock:
            wiring, self._wiring, self._diagnostics.wiring = self._wiring, None, None
            if wiring:
                wiring.close()

    def _fail(self, error: BaseException) -> None:
        self.error = error
        self.nodes[1].get_logger().fatal(f"Stopped: {error!r}")

    def _set(self, parameters: Parameters, changes: list[Parameter]) -> SetParametersResult:
        """The whole change is checked before any of it applies."""
        with self._lock:
            try:
                values = parameters.changed(changes)
                if self._wiring:
                    self._apply(self._wiring, parameters, values)
            except UserError as error:
                return SetParametersResult(successful=False, reason=str(error))
            parameters.values = values
            return SetParametersResult(successful=True)

    def _apply(self, wiring: Wiring, parameters: Parameters, values: dict[str, Any]) -> None:
        for key, option in parameters.options.items():
            if values.get(key) != parameters.values.get(key) and not option.live:
                raise UserError(f"`{key}` is read at configure. Clean up all three nodes first.")
        if parameters is self._settings.postprocess:
            lanes = wiring.pipeline.lanes
            wanted = self._settings.selections(values)
            selections = {name: lanes[name].model.select(**wanted[name]) for name in lanes}
            for name, selection in selections.items():
                lanes[name].selection = selection
