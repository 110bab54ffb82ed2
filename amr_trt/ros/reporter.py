"""The thread that reports health and passes on the watchdog's orders, whatever the others do."""

import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic, monotonic_ns, sleep

from diagnostic_msgs.msg import DiagnosticArray

from amr_trt.core.health import Health, Order, Part, State
from amr_trt.core.observers import Observers
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.health.monitor import Hangs, Monitor, failure, paused, without_pipeline
from amr_trt.pipeline.health.timing import Clocks, Condition
from amr_trt.pipeline.routes import in_a_gap
from amr_trt.pipeline.startup import Startup
from amr_trt.power.pipelines import Report
from amr_trt.ros import link
from amr_trt.ros.names import reading_topic
from amr_trt.ros.node import ACTIVE, DIAGNOSTICS_PERIOD_S
from amr_trt.ros.orders import Orders
from amr_trt.ros.wiring import StageNodes, Wiring
from amr_trt.sources.timing import Pacer

_REPORT_NS = 3_000_000  # A report, and a camera's jitter.
_GAP_TRIES = 5
_LOADING = Condition(State.STARTING, reason="Loading the models.")


class Reporter:
    def __init__(
        self,
        nodes: StageNodes,
        config: PipelineConfig,
        fault: Callable[[BaseException], None],
        alive: Callable[[float], None],
        expect_watchdog: bool,
    ) -> None:
        """`config` names the cameras and models until a pipeline starts."""
        self._nodes, self._config, self._fault, self._alive = nodes, config, fault, alive
        # Each report, with the message that went out on `health`.
        self.reports: Observers[[Health, DiagnosticArray]] = Observers()
        self._standby = False
        self._error: BaseException | None = None
        self._clocks, self._hangs = Clocks(), Hangs()
        self._orders = Orders(nodes.inference, expect_watchdog)
        self._diagnostics_due_s, self._misses_watchdog = 0.0, False
        self._clock_messages = 0
        self._clock_heard_s: float | None = None
        self._image_topics = self._resolve(config)
        self._publisher = nodes.inference.create_publisher(
            DiagnosticArray, link.HEALTH_TOPIC, link.QOS
        )
        self._sender = f"{nodes.inference.get_fully_qualified_name()}#{uuid.uuid4().hex[:6]}"
        self._lock = threading.Lock()  # A pipeline is not freed while its samples are read.
        self._startup: Startup | None = None
        self._watched: tuple[Wiring, Monitor] | None = None
        self._obeyed, self._runs = Order(), 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="health", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @contextmanager
    def starting(self, config: PipelineConfig) -> Iterator[Startup]:
        self._config, self._startup = config, Startup(self._orders.is_hot)
        self._image_topics = self._resolve(config)
        try:
            yield self._startup
        finally:
            self._startup = None

    def watch(self, wiring: Wiring | None) -> None:
        """Each pipeline, before its first frame, and None once that is about to close."""
        with self._lock:
            self._watched = None
            if wiring:
                scenes = wiring.scenes
                seen = (scenes.sights, [*scenes.lidars.values()]) if scenes else ({}, [])
                self._watched = wiring, Monitor(wiring.pipeline, wiring.feeds, self._clocks, *seen)
                wiring.pipeline.scheduler.obey(self._obeyed)

    def stand_by(self, standby: bool) -> None:
        self._standby = standby

    def fail(self, error: BaseException) -> None:
        """From now on every report names it."""
        self._error = error

    def board(self) -> link.BoardNews | None:
        return self._orders.board()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._orders.close()

    def _resolve(self, config: PipelineConfig) -> tuple[str, ...]:
        topics = []
        for camera in (camera for camera in config.cameras if not camera.source):
            with suppress(RuntimeError, ValueError):  # Configuring says what is wrong with it.
                topics.append(self._nodes.preprocess.resolve_topic_name(reading_topic(camera)))
        return tuple(topics)

    def _run(self) -> None:
        try:
            last, pacer = False, Pacer()
            while not last:  # One more after `close`, so that no one is left believing us well.
                last = self._closed.wait(pacer.wait_s(monotonic(), link.PERIOD_S))
                self.wait_for_a_gap()
                self._alive(self._config.hang_timeout_s)
                with self._lock:
                    self._report()
                for node in self._nodes:
                    if last or self._error:
                        node.bond.end()
                    node.bond.beat()
        except Exception as error:
            if self._nodes.preprocess.context.ok():  # Else the host is shutting ROS down under us.
                self._fault(error)

    def wait_for_a_gap(self) -> None:
        """A report takes about as long as a frame, which would have to share the GIL with it."""
        lanes = watched[0].pipeline.scheduler.lanes if (watched := self._watched) else []
        for _ in range(_GAP_TRIES):
            if in_a_gap(lanes, monotonic_ns(), _REPORT_NS):
                return
            sleep(_REPORT_NS / 1e9)

    def _report(self) -> None:
        for node in self._nodes:  # For a host that keeps a node's clock, and does not ask again.
            node.get_clock()
        clock, clocks = self._nodes.preprocess.get_clock(), self._clocks
        now = clock.now()
        clocks.tick(monotonic(), now.nanoseconds, clock.ros_time_is_active)
        loss = self._orders.poll(clocks.awake_s, self._config.watchdog_timeout_s)
        wiring = self._watched[0] if self._watched else None
        if (order := self._orders.order) != self._obeyed:
            self._obeyed = order
            if wiring:
                wiring.pipeline.scheduler.obey(order)
        idle = "" if wiring and wiring.running else self._why_idle()
        health = Health(self._parts(idle), order, self._standby)
        report = Report(
            health,
            self._sender,
            clock.ros_time_is_active,
            self._clock_silent_s() if clock.ros_time_is_active else 0.0,
            loss,
            self._image_topics,
            sum(map(self._nodes.preprocess.count_publishers, self._image_topics)),
            any(camera.source for camera in self._config.cameras),
        )
        message = link.pack_report(report)
        message.header.stamp = now.to_msg()
        self._publisher.publish(message)
        self.reports.notify(health, message)
        self._diagnose(wiring, health, idle, loss)

    def _diagnose(self, wiring: Wiring | None, health: Health, idle: str, loss: str) -> None:
        """The nodes speak once a period, and at once when a state changes."""
        changed = [node for node in self._nodes if node.notice(health)]
        missed, self._misses_watchdog = self._misses_watchdog, bool(loss)
        if changed or missed != bool(loss) or monotonic() >= self._diagnostics_due_s:
            self._diagnostics_due_s = monotonic() + DIAGNOSTICS_PERIOD_S
            device = wiring.pipeline.backend.describe()["device"] if wiring else None
            for node in self._nodes:
                node.diagnose(health, device, idle, loss if node is self._nodes.inference else "")

    def _clock_silent_s(self) -> float:
        """A paused simulator may repeat its time, and a dead one cannot. So messages count."""
        now_s, messages = self._clocks.awake_s, self._nodes.preprocess.clock_messages
        if messages != self._clock_messages:
            self._clock_messages, self._clock_heard_s = messages, now_s
        return 0.0 if self._clock_heard_s is None else now_s - self._clock_heard_s

    def _parts(self, idle: str) -> tuple[Part, ...]:
        if self._watched:
            wiring, monitor = self._watched
            if self._runs != wiring.runs:  # It may have stopped and started between two ticks.
                self._runs = wiring.runs
                monitor.restart()
            if self._error:
                wiring.pipeline.scheduler.fail(self._error)
            return monitor.parts(idle)
        startup, config = self._startup, self._config
        step = startup.step if startup else None
        if hung := self._hangs.in_startup(step, self._clocks.awake_s, config.hang_timeout_s):
            self._fault(hung)
        if self._error:
            return without_pipeline(config, failure(self._error))
        return without_pipeline(config, _LOADING if startup else paused(idle), step)

    def _why_idle(self) -> str:
        causes = [f"{n.get_name()} is {n.state}" for n in self._nodes if n.state != ACTIVE]
        causes += ["on standby"] * self._standby
        return f"Taking no frames: {', '.join(causes) or 'the nodes are changing state'}."
