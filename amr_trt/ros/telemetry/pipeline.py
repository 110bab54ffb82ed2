"""The pipeline's metrics. A frame pays for its latency and its classes; a scrape does the rest."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from time import monotonic, monotonic_ns

from diagnostic_msgs.msg import DiagnosticArray
from prometheus_client import Histogram
from prometheus_client.metrics_core import Metric

from amr_trt.core.health import Fault, Health
from amr_trt.core.results import Result
from amr_trt.pipeline.update.state import file_of
from amr_trt.ros.telemetry.endpoint import COUNTER, FRESH_S, GAUGE, HISTOGRAM, Page, Table
from amr_trt.ros.wiring import Wiring
from amr_trt.tasks.boxes.people import is_person

_BUCKETS_MS = (1, 2, 3, 5, 7.5, 10, 15, 20, 25, 33, 50, 75, 100, 150, 250, 500, 1000, 2500)
METRICS: Table = {
    "latency_seconds": (HISTOGRAM, "From a frame's arrival until its result is published."),
    "frames": (COUNTER, "Frames offered to a model, by what became of them."),
    "truncated_results": (COUNTER, "Results that lost their weakest candidates to a limit."),
    "detections": (COUNTER, "Boxes that a model found, by class."),
    "people_limit_ratio": (GAUGE, "The speed limit that a camera's people set, from 0 to 1."),
    "people_limit_info": (GAUGE, "1 for the cause of that limit."),
    "camera_frames": (COUNTER, "Frames that came from a camera."),
    "camera_malformed_frames": (COUNTER, "Frames that came, and could not be read."),
    "camera_lost_frames": (COUNTER, "Frames lost on the way to us. Absent while unknown."),
    "model_info": (GAUGE, "The model that takes the next frame."),
    "backend_info": (GAUGE, "What runs the models."),
    "seeing": (GAUGE, "1 while the robot may drive on the results."),
    "part_state": (GAUGE, "1 for the state that a camera, a lidar or a model is in."),
}

_Histograms = dict[tuple[str, str], Histogram]  # By camera and model.
_Found = dict[tuple[str, str], Counter[str]]  # Likewise, and then by label.


class PipelineMetrics:
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._watched: tuple[Wiring, _Histograms, _Found, dict[str, str]] | None = None
        self._health: tuple[Health, float] | None = None

    def watch(self, wiring: Wiring | None) -> None:
        """Before its first frame. A scrape must never call the back end, which may hang."""
        self._watched = None
        if wiring:
            buckets = [ms / 1000 for ms in _BUCKETS_MS]
            histograms = {
                names: Histogram("latency", "", buckets=buckets, registry=None)
                for names in wiring.outlets
            }
            found: _Found = {names: Counter() for names in wiring.outlets}
            wiring.pipeline.scheduler.results.subscribe(partial(_observe, histograms, found))
            about = wiring.pipeline.describe()
            backend = {key: str(about[key]) for key in ("device", "runtime")}
            self._watched = wiring, histograms, found, backend

    def hear(self, health: Health, message: DiagnosticArray) -> None:
        self._health = health, monotonic()

    def collect(self) -> Iterable[Metric]:
        page = Page(METRICS, self._namespace)
        if (heard := self._health) and monotonic() - heard[1] < FRESH_S:
            _add_health(page, heard[0])
        if watched := self._watched:
            wiring, histograms, found, backend = watched
            page.add("backend_info", 1, **backend)
            _add_cameras(page, wiring)
            _add_models(page, wiring, histograms)
            _add_detections(page, wiring, found)
            _add_limits(page, wiring)
        return page.metrics.values()


def _observe(histograms: _Histograms, found: _Found, result: Result) -> None:
    latency_ns = monotonic_ns() - result.frame.arrived_ns
    histograms[result.camera, result.model].observe(latency_ns / 1e9)
    labels = map(result.labels.__getitem__, result.detections.classes.tolist())
    found[result.camera, result.model].update(labels)


def _add_detections(page: Page, wiring: Wiring, found: _Found) -> None:
    """People start at 0, since a rate of nothing can raise an alert, and an absence cannot."""
    for (camera, model), counts in found.items():
        scene = wiring.scenes.settings.get(camera) if wiring.scenes else None
        task, names = (
            wiring.pipeline.lanes[model].model.task,
            scene.scene.people_classes if scene else (),
        )
        people = {label: 0 for label in task.labels if task.has_boxes and is_person(label, names)}
        for label, count in (people | dict(counts)).items():
            page.add("detections", count, **{"camera": camera, "model": model, "class": label})


def _add_limits(page: Page, wiring: Wiring) -> None:
    for camera, topics in wiring.scenes.cameras.items() if wiring.scenes else ():
        if topics.config.speed_limit:
            percent, cause = topics.robot.perceiver.speed_explained(camera)
            page.add("people_limit_ratio", percent / 100, camera=camera)
            page.add("people_limit_info", 1, camera=camera, cause=cause)


def _add_health(page: Page, health: Health) -> None:
    page.add("seeing", health.seeing)
    for part in health.parts:
        fault = "none" if part.fault is Fault.NONE else part.fault.value
        page.add(
            "part_state", 1, kind=part.kind, name=part.name, state=part.state.value, fault=fault
        )


def _add_cameras(page: Page, wiring: Wiring) -> None:
    for intake in wiring.intakes:
        camera = intake.config.name
        page.add("camera_frames", intake.feed.received, camera=camera)
        page.add("camera_malformed_frames", intake.feed.malformed, camera=camera)
        page.add("camera_lost_frames", intake.lost, camera=camera)


def _add_models(page: Page, wiring: Wiring, histograms: _Histograms) -> None:
    counts = wiring.pipeline.scheduler.counts()
    for lane in wiring.pipeline.scheduler.lanes:
        variant, model = lane.variant, lane.config.name  # Read once, as it can be swapped.
        running = {
            "name": variant.model.name,
            "file": file_of(lane.config, lane.updates, variant is not lane.configured),
            "sha256": variant.model.sha256,
            "manifest_sha256": variant.model.manifest_sha256,
        }
        page.add("model_info", 1, model=model, variant=variant.name, **running)
        for route in lane.routes:
            labels = {"camera": route.camera.name, "model": model}
            outcomes = asdict(counts[route])
            del outcomes["offered"]
            page.add("truncated_results", outcomes.pop("truncated"), **labels)
            for outcome, count in outcomes.items():
                page.add("frames", count, **labels, outcome=outcome)
            for sample in next(iter(histograms[route.camera.name, model].collect())).samples:
                if (suffix := sample.name.removeprefix("latency")) != "_created":
                    page.add("latency_seconds", sample.value, suffix, **labels, **sample.labels)
