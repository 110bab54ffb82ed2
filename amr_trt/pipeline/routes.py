"""The state that scheduling reads: a lane for each model, and a route from each camera into it."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from amr_trt.core.backend import Runner, Slot, Stopwatch
from amr_trt.core.results import Selection
from amr_trt.core.sensor import CameraConfig, Sensor
from amr_trt.core.task import Task
from amr_trt.engines.plans import CachedPlan
from amr_trt.model.description import Model
from amr_trt.pipeline.buffers import SharedFrame
from amr_trt.pipeline.config import ModelConfig
from amr_trt.pipeline.update.state import Updates

_NEVER_NS = 2**63
_MARGIN = 1.15  # On a model's usual time, for its own jitter and the camera's.
_OVERDUE = 0.25  # Of its period: how long a frame that should have come is still expected.
_PATIENCE = 2  # In periods.
_RECHECK_NS = 100_000_000  # A lane that finishes wakes those below it, so this is seldom reached.


@dataclass
class Counts:
    """A frame that was `offered` ends as exactly one of the next six."""

    offered: int = 0
    delivered: int = 0
    reused: int = 0  # Answered from an earlier inference.
    replaced: int = 0
    rate_limited: int = 0
    late: int = 0
    failed: int = 0
    truncated: int = 0  # Delivered, without its weakest candidates.


@dataclass(eq=False)
class Route:
    sensor: Sensor
    min_period_ns: int = 0
    deadline_ns: int = 0
    own_period_ns: int = 0  # As configured. A rung may ask for a longer one.
    index: int = 0  # Among the routes from its camera.
    waiting: SharedFrame | None = None
    admit_from_ns: int = 0
    admitted_ns: int = 0  # After any decoding, which is when the model can start.
    period_ns: float = 0.0  # Between admitted frames, smoothed.
    served_ns: int = 0
    counts: Counts = field(default_factory=Counts)
    complaint: str = ""  # About the last frame that failed.
    latencies_ns: deque[int] = field(default_factory=lambda: deque(maxlen=256))
    # With a stand-in, a frame waits for the last one's result, and so keeps its order.
    held: bool = False

    @classmethod
    def between(cls, sensor: Sensor, model: ModelConfig) -> "Route":
        """Where both set a limit, the stricter holds."""
        camera = sensor.config
        rate_hz = min(filter(None, (camera.max_rate_hz, model.max_rate_hz)), default=0)
        deadline_ms = min(filter(None, (camera.deadline_ms, model.deadline_ms)), default=0)
        return cls(sensor, _period_ns(rate_hz), int(deadline_ms * 1e6), _period_ns(rate_hz))

    @property
    def camera(self) -> CameraConfig:
        return self.sensor.config

    @property
    def paused(self) -> bool:
        return self.min_period_ns == _NEVER_NS

    def limit(self, rate_hz: float, paused: bool) -> None:
        """A pause is a rate of nothing, so that a frame pays for no second check."""
        period_ns = _NEVER_NS if paused else max(self.own_period_ns, _period_ns(rate_hz))
        if period_ns != self.min_period_ns:
            self.min_period_ns, self.admit_from_ns = period_ns, _NEVER_NS if paused else 0

    def admit(self, arrived_ns: int, now_ns: int) -> bool:
        """A frame that jitter made late does not delay the next, so the mean rate is the limit."""
        if self.min_period_ns:
            if arrived_ns < self.admit_from_ns:
                return False
            on_time = arrived_ns - self.admit_from_ns < self.min_period_ns and self.admitted_ns
            self.admit_from_ns = (
                self.admit_from_ns if on_time else arrived_ns
            ) + self.min_period_ns
        if self.admitted_ns:
            self.period_ns = smoothed(self.period_ns, max(now_ns - self.admitted_ns, 1))
        self.admitted_ns = now_ns
        return True

    def is_late(self, shared: SharedFrame, at_ns: float) -> bool:
        return 0 < self.deadline_ns < at_ns - shared.frame.arrived_ns


@dataclass(eq=False, slots=True)
class Variant:
    """One way to run a lane's model, loaded and warm."""

    name: str
    model: Model
    runner: Runner
    stopwatch: Stopwatch
    free: list[Slot]
    plan: CachedPlan | None = None  # The CPU has none.
    warm_up_s: float = 0.0


