"""Whether a camera's frames show the world as it is now."""

import zlib

from amr_trt.frames.frame import Frame
from amr_trt.frames.health import Fault, Problem, State
from amr_trt.pipeline.config import CameraConfig
from amr_trt.pipeline.health.feed import Feed
from amr_trt.pipeline.health.pixels import brightness, is_clipped, is_covered
from amr_trt.pipeline.health.timing import Clocks, Counter
from amr_trt.pipeline.health.verdict import FINE, Verdict

_SAMPLE_EVERY_S = 0.15  # So at every second tick.
_FIRST_FRAME_S = 5.0  # Discovery, or opening a stream, takes longer than a frame.
_OLD = Problem(Fault.OLD_STAMPS, "Its stamps are older than `max_age_s`.")
_REPEATS = Problem(
    Fault.FROZEN, "Its frames repeat. For a simulator without noise, set `frozen_s` to 0."
)


class CameraWatch:
    """Made anew whenever the camera starts."""

    def __init__(self, config: CameraConfig, feed: Feed, clocks: Clocks) -> None:
        self._config, self._feed, self._clocks = config, feed, clocks
        self._received, self._malformed, self._backward = (
            Counter(count, clocks.world_s, config.timeout_s)
            for count in (feed.received, feed.malformed, feed.backward)
        )
        self._asked_s = -_SAMPLE_EVERY_S
        self._excused_until_s = clocks.world_s
        self._ages_s = (0.0, 0.0)  # Two, since one frame can be held up on its way.
        self._grid, self._checksum = b"", -1
        self._same_from_s = self._dark_from_s = self._good_s = clocks.world_s
        self._repeats = self._frozen = self._covered = self._dark = self._unstamped = False
        self._whole_s, self._was_whole = clocks.world_s, False
        for _ in feed.samples():  # They are from before.
            pass

    def judge(self) -> Verdict:
        self._observe()
        config, name, received = self._config, self._feed.name, self._received
        old = 0 < config.max_age_s < min(self._ages_s)
        # Repeats are no alarm yet, but they must not clear anything meanwhile.
        self._feed.doubt = _OLD if old else _REPEATS if self._repeats else None
        scene = self._judge_scene()
        if received.still_s > max(config.timeout_s, 0 if received.total else _FIRST_FRAME_S):
            reason = f"No frames from {name} for {received.still_s:.1f} s."
            return Verdict(State.STALE, Fault.SILENT, reason)
        if self._covered:
            reason = f"{name} shows only black. Uncover its lens, or light the scene."
            return Verdict(State.FAILED, Fault.COVERED, reason)
        if self._frozen:
            reason = f"{name} sends the same bytes again and again. Restart the camera."
            return Verdict(State.FAILED, Fault.FROZEN, reason)
        malformed = self._malformed.recent
        if malformed and self._clocks.world_s - self._good_s > config.timeout_s:
            return Verdict(State.FAILED, Fault.MALFORMED, self._feed.complaint)
        if scene.state is State.STALE and not old:
            return scene
        if self._backward.recent and self._clocks.world_s >= self._excused_until_s:
            reason = f"{name}'s stamps go backward. Check its clock, and that it has one publisher."
            return Verdict(State.STALE if old else State.DEGRADED, Fault.BACKWARD_STAMPS, reason)
        if old:
            reason = (
                f"{name}'s stamps are {self._ages_s[1]:.1f} s old. Check its delay and its clock, "
                "`use_sim_time`, and `max_age_s`."
            )
            if self._unstamped:
                reason = (
                    f"{name}'s stamps are 0. Have its driver set them, or set `max_age_s` to 0."
                )
            return Verdict(State.STALE, Fault.OLD_STAMPS, reason)
        if malformed and scene is FINE:
            return Verdict(State.DEGRADED, Fault.MALFORMED, self._feed.complaint)
        return scene

    def _judge_scene(self) -> Verdict:
        problem, now_s = self._feed.scene and self._feed.scene(), self._clocks.world_s
        if not isinstance(problem, Problem):
            self._whole_s, self._was_whole = now_s, self._was_whole or problem is not None
            return FINE
        if now_s - self._whole_s > self._config.timeout_s:
            return Verdict(State.STALE, problem.fault, problem.reason)
        if self._was_whole:
            return Verdict(State.DEGRADED, problem.fault, problem.reason)
        return Verdict(State.STARTING, reason=problem.reason)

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
        for frame in feed.samples():
            self._examine(frame, now_s)
        if not feed.wanted and clocks.awake_s - self._asked_s >= _SAMPLE_EVERY_S:
            # Samples of a short loop can all be alike, where two frames in a row are not.
            self._asked_s, feed.wanted = clocks.awake_s, 1 if self._checksum < 0 else 2

    def _examine(self, frame: Frame, now_s: float) -> None:
        config, image = self._config, frame.image
        self._ages_s = self._ages_s[1], (self._clocks.stamp_before_ns - frame.stamp_ns) / 1e9
        self._unstamped = frame.stamp_ns == 0
        grid = brightness(image)

        was_dark, self._dark = self._dark, is_covered(grid, image.layout)
        if not was_dark:
            self._dark_from_s = now_s
        self._covered = self._dark and 0 < config.covered_s <= now_s - self._dark_from_s

        # Only where the grid repeats is it worth reading every byte, which frees the GIL.
        grid_before, self._grid = self._grid, grid.tobytes()
        alike = config.frozen_s and self._grid == grid_before and not is_clipped(grid, image.layout)
        before, self._checksum = self._checksum, zlib.crc32(image.data.data) if alike else -1
        if not alike or before not in (-1, self._checksum):
            self._same_from_s = now_s
        self._repeats = before == self._checksum != -1 and not (self._dark and config.covered_s)
        self._frozen = self._repeats and now_s - self._same_from_s >= config.frozen_s
