"""One camera's results from one model, on their way from the model's thread to the perceiver."""

from collections import deque
from time import monotonic_ns

from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.results import Result, Selection
from amr_trt.model.description import Model
from amr_trt.pipeline.routes import Lane, Route
from amr_trt.ros.outlet import Outlet
from amr_trt.ros.scene.robot import RobotTopics
from amr_trt.scene.events import Output, Tracked


class SceneRoute:
    """The scheduler never calls `publish` and the route's `reuse` at the same time."""

    def __init__(
        self, lane: Lane, route: Route, outlet: Outlet, robot: RobotTopics, reuses: bool
    ) -> None:
        self._lane, self._outlet, self._robot = lane, outlet, robot
        self._perceiver, self._worker = robot.perceiver, robot.worker
        self._camera, self._model = self._names = route.camera.name, lane.config.name
        self.inference_ages_ns: deque[int] = deque(maxlen=256)
        self.predicted_ns: deque[int] = deque(maxlen=2**14)  # Stamps, for an incident to name.
        config, task = self._perceiver.scene(self._camera).config, lane.model.task
        if config.free_space and self._model in ("", config.floor_model) and not task.mask_labels:
            raise UserError(
                f"`floor_model` means {lane.model.name}, which gives no masks. It loads no model: "
                "list a segmentation model in the inference node's `models`, and give that name."
            )
        self.check(lane.model, lane.selection)
        self._tracks = config.track and task.has_boxes
        if self._tracks:
            self._perceiver.subscribe(self._publish_tracked)
        if reuses and self._tracks:
            route.reuse = self._predict

    def check(self, model: Model, selection: Selection) -> None:
        self._perceiver.check(*self._names, model, selection)
        self._perceiver.check_score(*self._names, self._lane.selection.score, selection.score)

    def publish(self, result: Result) -> None:
        if not self._tracks:
            self._outlet.publish(result)
        if self._tracks or self._perceiver.measures(*self._names):
            at_s, age_s = result.frame.arrived_ns / 1e9, self._age_s(result.frame)
            sighting = self._perceiver.sighting(result, self._lane.selection, at_s, age_s)
            sighting.result = self._outlet.kept(result) if self._tracks else result
            self._worker.post(self._camera, sighting)

    def _age_s(self, frame: Frame) -> float:
        """At its arrival. The time that the model took counts neither for it nor against it."""
        age_ns = self._robot.now_ns() - frame.stamp_ns
        return min(age_ns, max(age_ns - (monotonic_ns() - frame.arrived_ns), 0)) / 1e9

    def _predict(self, frame: Frame) -> bool:
        labels, selection = self._lane.model.labels, self._lane.selection
        sighting = self._perceiver.stand_in(frame, *self._names, labels, selection)
        self.inference_ages_ns.append((sighting and sighting.reused_ns) or 0)
        if sighting:
            self.predicted_ns.append(frame.stamp_ns)
            sighting.result = self._outlet.kept(sighting.result)
            self._worker.post(self._camera, sighting)
        return sighting is not None

    def _publish_tracked(self, output: Output) -> None:
        if (
            isinstance(output, Tracked)
            and (output.result.camera, output.result.model) == self._names
        ):
            self._outlet.publish(output.result, output.ids.tolist())
