"""One camera's results from one model, on their way through its scene."""

from collections import deque

from amr_trt.frames.errors import UserError
from amr_trt.frames.frame import Frame
from amr_trt.frames.picture import glance, judge_picture
from amr_trt.frames.results import Detections, Result, Selection
from amr_trt.model.description import Model
from amr_trt.pipeline.health.feed import Feed
from amr_trt.pipeline.routes import Lane, Route
from amr_trt.ros.outlet import Outlet
from amr_trt.ros.scene.camera import SceneTopics
from amr_trt.scene.tracking.config import ReuseConfig
from amr_trt.scene.tracking.reuse import Reuse


class SceneRoute:
    """The scheduler never calls `publish` and the route's `reuse` at the same time."""

    def __init__(
        self,
        lane: Lane,
        route: Route,
        feed: Feed,
        outlet: Outlet,
        topics: SceneTopics,
        reuse: ReuseConfig,
    ) -> None:
        self._lane, self._feed, self._outlet, self._topics = lane, feed, outlet, topics
        self._camera, self._model = route.camera.name, lane.config.name
        self._reuse, self._reused_selection = Reuse(reuse), lane.selection
        self._tracked_classes, self._labels = lane.selection.classes, lane.model.labels
        self._checks = route.camera.checks
        self.inference_ages_ns: deque[int] = deque(maxlen=256)
        config = topics.scene.config
        if config.free_space and self._model in ("", config.floor_model) and not lane.model.masks:
            raise UserError(
                f"`floor_model` means {lane.model.name}, which gives no masks. It loads no model: "
                "list a segmentation model in the inference node's `models`, and give that name."
            )
        self.check(lane.model, lane.selection)
        if reuse.enabled and not lane.model.masks:
            route.reuse = self._predict

    def check(self, model: Model, selection: Selection) -> None:
        self._topics.scene.check(self._model, model, selection)

    def publish(self, result: Result) -> None:
        scene, classes = self._topics.scene, self._lane.selection.classes
        renumbered = result.labels is not self._labels and result.labels != self._labels
        self._labels = result.labels  # An update may bring others.
        if classes != self._tracked_classes or renumbered:
            self._tracked_classes = classes
            scene.end_tracks(self._model)
        ids = scene.track(result)
        self._outlet.publish(result, () if ids is None else ids.tolist())
        if scene.measures(self._model):
            if doubt := self._doubt(result.frame):
                self._topics.withhold(result, doubt)
            else:
                self._topics.publish(result, ids)
        if ids is not None:
            self._reuse.inferred(result.frame)

    def _doubt(self, frame: Frame) -> str:
        """Health only takes samples, and one black frame's rays would clear the whole view."""
        problem = judge_picture(glance(frame.image), self._checks) or self._feed.doubt
        return problem.reason if problem else ""

    def _predict(self, frame: Frame) -> bool:
        """A prediction holds nothing that has appeared since, so the scene never gets one."""
        if (selection := self._lane.selection) != self._reused_selection:
            self._reused_selection = selection
            self._reuse.reset()
        age_ns = self._reuse.reusable_age_ns(frame)
        self.inference_ages_ns.append(age_ns or 0)
        if age_ns is None:
            return False
        rows, ids = self._topics.scene.predict(self._model, frame)
        names = self._camera, self._model, self._labels
        self._outlet.publish(Result(frame, *names, Detections(rows)), ids.tolist())
        return True
