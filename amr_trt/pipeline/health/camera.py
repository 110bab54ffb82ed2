"""Whether a camera's frames, or a lidar's sweeps, show the world as it is now."""

from collections.abc import Callable
from typing import Literal

from amr_trt.core.checks import BLANK, LONGEST_LOOP, Inspector, judge_age
from amr_trt.core.frame import Frame
from amr_trt.core.health import Fault, Problem, State
from amr_trt.core.sensor import CameraConfig
from amr_trt.pipeline.health.feed import Tally
from amr_trt.pipeline.health.timing import FINE, Clocks, Condition, Counter
from amr_trt.sensors.lidar.config import LidarConfig

_SAMPLE_EVERY_S = 0.15  # So at every second tick.
_FIRST_FRAME_S = 5.0  # Discovery, or opening a stream, takes longer than a frame.

# The perceiver's word on a sensor: None before the first result, True while it sees, else why not.
Sight = Callable[[], Problem | Literal[True] | None]


class SensorWatch:
    """Made anew whenever the sensor starts. It has a `sight` if its scene measures something."""

    def __init__(
        self, config: CameraConfig | LidarConfig, feed: Tally, clocks: Clocks, sight: Sight | None
    ) -> None:
        self._config, self._feed, self._clocks, self._sight = config, feed, clocks, sight
        self._received, self._malformed, self._backward = (
            Counter(count, clocks.world_s, config.timeout_s)
            for count in (feed.received, feed.malformed, feed.backward)
        )
        self._asked_s = -_SAMPLE_EVERY_S
        self._excused_until_s = self._good_s = self._sampled_s = clocks.world_s
        # Of the last two samples, since one frame can be held up on its way.
        self._stamps: tuple[Problem | None, Problem | None] = None, None
        self._picture: Problem | None = None
        self._picture_from_s = clocks.world_s
        self._inspector = self._new_inspector()
        self._repeated_s: float | None = None
        self._whole_s, self._was_whole = clocks.world_s, False
        for _ in feed.samples():  # They are from before.
            pass

    def judge(self) -> Condition:
        self._observe()
        config, name, received = self._config, self._feed.name, self._received
        stamps = self._stamps[0] and self._stamps[1]
        scene = self._judge_scene()
        if received.still_s > max(config.timeout_s, 0 if received.total else _FIRST_FRAME_S):
            reason = f"No {self._inspector.readings} from {name} for {received.still_s:.1f} s."
            return Condition(State.STALE, Fault.SILENT, reason)
        if picture := self._judge_pictures(scene):
            return Condition(State.FAILED, picture.fault, f"{name}: {picture.reason}")
        malformed = self._malformed.recent
        if malformed and self._clocks.world_s - self._good_s > config.timeout_s:
            return Condition(State.FAILED, Fault.MALFORMED, self._feed.complaint)
        if scene.state is State.STALE and not stamps:
            return scene
        if self._backward.recent and self._clocks.world_s >= self._excused_until_s:
            reason = f"{name}'s stamps go backward. Check its clock, and that it has one publisher."
            return Condition(
                State.STALE if stamps else State.DEGRADED, Fault.BACKWARD_STAMPS, reason
            )
        if stamps:
            return Condition(State.STALE, stamps.fault, f"{name}: {stamps.reason}")
        if malformed and scene is FINE:
            return Condition(State.DEGRADED, Fault.MALFORMED, self._feed.complaint)
        return scene

    def _judge_pictures(self, scene: Condition) -> Problem | None:
        config, picture = self._config, self._picture
        lasted_s = self._sampled_s - self._picture_from_s
        # Depth or a remembered obstacle can explain a blank picture: a docked robot must leave.
        explained = picture and picture.fault in BLANK and self._sight and scene is FINE
        if picture and not explained and lasted_s >= (config.covered_s or config.timeout_s):
            return picture
        if self._repeated_s is not None and self._repeated_s >= config.frozen_s:
            return self._inspector.repeating
        return None

    def _judge_scene(self) -> Condition:
        problem, now_s = self._sight and self._sight(), self._clocks.world_s
        if not isinstance(problem, Problem):
            self._whole_s, self._was_whole = now_s, self._was_whole or problem is not None
            return FINE
        if now_s - self._whole_s > self._config.timeout_s:
            return Condition(State.STALE, problem.fault, problem.reason)
        if self._was_whole:
            return Condition(State.DEGRADED, problem.fault, problem.reason)
        return Condition(State.STARTING, reason=problem.reason)

    def _observe(self) -> None:
        feed, clocks, now_s = self._feed, self._clocks, self._clocks.world_s
        good = self._received.total - self._malformed.total
        self._malformed.update(feed.malformed, now_s)
        self._received.update(feed.received, now_s)
        if self._received.total - self._malformed.total > good:
            self._good_s = now_s
        self._backward.update(feed.backward, now_s)
        if clocks.went_back:  # A bag loops, or the time is set: the stamps only follow it.
            self._excused_until_s = now_s + 2 * self._config.timeout_s
            self._inspector = self._new_inspector()
        for frame in feed.samples():
            self._examine(frame, now_s)
        if not feed.wanted and clocks.awake_s - self._asked_s >= _SAMPLE_EVERY_S:
            # A loop shows sooner in more samples.
            self._asked_s, feed.wanted = clocks.awake_s, 1 + self._inspector.wants_more

    def _examine(self, frame: Frame, now_s: float) -> None:
        checks, clocks = self._config.checks, self._clocks
        # It arrived at some time between two ticks, and gets the benefit of that doubt.
        nearest_ns = min(max(frame.stamp_ns, clocks.stamp_before_ns), clocks.stamp_after_ns)
        stamp = judge_age((nearest_ns - frame.stamp_ns) / 1e9, checks)
        if stamp and not frame.stamp_ns:
            fix = f"Have its driver set them, or set `{checks.prefix}max_age_s` to 0."
            stamp = Problem(Fault.OLD_STAMPS, f"Its stamps are 0. {fix}")
        self._stamps = self._stamps[1], stamp

        if not self._picture:
            self._picture_from_s = now_s
        self._picture, self._repeated_s = self._inspector.inspect(frame, now_s)
        self._sampled_s = now_s

    def _new_inspector(self) -> Inspector:
        feed = self._feed
        return feed.inspector(self._config.checks, 1 if feed.loops else LONGEST_LOOP)
