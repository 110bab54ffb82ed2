"""The postprocess node: what is kept of a model's output, the topics of results, and their status.

A model's own thread publishes its results. Where a camera has a scene, they go on to `ros/scene/`.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any

from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, QoSProfile

from amr_trt.core.errors import UserError
from amr_trt.core.health import CAMERA, LIDAR, Fault, Health, Problem
from amr_trt.core.instances import MAX_INSTANCES
from amr_trt.core.observers import Observers
from amr_trt.core.options import AUTO, Option
from amr_trt.core.results import MAX_CANDIDATES, MAX_DETECTIONS, Result, Selection
from amr_trt.core.task import ResultTopic, Task
from amr_trt.model.description import Choices, Model
from amr_trt.pipeline.config import SELECTION_OPTIONS, PipelineConfig
from amr_trt.pipeline.health.feed import Feed
from amr_trt.pipeline.pipeline import Pipeline, why_no_people
from amr_trt.pipeline.routes import Counts, Lane, Route
from amr_trt.ros.logs import Problems
from amr_trt.ros.middleware.send import publish_packed
from amr_trt.ros.names import is_remapped, message_class, topic_name
from amr_trt.ros.node import ERROR, SILENCE_S, WARN, Diagnosis, Move, StageNode
from amr_trt.ros.overlay import OVERLAY_OPTIONS, Overlay, OverlayConfig
from amr_trt.ros.parameters import Parameters, values_for
from amr_trt.ros.scene.settings import SCENE_PARAMETERS, SceneSettings, check_topics
from amr_trt.scene.tags.config import TAG_OPTIONS, TagConfig
from amr_trt.sensors.lidar.config import LIDAR_OPTIONS, LidarConfig, lidar_among
from amr_trt.tasks.boxes.masking import LiveMasking, PeopleSearch

if TYPE_CHECKING:
    from amr_trt.ros.scene.scenes import Scenes
    from amr_trt.ros.tags import TagTopics

_LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
_OPTIONS = {
    "numeric_class_id": Option(bool, False, "Put a class's number in `class_id`, not its label.")
}

log = logging.getLogger(__name__)


class PostprocessNode(StageNode):
    stage, speaks_for = "postprocess", LIDAR

    def __init__(self, move: Move, **options: Any) -> None:
        self._pipeline: Pipeline | None = None  # rclpy reads parameters while it starts.
        super().__init__(move, **options)
        self.outlets: dict[tuple[str, str], Outlet] = {}  # By camera and model.
        self.overlays: dict[tuple[str, str], Overlay] = {}
        self.scenes: Scenes | None = None
        self._tags: Mapping[str, TagTopics] = {}
        self._numeric = False
        self._targets: dict[tuple[str, str], Callable[[Result], None]] = {}

    def open(
        self,
        stack: ExitStack,
        pipeline: Pipeline,
        feeds: Mapping[str, Feed],
        scenes: Mapping[str, SceneSettings],
        tags: Mapping[str, "TagTopics"],
        search: PeopleSearch | None,
    ) -> None:
        """`stack` closes the topics. `scenes` and `tags` have only the cameras that use them.

        With a `search`, every result has its people, and the overlays mask them.
        """
        stack.callback(self._forget)
        self._pipeline, self._tags = pipeline, tags
        self._numeric = self.get_parameter("numeric_class_id").value
        if search:
            pipeline.find_people(search)
        for model, lane in pipeline.lanes.items():
            for camera in (route.camera.name for route in lane.routes):
                key, prefix, task = (camera, model), topic_name(camera, model), lane.model.task
                self.outlets[key] = outlet = Outlet(self, prefix, task, self._numeric)
                stack.callback(outlet.close)
                self._open_overlay(stack, key, task, search)
        self._targets = {key: outlet.publish for key, outlet in self.outlets.items()}
        if scenes:
            from amr_trt.ros.scene.scenes import ResultsOut, Scenes  # This loads SciPy.

            outs = {
                key: ResultsOut(outlet.publish, self.overlays[key].keep)
                for key, outlet in self.outlets.items()
            }
            self.scenes = Scenes(stack, self, scenes, pipeline, feeds, outs, self._numeric)
            self._targets |= {key: route.publish for key, route in self.scenes.routes.items()}

    def publish(self, result: Result) -> None:
        """The scheduler calls this with every result."""
        self._targets[key := (result.camera, result.model)](result)
        if result.people is not None:
            for (camera, _), overlay in self.overlays.items():
                if camera == result.camera:
                    overlay.mask(result.frame, result.people)
        self.overlays[key].keep(result.frame)

    def get_parameter(self, name: str) -> Parameter:
        """A `score` reads as the number in force, which by default depends on the model."""
        stored = super().get_parameter(name)
        if (score := self.score_in_force(name)) is None:
            return stored
        is_shared = stored.value is None and score == super().get_parameter("score").value
        return stored if is_shared else Parameter(name, value=score)

    def score_in_force(self, key: str) -> float | None:
        """None unless that parameter is the `score` of one model that is loaded."""
        model, _, short = key.rpartition(".")
        lanes = pipeline.lanes if (pipeline := self._pipeline) else {}
        return lanes[model].selection.score if short == "score" and model in lanes else None

    def approve(self, name: str, model: Model, selection: Selection) -> None:
        """Raises `UserError` if the model of that `name` may not become this one."""
        self._approve_all({name: (model, selection)})

    def select(self, wanted: Mapping[str, Mapping[str, Any]]) -> None:
        """Each model's thresholds, classes and prompts, from its next frame."""
        assert self._pipeline
        self._pipeline.select(wanted, self._approve_all)

    def _approve_all(self, changes: Choices) -> None:
        """The scenes must be able to use them, and a class's number must keep its meaning."""
        lanes = self._pipeline.lanes if self._pipeline else {}
        running = {name: (lane.model, lane.selection) for name, lane in lanes.items()}
        for name, (model, _) in changes.items():
            if self._numeric and name in lanes and model.labels != lanes[name].model.labels:
                raise UserError(
                    f"{model.name} numbers its classes otherwise than the model that runs, and "
                    "with `numeric_class_id` no subscriber could tell. Set `model` or `prompts` "
                    "and restart."
                )
        if self.scenes:
            self.scenes.check({**running, **changes})

    def _open_overlay(
        self, stack: ExitStack, key: tuple[str, str], task: Task, search: PeopleSearch | None
    ) -> None:
        config = OverlayConfig(**{name: self.get_parameter(name).value for name in OVERLAY_OPTIONS})
        outlet, tags = self.outlets[key], self._tags.get(key[0])
        draw_tags = tags.draw if tags else None
        masking = LiveMasking(partial(self._explain_grey, key, search)) if search else None
        self.overlays[key] = overlay = Overlay(
            self, topic_name(*key), task, config, outlet.problems, masking, draw_tags
        )
        stack.callback(overlay.close)
        stack.callback(outlet.results.subscribe(overlay.show))

    def _explain_grey(self, key: tuple[str, str], search: PeopleSearch) -> None:
        assert self._pipeline
        why = why_no_people(search, [self._pipeline], key[0])
        why = why or "No detector of people answers its frames."
        self.outlets[key].problems.add(f"{topic_name(*key, 'overlay')} is grey all over. {why}")

    def _examine(self, health: Health) -> Diagnosis:
        assert self._pipeline
        diagnosis, counts = Diagnosis(), self._pipeline.scheduler.counts()
        for lane in self._pipeline.lanes.values():
            for route in lane.routes:
                self._examine_route(diagnosis, lane, route, counts[route])
        required = {part.name for part in health.parts if part.kind == CAMERA and part.required}
        for camera, topics in self.scenes.cameras.items() if self.scenes else ():
            if topics.config.speed_limit:
                key = f"{camera} speed_limit_percent".lstrip()
                diagnosis.values[key] = round(topics.speed_percent, 1)
            blindness = sight.reason if isinstance(sight := topics.sight(), Problem) else ""
            level = ERROR if blindness and camera in required else WARN
            diagnosis.add(level, blindness or topics.problems.recent)
        for name, lidar in self.scenes.lidars.items() if self.scenes else ():
            tally, part = lidar.tally, self._parts[name]
            diagnosis.values[f"{tally.name} received"] = tally.received
            diagnosis.values[f"{tally.name} malformed"] = tally.malformed
            if part.fault is Fault.SILENT:
                silence = f"{part.reason} {lidar.other_topics()}"
                diagnosis.add(ERROR if part.required else WARN, silence)
                self._alarms.add(silence)
            diagnosis.add(WARN, lidar.problems.recent)
        for camera, tags in self._tags.items():
            diagnosis.values[f"{camera} tags_on".lstrip()] = tags.is_on
            diagnosis.values[f"{camera} tag_searches".lstrip()] = tags.searched
            diagnosis.add(WARN, tags.problems.recent)
        return diagnosis

    def _examine_route(
        self, diagnosis: Diagnosis, lane: Lane, route: Route, counts: Counts
    ) -> None:
        outlet = self.outlets[key := (route.camera.name, lane.config.name)]
        values: dict[str, float] = asdict(counts)
        if latencies_ns := list(route.latencies_ns):
            values["latency_p50_ms"] = round(median(latencies_ns) / 1e6, 3)
            values["latency_max_ms"] = round(max(latencies_ns) / 1e6, 3)
        scene = self.scenes.routes.get(key) if self.scenes else None
        if scene and (ages_ns := list(scene.inference_ages_ns)):
            values["inference_age_max_ms"] = round(max(ages_ns) / 1e6, 3)
        diagnosis.values |= {f"{outlet.topic} {name}": value for name, value in values.items()}
        diagnosis.add(WARN, outlet.problems.recent)
        owed = counts.offered - counts.rate_limited - counts.reused
        if self._is_stuck(outlet.topic, owed, counts.delivered):
            alarm = (
                f"Frames come in, but {outlet.topic} has had no result for {SILENCE_S:.0f} s "
                f"({counts.late} late, {counts.failed} failed, {counts.replaced} replaced). "
                "Check `deadline_ms`, and the load of higher priorities."
            )
            diagnosis.add(ERROR if route.camera.required and lane.config.required else WARN, alarm)
            self._alarms.add(alarm)

    def _forget(self) -> None:
        self.outlets, self.scenes, self._pipeline, self._targets = {}, None, None, {}
        self._tags, self.overlays = {}, {}


