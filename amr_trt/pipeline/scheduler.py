"""Moves frames through the lanes. The newest frame wins, and nothing queues.

The thread that offers a frame starts it if a slot is free, which saves a wake-up. Each lane's own
thread waits for results, and starts the frames that had to wait. One lock guards the state, and is
never held across a copy, the GPU or a callback.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from time import monotonic_ns

from amr_trt.core.backend import Buffer
from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.health import Order
from amr_trt.core.observers import Observers
from amr_trt.core.results import Result, Selection, check_scores
from amr_trt.core.sensor import Sensor, Staging
from amr_trt.core.task import PeopleFinder
from amr_trt.model.description import Model
from amr_trt.pipeline.buffers import BufferPool, SharedFrame
from amr_trt.pipeline.routes import (
    Counts,
    Flight,
    Lane,
    Route,
    Variant,
    make_way_ns,
    next_route,
    smoothed,
)

# It is asked once a frame's turn has come. If it answers the frame itself, the model is not run.
StandIn = Callable[[Frame], bool]


@dataclass
class Listener:
    """Called from the pipeline's threads. After a fault, the pipeline takes no more frames."""

    result: Callable[[Result], None]
    failure: Callable[[Frame, str, str, FrameError], None]  # With the camera and the model.
    fault: Callable[[BaseException], None]