@dataclass(eq=False, slots=True)
class Flight:
    """A frame keeps the variant that it started with, and that variant's labels of the time."""

    variant: Variant
    task: Task
    route: Route
    shared: SharedFrame
    slot: Slot
    started_ns: int
    narrower: Selection | None = None  # The lane's, if the slot's was widened to find people.


@dataclass(eq=False)
class Lane:
    config: ModelConfig
    variants: dict[str, Variant]  # The first runs unless a rung asks for another.
    variant: Variant  # For the next frame.
    selection: Selection
    routes: list[Route]
    wake: threading.Condition
    updates: Updates = ()  # Those that led to its model.
    notes: list[str] = field(default_factory=list)  # Why it is not what was asked for.
    flying: deque[Flight] = field(default_factory=deque)
    # A thread's ID. One submits at a time, which keeps `flying` in the GPU's order.
    submitting: int | None = None
    service_ns: float = 0.0  # For one frame, without its wait behind another; smoothed.
    finished_ns: int = 0
    held_since_ns: int = 0  # While it makes way.
    above: list["Lane"] = field(default_factory=list)
    below: list["Lane"] = field(default_factory=list)

    @property
    def model(self) -> Model:
        return self.variant.model

    @property
    def runner(self) -> Runner:
        return self.variant.runner

    @property
    def configured(self) -> Variant:
        return next(iter(self.variants.values()))

    @property
    def next_result_ns(self) -> float:
        """How long a frame that started now would take."""
        return self.service_ns * (len(self.flying) + 1)

    @property
    def busy(self) -> bool:
        return bool(self.flying or self.submitting or any(r.waiting for r in self.routes))


def _period_ns(rate_hz: float) -> int:
    return int(min(1e9 / rate_hz, 1e18)) if rate_hz else 0


def smoothed(mean: float, sample: float) -> float:
    """One stall must not mislead the scheduler for long, so a sample counts as twice at most."""
    return mean + (min(sample, 2 * mean) - mean) / 8 if mean else sample


def next_route(routes: Sequence[Route]) -> Route | None:
    """The highest camera first; among equals, the one that has gone unserved the longest."""
    best = None
    for route in routes:
        if (
            route.waiting
            and not route.held
            and (
                best is None
                or (route.camera.priority, best.served_ns) > (best.camera.priority, route.served_ns)
            )
        ):
            best = route
    return best


def in_a_gap(lanes: Sequence[Lane], now_ns: int, needs_ns: int) -> bool:
    """Whether other work, which holds the GIL, is likely to meet no frame."""
    return not any(
        lane.busy or any(abs(r.admitted_ns + r.period_ns - now_ns) < needs_ns for r in lane.routes)
        for lane in lanes
    )


def make_way_ns(lane: Lane, now_ns: int) -> int:
    """How long a model should hold back for those above it; 0 to start now.

    A stream's priority does not stop a kernel that is running, so a large model still slows a
    small one that starts after it. Cameras are regular, so the large one can keep to the gaps.
    """
    if not lane.above:
        return 0
    if any(other.busy for other in lane.above):
        return _RECHECK_NS
    regular = [
        (other, route)
        for other in lane.above
        for route in other.routes
        if route.period_ns and now_ns < route.admitted_ns + route.period_ns * (1 + _OVERDUE)
    ]
    own_ns, needs_ns = lane.service_ns * _MARGIN, lane.next_result_ns * _MARGIN
    if sum((other.service_ns + own_ns) / route.period_ns for other, route in regular) > 0.9:
        return 0  # The gaps are too short for it, and waiting for one would starve it.
    if lane.held_since_ns and all(
        now_ns - lane.held_since_ns > _PATIENCE * route.period_ns for _, route in regular
    ):
        return 0  # Whatever the sums say, no gap has come.
    holds = [
        route.admitted_ns + route.period_ns * (1 + _OVERDUE) - now_ns
        for _, route in regular
        if now_ns + needs_ns > route.admitted_ns + route.period_ns
    ]
    return int(max(holds)) + 1 if holds else 0