class PostprocessParameters(Parameters):
    def __init__(
        self,
        node: Node,
        origin: Callable[[str], str],
        cameras: Sequence[str],
        models: Sequence[str],
    ) -> None:
        super().__init__(node, origin)
        self._models = models
        self.declare(_OPTIONS | OVERLAY_OPTIONS)
        self.declare(SELECTION_OPTIONS, models)
        self.declare(SCENE_PARAMETERS | TAG_OPTIONS, cameras)
        self._lidars = self.declare_names("lidars")
        self.declare(LIDAR_OPTIONS, self._lidars)

    def _told(self, key: str, value: Any) -> Any:
        """Programs read a `score` as a number."""
        if value != AUTO or key.rpartition(".")[2] != "score":
            return super()._told(key, value)
        node = self.node
        return (isinstance(node, PostprocessNode) and node.score_in_force(key)) or Selection.score

    def selections(self, values: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """By model. `values` are the node's, as they are or as they would be."""
        return {name: values_for(name, SELECTION_OPTIONS, values) for name in self._models}

    def scenes(self, config: PipelineConfig) -> dict[str, SceneSettings]:
        """Of the cameras that have any part of one turned on. A lidar needs one for its frames."""
        scenes = {c.name: SceneSettings.read(c, config, self.values) for c in config.cameras}
        on = {name: settings for name, settings in scenes.items() if settings.scene.enabled}
        return on or dict([*scenes.items()][: bool(config.lidars)])

    def lidars(self) -> tuple[LidarConfig, ...]:
        found = (lidar_among(values_for(n, LIDAR_OPTIONS, self.values), n) for n in self._lidars)
        return tuple(filter(None, found))

    def check(self, cameras: Sequence[str]) -> None:
        topics = [lidar.topic for lidar in self.lidars() if lidar.topic]
        for topic in topics:
            check_topics({"lidar_topic": topic})
            if topics.count(topic) > 1:
                raise UserError(f"`lidar_topic` is {topic} for two lidars. Give each its own.")
        if "lidar" in cameras and self.lidars():
            raise UserError("`cameras` has `lidar`, whose topics are a lidar's. Rename the camera.")
        if is_remapped(self.node, "lidar") and not self.lidars():
            log.warning("The topic `lidar` is remapped, but not read. Set `lidar` to true.")

    def tags(self, config: PipelineConfig) -> dict[str, tuple[TagConfig, SceneSettings]]:
        """Of the cameras that look for tags. The scene's settings say what their lens is."""
        found, shared = {}, values_for("", TAG_OPTIONS, self.values)
        for camera in config.cameras:
            own = values_for(camera.name, TAG_OPTIONS, self.values)
            if camera.name and not own["tags"] and own == shared | {"tags": ""}:
                continue  # What is shared is meant for the other cameras.
            try:
                tags = TagConfig(**own)
            except UserError as error:
                raise UserError(
                    f"{error} (Camera {camera.name}.)" if camera.name else error
                ) from None
            if tags.tags:
                found[camera.name] = tags, SceneSettings.read(camera, config, self.values)
        return found


class Outlet:
    """Where one camera's results from one model are published, on its task's topics."""

    def __init__(self, node: Node, prefix: str, task: Task, numeric: bool) -> None:
        self._numerals = tuple(map(str, range(len(task.labels)))) if numeric else ()
        self._node, self._prefix, self._task = node, prefix, task
        self._publishers: list[Any] = []
        # Reliable suits every subscriber, and at depth 1 a stalled one holds nothing back.
        self._topics = [(topic, self._advertise(topic, 1)) for topic in task.topics]
        for topic, message in task.latched(node.get_clock().now().nanoseconds).items():
            self._advertise(topic, _LATCHED).publish(message)
        self.topic: str = self._publishers[0].topic_name
        self.problems = Problems(node)
        # Once they are out: each message, with its topic's full name; each result, with its tracks.
        self.messages: Observers[[ResultTopic, str, bytes]] = Observers()
        self.results: Observers[[Result, Sequence[int]]] = Observers()

    def publish(self, result: Result, ids: Sequence[int] = ()) -> None:
        sent = replace(result, labels=self._numerals) if self._numerals else result
        for topic, publisher in self._topics:
            if not topic.costly or self.messages or publisher.get_subscription_count():
                publish_packed(publisher, message := self._task.pack(topic, sent, ids))
                if self.messages:  # An incident is read without the model, so it keeps the labels.
                    named = message if sent is result else self._task.pack(topic, result, ids)
                    self.messages.notify(topic, publisher.topic_name, bytes(named))
        if result.detections.truncated:
            most = MAX_INSTANCES if self._task.has_instances else MAX_DETECTIONS
            self.problems.add(
                f"{self.topic} has only the best of over {MAX_CANDIDATES} candidates or "
                f"{most} detections. Raise `score`."
            )
        self.results.notify(result, ids)

    def close(self) -> None:
        for publisher in self._publishers:
            self._node.destroy_publisher(publisher)

    def _advertise(self, topic: ResultTopic, qos: QoSProfile | int) -> Any:
        name = topic_name(self._prefix, topic.name)
        self._publishers.append(self._node.create_publisher(message_class(topic.type), name, qos))
        return self._publishers[-1]
