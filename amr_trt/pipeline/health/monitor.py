"""Every sensor's and model's state, from what becomes of their frames, and from hangs."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from amr_trt.core.errors import GpuFault
from amr_trt.core.health import CAMERA, LIDAR, MODEL, Fault, Part, State
from amr_trt.core.sensor import CameraConfig
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.health.camera import SensorWatch, Sight
from amr_trt.pipeline.health.feed import Feed, Tally
from amr_trt.pipeline.health.timing import AWAITED, FINE, Clocks, Condition, Counter, worst
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.pipeline.routes import Counts, Lane, Route
from amr_trt.pipeline.startup import StartupStep
from amr_trt.pipeline.update.state import file_of
from amr_trt.sensors.lidar.config import LidarConfig

_USUAL_TIMES = 5  # A model that takes seconds on a CPU has not hung.
_STARTUP_TIMES = 10
_LATE_SHARE = 0.2
_SHED = Condition(State.PAUSED, reason="Paused by the watchdog.")


class GpuHung(GpuFault):
    """A call that never returns. None can be cancelled, so only a new process recovers."""


class WatchedLidar(Protocol):
    config: LidarConfig
    tally: Tally
    completed: int  # Sweeps that the perceiver has used.

    @property
    def sight(self) -> Sight: ...


class Monitor:
    """For one thread, which ticks `clocks` and then calls `parts`, some ten times a second."""

    def __init__(
        self,
        pipeline: Pipeline,
        feeds: Mapping[str, Feed],
        clocks: Clocks,
        sights: Mapping[str, Sight],
        lidars: Sequence[WatchedLidar] = (),
    ) -> None:
        self._pipeline, self._feeds, self._clocks, self._sights = pipeline, feeds, clocks, sights
        self._hangs = Hangs()
        self._cameras: dict[str, SensorWatch] = {}
        self._lidars, self._lidar_watches = lidars, dict[str, SensorWatch]()
        self._routes: dict[Route, _RouteWatch] = {}
        self._shed: set[Route] = set()  # Paused by a rung, and with no result since.

    def restart(self) -> None:
        """After a pause, nothing from before counts."""
        self._cameras.clear()
        self._lidar_watches.clear()
        self._routes.clear()
        self._shed.clear()

    def parts(self, idle: str = "") -> tuple[Part, ...]:
        """`idle` is why no frames are taken, if none are."""
        config, scheduler = self._pipeline.config, self._pipeline.scheduler
        for lane in scheduler.lanes:
            if hung := self._hangs.in_lane(lane, self._clocks.awake_s, config.hang_timeout_s):
                scheduler.fail(hung)
        counts = scheduler.counts()
        if scheduler.fault or idle:
            self.restart()
            stopped = failure(scheduler.fault) if scheduler.fault else paused(idle)
            routes = dict.fromkeys(counts, stopped)
            inputs = dict.fromkeys(self._feeds, FINE if scheduler.fault else stopped)
            sweeps = [paused(idle or "The pipeline has stopped.")] * len(self._lidars)
        else:
            inputs = {camera.name: self._judge_input(camera) for camera in config.cameras}
            sweeps = [*map(self._judge_lidar, self._lidars)]
            routes = {
                route: self._judge_route(lane, route, counts[route])
                for lane in scheduler.lanes
                for route in lane.routes
            }
        return (
            *(_camera(camera, inputs[camera.name], routes, counts) for camera in config.cameras),
            *map(_lidar, self._lidars, sweeps),
            *(self._model(lane, inputs, routes, counts) for lane in scheduler.lanes),
        )

    def _judge_input(self, camera: CameraConfig) -> Condition:
        if camera.name not in self._cameras:
            feed, sight = self._feeds[camera.name], self._sights.get(camera.name)
            self._cameras[camera.name] = SensorWatch(camera, feed, self._clocks, sight)
        return self._cameras[camera.name].judge()

    def _judge_lidar(self, lidar: WatchedLidar) -> Condition:
        watches, name = self._lidar_watches, lidar.config.name
        if name not in watches:
            watches[name] = SensorWatch(lidar.config, lidar.tally, self._clocks, lidar.sight)
        return worst([watches[name].judge(), AWAITED if lidar.sight() is None else FINE])

    def _judge_route(self, lane: Lane, route: Route, counts: Counts) -> Condition:
        if route.paused:
            self._routes.pop(route, None)
            self._shed.add(route)
            return _SHED
        now_s = self._clocks.world_s
        if route not in self._routes:
            self._routes[route] = _RouteWatch(counts, now_s, lane.config.timeout_s)
        condition = self._routes[route].judge(counts, now_s, route.complaint)
        if condition.state is not State.STARTING:
            self._shed.discard(route)
        return condition

    def _model(
        self,
        lane: Lane,
        inputs: Mapping[str, Condition],
        routes: Mapping[Route, Condition],
        counts: Mapping[Route, Counts],
    ) -> Part:
        # One that comes back from a pause must not stop the robot until its first result.
        running = [route for route in lane.routes if route not in self._shed]
        needed = [route for route in running if route.camera.required]
        judged = needed or running or lane.routes
        # A silent camera is at fault itself, and says nothing about the model.
        fed = [route for route in judged if inputs[route.camera.name].fault is not Fault.SILENT]
        condition = worst(routes[route] for route in fed)
        variant = lane.variant  # Read once, as it can be swapped.
        return Part(
            MODEL,
            lane.config.name,
            *(condition if fed else Condition(State.STALE, reason="No camera sends it frames.")),
            required=lane.config.required and bool(needed),
            completed=sum(counts[route].delivered for route in lane.routes),
            precision=variant.name,
            variants=tuple(lane.variants),
            file=file_of(lane.config, lane.updates, variant is not lane.configured),
            sha256=variant.model.sha256,
        )


def _camera(
    config: CameraConfig,
    frames: Condition,
    routes: Mapping[Route, Condition],
    counts: Mapping[Route, Counts],
) -> Part:
    """It works while its frames are good, and some model makes results of them."""
    own = [route for route in routes if route.camera is config]
    states = {routes[route].state for route in own}
    if not states & {State.OK, State.DEGRADED} and states != {State.PAUSED}:
        unused = Condition(State.STALE, Fault.NO_RESULTS, "No model gives results for its frames.")
        frames = worst([frames, AWAITED if State.STARTING in states else unused])
    completed = sum(counts[route].delivered for route in own)
    return Part(CAMERA, config.name, *frames, required=config.required, completed=completed)


def _lidar(lidar: WatchedLidar, condition: Condition) -> Part:
    config = lidar.config
    return Part(LIDAR, config.name, *condition, required=config.required, completed=lidar.completed)


def paused(reason: str) -> Condition:
    return Condition(State.PAUSED, reason=reason)


def failure(error: BaseException) -> Condition:
    if not isinstance(error, GpuFault):
        return Condition(State.FAILED, Fault.CRASHED, f"Stopped: {error!r}")
    fault = Fault.GPU_HUNG if isinstance(error, GpuHung) else Fault.GPU_ERROR
    return Condition(State.FAILED, fault, f"Stopped: {error}")


def without_pipeline(
    config: PipelineConfig, condition: Condition, step: StartupStep | None = None
) -> tuple[Part, ...]:
    """All share the `condition`, but for the model that a start-up `step` works on."""
    parts = [Part(CAMERA, c.name, *condition, required=c.required) for c in config.cameras]
    parts += [Part(LIDAR, each.name, *condition, required=each.required) for each in config.lidars]
    for model in config.models:
        own = (
            Condition(step.state, reason=step.reason) if step and step.model == model.name else None
        )
        needed = any(c.required for c in config.cameras if model.name in c.models or not c.models)
        parts.append(
            Part(MODEL, model.name, *(own or condition), required=model.required and needed)
        )
    return tuple(parts)


class Hangs:
    """Notices a lane, or a step of start-up, that has been at the same work for too long."""

    def __init__(self) -> None:
        self._since: dict[Lane | None, tuple[object, float]] = {}

    def in_lane(self, lane: Lane, now_s: float, timeout_s: float) -> GpuHung | None:
        working = lane.flying or lane.submitting
        work = (lane.finished_ns, sum(r.counts.failed for r in lane.routes)) if working else None
        usual_s = max(lane.service_ns / 1e9, lane.variant.warm_up_s)
        if (took_s := self._lasted_s(lane, work, now_s)) > max(timeout_s, _USUAL_TIMES * usual_s):
            return GpuHung(
                f"a frame never finished in {lane.model.name} ({took_s:.1f} s), so the GPU or a "
                "stage hangs. Start again."
            )
        return None

    def in_startup(
        self, step: StartupStep | None, now_s: float, timeout_s: float
    ) -> GpuHung | None:
        took_s = self._lasted_s(None, step, now_s)
        if step and step.may_hang and took_s > _STARTUP_TIMES * timeout_s:
            return GpuHung(f"{step.reason} That never finished ({took_s:.0f} s). Start again.")
        return None

    def _lasted_s(self, worker: Lane | None, work: object, now_s: float) -> float:
        if work is None or self._since.get(worker, (None,))[0] != work:
            self._since[worker] = work, now_s
        return now_s - self._since[worker][1]


class _RouteWatch:
    """Whether the frames that a model takes from a camera become results.

    It is made anew whenever the route starts. A frame that a rate cap sheds is owed no result.
    """

    def __init__(self, counts: Counts, now_s: float, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._admitted, self._delivered, self._reused, self._late, self._failed = (
            Counter(count, now_s, timeout_s) for count in _watched(counts)
        )
        self._owed_from_s: float | None = None
        self._loss = Fault.NO_RESULTS  # What became of the frames since the last result.

    def judge(self, counts: Counts, now_s: float, complaint: str) -> Condition:
        """`complaint` is about the last frame that failed."""
        counters = self._admitted, self._delivered, self._reused, self._late, self._failed
        admitted, delivered, reused, late, failed = (
            counter.update(count, now_s)
            for counter, count in zip(counters, _watched(counts), strict=True)
        )
        if delivered:
            self._owed_from_s, self._loss = None, Fault.NO_RESULTS
        elif late or failed:
            self._loss = Fault.BAD_OUTPUT if failed else Fault.MISSED_DEADLINES
        if reused:  # It follows a real result closely, and cannot hide the lack of one for long.
            self._owed_from_s = None
        elif self._owed_from_s is None and not delivered and (admitted or late or failed):
            self._owed_from_s = now_s

        if self._owed_from_s is not None and now_s - self._owed_from_s > self._timeout_s:
            if self._loss is Fault.BAD_OUTPUT:
                return Condition(State.FAILED, self._loss, complaint)
            reason = (
                "Every frame misses its deadline. Check `deadline_ms`, and the load."
                if self._loss is Fault.MISSED_DEADLINES
                else f"No result for {now_s - self._owed_from_s:.1f} s, though frames come. "
                "Check `timeout_s`, and the load of higher priorities."
            )
            return Condition(State.STALE, self._loss, reason)
        state = State.DEGRADED if self._delivered.total else State.STARTING
        if self._failed.recent:
            return Condition(state, Fault.BAD_OUTPUT, complaint)
        missed, ended = self._late.recent, self._late.recent + self._delivered.recent
        if missed > max(1, _LATE_SHARE * ended):
            reason = f"{missed} of the last {ended} frames missed their deadline."
            return Condition(state, Fault.MISSED_DEADLINES, reason)
        return FINE if self._delivered.total else AWAITED


def _watched(counts: Counts) -> tuple[int, ...]:
    admitted = counts.offered - counts.rate_limited
    return admitted, counts.delivered, counts.reused, counts.late, counts.failed