class Scheduler:
    def __init__(
        self,
        lanes: list[Lane],
        lock: threading.Lock,
        pool: BufferPool,
        listener: Listener,
        whole_frames: bool,
    ) -> None:
        """`whole_frames` is for users' own stages, which may read any byte."""
        self.lanes, self.pool, self.listener = lanes, pool, listener
        # After the listener, each of these hears the same as it does.
        self.results: Observers[[Result]] = Observers()
        self.failures: Observers[[Frame, str, str, FrameError]] = Observers()
        self.fault: BaseException | None = None
        self._lock, self._whole_frames = lock, whole_frames
        self._progress = threading.Condition(lock)
        self._accepting = self._closing = False
        self._watchers = 0
        self._precision = ""
        self._search: PeopleFinder | None = None
        self._stagings: dict[str, Staging] = {}
        self._stand_ins: Mapping[Route, StandIn] = {}
        self._by_camera: dict[str, list[tuple[Lane, Route]]] = {}
        for lane in sorted(lanes, key=lambda lane: -lane.config.priority):
            lane.above = [other for other in lanes if other.config.priority > lane.config.priority]
            lane.below = [other for other in lanes if other.config.priority < lane.config.priority]
            for route in lane.routes:
                wanting = self._by_camera.setdefault(route.camera.name, [])
                route.index = len(wanting)
                wanting.append((lane, route))

    def sensor(self, camera: str) -> Sensor:
        return self._by_camera[camera][0][1].sensor

    def turn(self, camera: str, degrees: int) -> None:
        """Gives a camera this `rotation`, from the next frame that is offered."""
        if (sensor := self.sensor(camera)).config.turn_deg != degrees:
            with self._lock:
                sensor.config = replace(sensor.config, rotation=degrees)
                self._stagings.pop(camera, None)

    def accept(self, stand_ins: Mapping[Route, StandIn] | None = None) -> None:
        """Takes frames until `stop`."""
        with self._lock:
            self._stand_ins = stand_ins or {}
            self._accepting = self.fault is None

    def replace(
        self, lane: Lane, variants: dict[str, Variant], selection: Selection
    ) -> list[Variant]:
        """From the next frame to start. Gives the old ones, which may have frames in flight."""
        with self._lock:
            old, before = list(lane.variants.values()), lane.model.input.geometry
            lane.variants, lane.selection = variants, selection
            lane.variant = variants.get(self._precision, lane.configured)
            if lane.model.input.geometry != before:
                self._stagings.clear()
                for route in lane.routes:
                    self._shed(route)  # It is placed for the old model's input.
                self._moved_on(lane)
            return old

    def select(self, lane: Lane, models: Mapping[Variant, Model], selection: Selection) -> None:
        """From the next frame to start. A variant's new model differs only in its prompts."""
        with self._lock:
            lane.selection = selection
            for variant, model in models.items():
                variant.model = model

    def find_people(self, search: PeopleFinder) -> None:
        """Before the first frame. Results then have their `people`, and are otherwise the same."""
        self._search = search

    def wait_for_idle(self, variants: list[Variant]) -> None:
        with self._lock:
            self._wait_until(lambda: all(len(v.free) == len(v.runner.slots) for v in variants))

    def obey(self, order: Order) -> None:
        """A lane's variants take the same placements and selection."""
        with self._lock:
            self._precision = order.precision
            for lane in self.lanes:
                lane.variant = lane.variants.get(order.precision, lane.configured)
            for wanting in self._by_camera.values():
                # A camera keeps its highest models, or no rung would leave the robot its sight.
                pause_below = min(order.pause_below, wanting[0][0].config.priority)
                for lane, route in wanting:
                    route.limit(order.max_rate_hz, paused=lane.config.priority < pause_below)

    def counts(self) -> dict[Route, Counts]:
        """All at one moment."""
        with self._lock:
            return {route: replace(route.counts) for lane in self.lanes for route in lane.routes}

    def skips(self, camera: str, arrived_ns: int) -> bool:
        """Whether rate limits shed a frame, which is then counted, and need not be decoded."""
        with self._lock:
            routes = [route for _, route in self._by_camera[camera]]
            if any(arrived_ns >= route.admit_from_ns for route in routes):
                return False
            for route in routes:
                route.counts.offered += 1
                route.counts.rate_limited += 1
            return True

    def offer(
        self,
        camera: str,
        frame: Frame,
        buffer: Buffer | None = None,
        patient: bool = False,
        keep: bool = False,
    ) -> SharedFrame:
        """The frame, which its sensor has prepared, and any `buffer` that it is in, are now ours.

        A `patient` offer waits for the last frame to start, rather than replacing it. With `keep`,
        the payload lasts until the answer goes to `release`.
        """
        wanting = self._by_camera[camera]
        with self._lock:
            if patient:
                self._wait_until(lambda: not any(route.waiting for _, route in wanting))
            staging = self._stagings.get(camera)
            if staging is None or not staging.fits(frame.payload):
                staging = self._staging(camera, frame)
            shared = SharedFrame(frame, buffer, staging)
            for _, route in wanting if self._accepting else ():
                route.counts.offered += 1
                if not route.admit(frame.arrived_ns, monotonic_ns()):
                    route.counts.rate_limited += 1
                    continue
                if route.waiting:
                    self._shed(route)
                route.waiting = shared
                shared.readers += 1
            if not keep:
                shared.release(self.pool)
        for lane, _ in wanting:
            self._start(lane)
        return shared

    def release(self, shared: SharedFrame) -> None:
        with self._lock:
            shared.release(self.pool)

    def drain(self, camera: str | None = None) -> None:
        """Wait until every frame has its outcome, in all lanes or in those of one camera."""
        lanes = self.lanes if camera is None else [lane for lane, _ in self._by_camera[camera]]
        with self._lock:
            self._wait_until(lambda: not any(lane.busy for lane in lanes))

    def stop(self) -> None:
        """Take no more frames, shed those that wait, and finish those that have started."""
        with self._lock:
            self._refuse()
            # Ctrl-C may have ended this thread's `_start` anywhere, even inside a `notify`.
            for lane in self.lanes:
                if lane.submitting == threading.get_ident():
                    lane.submitting = None
                lane.wake.notify_all()
        self.drain()

    def fail(self, error: BaseException) -> None:
        with self._lock:
            first, self.fault = self.fault is None, self.fault or error
            self._refuse()
        if first:
            self.listener.fault(error)

    def close(self) -> None:
        self.stop()
        with self._lock:
            self._closing, self._stand_ins = True, {}
            for lane in self.lanes:
                lane.above, lane.below = [], []  # Else the lanes would keep each other alive.
                lane.wake.notify_all()

    def serve(self, lane: Lane) -> None:
        """A lane's thread."""
        while True:
            with self._lock:
                while not lane.flying:
                    if self._closing:
                        return
                    hold_ns = None
                    if not lane.submitting and next_route(lane.routes):
                        hold_ns = make_way_ns(lane, monotonic_ns())
                        if not hold_ns:
                            break
                    lane.wake.wait(hold_ns and hold_ns / 1e9)
                flight = lane.flying[0] if lane.flying else None
            if flight:
                self._finish(lane, flight)
            self._start(lane)

    def _start(self, lane: Lane) -> None:
        while flight := self._take(lane):
            slot, started, reused = flight.slot, False, False
            try:
                if flight.route.held and (
                    reused := self._stand_ins[flight.route](flight.shared.frame)
                ):
                    continue
                flight.shared.put_in(slot, flight.route.index, self.pool)
                flight.variant.runner.submit(slot)
                started = True
            except Exception as error:
                self._report(lane, flight, error)
            finally:
                with self._lock:
                    lane.submitting = None
                    if started:
                        lane.flying.append(flight)
                    else:
                        flight.route.counts.reused += reused
                        flight.route.counts.failed += not reused
                        self._retire(lane, flight)
                    lane.wake.notify()

    def _take(self, lane: Lane) -> Flight | None:
        with self._lock:
            variant = lane.variant
            if lane.submitting or len(lane.flying) >= variant.runner.depth:
                return None
            while (route := next_route(lane.routes)) and (shared := route.waiting):
                now_ns = monotonic_ns()
                # Work on a frame that will be late would only make the next one late too.
                late = route.deadline_ns and route.is_late(shared, now_ns + lane.next_result_ns)
                if late and lane.flying:
                    return None  # It is judged again when the lane is free.
                if lane.above and not late and make_way_ns(lane, now_ns):
                    lane.held_since_ns = lane.held_since_ns or now_ns
                    lane.wake.notify()  # Its thread keeps the time.
                    return None
                route.waiting = None
                if not late:
                    route.served_ns, lane.held_since_ns = now_ns, 0
                    lane.submitting = threading.get_ident()
                    route.held = route in self._stand_ins
                    self._tell_watchers()
                    slot = variant.free.pop()
                    slot.selection = lane.selection  # Here, since an update changes both at once.
                    task = variant.model.task
                    flight = Flight(variant, task, route, shared, slot, now_ns)
                    if self._search and not self._search.hindrance(task, lane.selection):
                        flight.narrower = lane.selection
                        slot.selection = self._search.widened(task, lane.selection)
                    return flight
                route.counts.late += 1
                lane.service_ns *= 0.95  # Else one stall could keep every frame from starting.
                shared.release(self.pool)
                self._moved_on(lane)
            return None

    def _finish(self, lane: Lane, flight: Flight) -> None:
        route, frame, counts = flight.route, flight.shared.frame, flight.route.counts
        failed = late = False
        names = route.camera.name, lane.config.name, flight.task.labels
        try:
            found, people = flight.variant.runner.wait(flight.slot), None
            check_scores(found)
            if flight.narrower and self._search:
                found, people = self._search.split(found, flight.task, flight.narrower)
            late = route.is_late(flight.shared, monotonic_ns())
            if not late:
                self.listener.result(result := Result(frame, *names, found, people))
                self.results.notify(result)
        except Exception as error:
            failed = True
            self._report(lane, flight, error)
        now_ns = monotonic_ns()
        with self._lock:
            if failed:
                counts.failed += 1
            elif late:
                counts.late += 1
            else:
                counts.delivered += 1
                counts.truncated += found.truncated
                route.latencies_ns.append(now_ns - frame.arrived_ns)
            took_ns = now_ns - max(flight.started_ns, lane.finished_ns)
            lane.service_ns, lane.finished_ns = smoothed(lane.service_ns, took_ns), now_ns
            lane.flying.popleft()
            self._retire(lane, flight)

    def _report(self, lane: Lane, flight: Flight, error: Exception) -> None:
        if not isinstance(error, FrameError):
            self.fail(error)
            return
        flight.route.complaint = f"No result: {error}"
        failure = flight.shared.frame, flight.route.camera.name, lane.config.name, error
        try:
            self.listener.failure(*failure)
            self.failures.notify(*failure)
        except Exception as listener_error:
            self.fail(listener_error)

    # The rest need the lock held.

    def _staging(self, camera: str, frame: Frame) -> Staging:
        wanting = self._by_camera[camera]
        inputs, sensor = [lane.model.input for lane, _ in wanting], wanting[0][1].sensor
        staging = sensor.staging(frame.payload, inputs, self._whole_frames)
        self._stagings[camera] = staging
        return staging

    def _retire(self, lane: Lane, flight: Flight) -> None:
        flight.shared.release(self.pool)
        flight.variant.free.append(flight.slot)
        flight.route.held = False
        self._moved_on(lane)

    def _moved_on(self, lane: Lane) -> None:
        for other in lane.below:
            other.wake.notify()
        self._tell_watchers()

    def _shed(self, route: Route) -> None:
        if route.waiting:
            route.counts.replaced += 1
            route.waiting.release(self.pool)
            route.waiting = None

    def _refuse(self) -> None:
        self._accepting = False
        for lane in self.lanes:
            for route in lane.routes:
                self._shed(route)
        self._tell_watchers()

    def _tell_watchers(self) -> None:
        if self._watchers:
            self._progress.notify_all()

    def _wait_until(self, done: Callable[[], bool]) -> None:
        self._watchers += 1
        try:
            self._progress.wait_for(done)
        finally:
            self._watchers -= 1
