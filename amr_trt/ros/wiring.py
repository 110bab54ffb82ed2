"""The order in which the three nodes open, start, stop and close around one pipeline."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from sensor_msgs.msg import CameraInfo

from amr_trt.core.backend import Stages
from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.scheduler import Listener
from amr_trt.pipeline.startup import Startup
from amr_trt.ros.driver import Driver
from amr_trt.ros.inference import InferenceNode
from amr_trt.ros.postprocess import PostprocessNode
from amr_trt.ros.preprocess import Intake, PreprocessNode
from amr_trt.ros.scene.settings import SceneSettings
from amr_trt.scene.tags.config import TagConfig
from amr_trt.tasks.boxes.masking import PeopleSearch

if TYPE_CHECKING:
    from amr_trt.ros.tags import TagTopics


class StageNodes(NamedTuple):
    preprocess: PreprocessNode
    inference: InferenceNode
    postprocess: PostprocessNode


class Wiring:
    """It exists while any of the nodes is configured.

    Once closed, nothing of it may be in a reference cycle: `amr-trt run` freezes the collector's
    view of the first one, and would never free that.
    """

    def __init__(
        self,
        nodes: StageNodes,
        config: PipelineConfig,
        scenes: Mapping[str, SceneSettings],
        tags: Mapping[str, tuple[TagConfig, SceneSettings]],
        calibrations: Mapping[str, CameraInfo],
        search: PeopleSearch | None,
        stages: Stages,
        startup: Startup,
        fault: Callable[[BaseException], None],
    ) -> None:
        preprocess, inference, postprocess = nodes
        self.running = False
        self.runs = 0

        def failure(frame: Frame, camera: str, model: str, error: FrameError) -> None:
            topic = postprocess.outlets[camera, model].topic
            inference.failures.add(f"No result on {topic}: {error}")

        with ExitStack() as stack:
            listener = Listener(postprocess.publish, failure, fault)
            self.pipeline = inference.open(stack, config, listener, stages, startup)
            self.intakes = preprocess.open(stack, self.pipeline)
            self.feeds = {intake.config.name: intake.feed for intake in self.intakes}
            self._tags = self._open_tags(stack, postprocess, tags) if tags else {}
            postprocess.open(stack, self.pipeline, self.feeds, scenes, self._tags, search)
            self.outlets, self.scenes = postprocess.outlets, postprocess.scenes
            self.overlays = postprocess.overlays
            people = {camera: one.scene.people_classes for camera, one in scenes.items()}
            inference.open_updates(stack, startup.is_hot, postprocess.approve, people)
            self._cameras: list[Intake | Driver] = [*self.intakes]
            self._cameras += self._drivers(preprocess, calibrations)
            for each in self._cameras:  # Even if `run` was cut short, none may fill freed memory.
                stack.callback(each.stop)
            self._stack = stack.pop_all()

    def _open_tags(
        self,
        stack: ExitStack,
        node: PostprocessNode,
        settings: Mapping[str, tuple[TagConfig, SceneSettings]],
    ) -> dict[str, "TagTopics"]:
        from amr_trt.ros.tags import TagTopics  # This loads SciPy.

        fail = self.pipeline.scheduler.fail
        return {
            name: TagTopics(stack, node, intake, *settings[name], fail)
            for intake in self.intakes
            if (name := intake.config.name) in settings
        }

    def _drivers(self, node: PreprocessNode, infos: Mapping[str, CameraInfo]) -> list[Driver]:
        read = {intake.name for intake in self.intakes if not intake.config.source}
        for scene in self.scenes.cameras.values() if self.scenes else ():
            read.update(scene.inputs.values())
        read.update(tags.info_topic for tags in self._tags.values())
        return [
            Driver(node, intake.feed, infos.get(intake.config.name), read, intake.driver_problems)
            for intake in self.intakes
            if intake.config.source and intake.config.publish
        ]

    def run(self, wanted: bool) -> None:
        """Once this has stopped it, nothing more is published."""
        for tags in self._tags.values():
            tags.run(wanted)
        if wanted and not self.running:
            self.runs += 1
            if self.scenes:
                self.scenes.start()
            self.pipeline.scheduler.accept(self.scenes.stand_ins if self.scenes else None)
            for each in self._cameras:
                each.start()
        elif self.running and not wanted:
            self.running = False  # First, so that a camera that is slow to close is not "silent".
            for each in self._cameras:
                each.stop()
            self.pipeline.scheduler.stop()
            if self.scenes:
                self.scenes.stop()
        self.running = wanted

    def close(self) -> None:
        with self._stack:
            self.run(False)
