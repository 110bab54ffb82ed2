"""A pipeline with its topics attached. It exists while any of the nodes is configured."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

from rclpy.node import Node

from amr_trt.core.backend import Stages
from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.results import Result, Selection
from amr_trt.model.description import Model
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.pipeline.scheduler import Listener
from amr_trt.pipeline.startup import Startup
from amr_trt.pipeline.update.updater import Updater
from amr_trt.ros.intake import Intake
from amr_trt.ros.logs import Problems
from amr_trt.ros.outlet import Outlet
from amr_trt.ros.scene.settings import SceneSettings

if TYPE_CHECKING:
    from amr_trt.ros.scene.camera import SceneTopics
    from amr_trt.ros.scene.robot import RobotTopics
    from amr_trt.ros.scene.route import SceneRoute


class _RobotPipeline(Pipeline):
    takes_refused_models = False

    @property
    def topics_fill_buffers(self) -> bool:
        """Pixels that follow a header are aligned to only 4 bytes. Users' kernels may need more."""
        return not self._stages


class Wiring:
    def __init__(
        self,
        config: PipelineConfig,
        nodes: tuple[Node, Node, Node],
        stages: Stages,
        fault: Callable[[BaseException], None],
        startup: Startup,
        scenes: Mapping[str, SceneSettings],
    ) -> None:
        preprocess, inference, postprocess = nodes
        self.failures = Problems(inference)
        self.scene_settings = scenes
        self.running = False
        self.runs = 0
        with ExitStack() as stack:
            listener = Listener(self._publish, self._failure, fault)
            self.pipeline = stack.enter_context(_RobotPipeline(config, listener, stages, startup))
            self.outlets: dict[tuple[str, str], Outlet] = {}
            for model, lane in self.pipeline.lanes.items():
                for camera in (route.camera.name for route in lane.routes):
                    outlet = Outlet(postprocess, camera, model, lane.model.task)
                    self.outlets[camera, model] = outlet
                    stack.callback(outlet.close)
            self.intakes = [Intake(preprocess, camera, self.pipeline) for camera in config.cameras]
            self.scenes: dict[str, SceneTopics] = {}
            self.scene_routes: dict[tuple[str, str], SceneRoute] = {}
            self._robot: RobotTopics | None = None
            if scenes:
                from amr_trt.ros.scene.scenes import open_scenes

                self._robot, self.scenes, self.scene_routes = open_scenes(
                    stack, postprocess, scenes, self.pipeline, self.intakes, self.outlets
                )
            self._targets: dict[tuple[str, str], Outlet | SceneRoute] = {
                **self.outlets,
                **self.scene_routes,
            }
            self.updater: Updater | None = None
            if config.model_folder:
                people = {camera: one.scene.people_classes for camera, one in scenes.items()}
                self.updater = Updater(self.pipeline, startup.is_hot, self.check, people)
                stack.callback(self.updater.close)
            for intake in self.intakes:  # Even if `run` was cut short, none may fill freed memory.
                stack.callback(intake.stop)
            stack.callback(self.run, False)
            self.close = stack.pop_all().close

    def run(self, wanted: bool) -> None:
        """Once this has stopped it, nothing more is published."""
        if wanted and not self.running:
            self.runs += 1
            for topics in self.scenes.values():
                topics.start()
            self.pipeline.scheduler.accept()
            for intake in self.intakes:
                intake.start()
        elif self.running and not wanted:
            self.running = False  # First, so that a camera that is slow to close is not "silent".
            for intake in self.intakes:
                intake.stop()
            self.pipeline.scheduler.stop()
            for topics in self.scenes.values():
                topics.stop()
            if self._robot:
                self._robot.worker.pause()
        self.running = wanted

    def check(self, name: str, model: Model, selection: Selection) -> None:
        """Whether the scenes that the model of that `name` feeds can work with these."""
        for (_, fed_by), route in self.scene_routes.items():
            if fed_by == name:
                route.check(model, selection)

    def _publish(self, result: Result) -> None:
        self._targets[result.camera, result.model].publish(result)

    def _failure(self, frame: Frame, camera: str, model: str, error: FrameError) -> None:
        self.failures.add(f"No result on {self.outlets[camera, model].topic}: {error}")
