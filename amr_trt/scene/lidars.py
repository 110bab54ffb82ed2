"""The perceiver's lidars. A sweep waits for odometry, is judged and filtered, and ranges boxes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from amr_trt.core.checks import LONGEST_LOOP, judge_age
from amr_trt.core.errors import FrameError
from amr_trt.core.health import Fault, Problem
from amr_trt.core.kernels import KernelJob
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.depth import WAIT_NS
from amr_trt.scene.events import LidarOutputs, LidarReading
from amr_trt.scene.fusion import Returns
from amr_trt.scene.memory import Memory
from amr_trt.scene.odometer import flattened, jumped
from amr_trt.scene.records import Blindness, Floats
from amr_trt.scene.sweeps.records import FilteredSweep
from amr_trt.scene.transforms import TransformBuffer, moved
from amr_trt.scene.view import View
from amr_trt.scene.waiting import Backlog
from amr_trt.sensors.lidar.config import LidarConfig
from amr_trt.sensors.lidar.sensor import SWEEPS_REPEAT, SweepInspector

_KEEP_NS, _MOST_KEPT = 10**9, 48  # For a slow model's results.
_SAME_NS = 20 * 10**6
_BOXED_IN = Problem(
    Fault.COVERED,
    "All its returns are from within the robot's outline, or out of range. Uncover it, and check "
    "`footprint`, `robot_radius_m`, `lidar_nearest_m` and `lidar_farthest_m`.",
)


@dataclass(frozen=True)
class LidarSetup:
    """`scene` gives the frames, the robot's outline and heights, and whether it marks obstacles."""

    lidar: LidarConfig
    scene: SceneConfig


def lidar_setups(
    lidars: Iterable[LidarConfig], scenes: Sequence[SceneConfig]
) -> dict[str, LidarSetup]:
    """Each goes by the first camera that marks obstacles, so that they share a memory."""
    scene = min(scenes, key=lambda each: not each.obstacles)
    return {lidar.name: LidarSetup(lidar, scene) for lidar in lidars}


class _LidarState:
    def __init__(self, setup: LidarSetup, transforms: TransformBuffer, memory: Memory) -> None:
        from amr_trt.scene.sweeps.mounted import MountedLidar  # A robot with none does without.

        self.checks, self.odometer = setup.lidar.checks, memory.odometer
        self.mounted = MountedLidar(setup.lidar, setup.scene, transforms, memory)
        self.inspector = SweepInspector(self.checks, LONGEST_LOOP)
        self.backlog: Backlog[LidarReading] = Backlog()
        self.recent: list[FilteredSweep] = []
        self.fresh_m = 0.0  # The odometer at the last sweep that was new.
        self.hopeless = False  # A result has waited in vain, and no good sweep has come since.

    def ready(self, now_s: float) -> LidarReading | None:
        return self.backlog.take(now_s, lambda reading: self.mounted.awaits(reading.frame))

    def measure(self, reading: LidarReading, now_s: float) -> LidarOutputs:
        outputs = LidarOutputs(reading.frame.stamp_ns, reading.lidar)
        problem, repeated_s = self.inspector.inspect(reading.frame, now_s)
        problem = judge_age(reading.age_s, self.checks) or problem
        if not problem and self.odometer.shows_frozen(repeated_s, self.checks, self.fresh_m):
            problem = SWEEPS_REPEAT
        if not problem:
            try:
                sweep, outputs.obstacles = self.mounted.process(reading.frame, bool(repeated_s))
            except FrameError as error:
                fault = error.fault if isinstance(error, Blindness) else Fault.NO_SCENE
                problem = Problem(fault, str(error))
            else:
                problem = _BOXED_IN if self.checks.covered_s and not len(sweep.rows_m) else None
            if problem:
                outputs.obstacles = None
            else:
                outputs.sweep = sweep
                self.recent = [
                    *(old for old in self.recent if 0 < sweep.stamp_ns - old.stamp_ns <= _KEEP_NS),
                    sweep,
                ][-_MOST_KEPT:]
        if repeated_s is None:
            self.fresh_m = self.odometer.driven_m
        self.backlog.note(problem, now_s)
        self.hopeless, outputs.blindness = bool(problem), problem
        return outputs

    def awaits(self, stamp_ns: int, tolerance_ns: int) -> bool:
        """Whether the next sweep is due, and should suit that stamp better."""
        if self.hopeless or not self.recent:
            return not self.hopeless
        behind_ns = stamp_ns - self.recent[-1].middle_ns
        if len(self.recent) == 1:
            return behind_ns > _SAME_NS
        period_ns = self.recent[-1].stamp_ns - self.recent[-2].stamp_ns
        due_ns = max(min(0.75 * period_ns, tolerance_ns), _SAME_NS)
        return due_ns < behind_ns < max(WAIT_NS + tolerance_ns, 1.5 * period_ns)


class Lidars:
    """`memory_for` gives the memory that goes with a scene's settings."""

    def __init__(
        self,
        setups: Mapping[str, LidarSetup],
        transforms: TransformBuffer,
        memory_for: Callable[[SceneConfig], Memory],
    ) -> None:
        self._transforms = transforms
        self._all = {
            name: _LidarState(setup, transforms, memory_for(setup.scene))
            for name, setup in setups.items()
        }

    def use_gpu(self, new_job: Callable[[], KernelJob | None]) -> None:
        for lidar in self._all.values():
            lidar.mounted.use_gpu(new_job)

    def add(self, reading: LidarReading, now_s: float) -> None:
        self._all[reading.lidar].backlog.add(reading, now_s)

    def measure(self, now_s: float) -> list[LidarOutputs]:
        """Each lidar's newest sweep that is ready."""
        lidars = self._all.values()
        return [each.measure(reading, now_s) for each in lidars if (reading := each.ready(now_s))]

    @property
    def waits(self) -> bool:
        return any(lidar.backlog.waiting for lidar in self._all.values())

    def pause(self) -> None:
        for lidar in self._all.values():
            lidar.backlog.clear()
            lidar.recent, lidar.hopeless = [], False

    def sight(self, name: str, now_s: float) -> Problem | Literal[True] | None:
        return self._all[name].backlog.sight(now_s)

    def awaits(self, config: SceneConfig, stamp_ns: int) -> bool:
        tolerance_ns = round(config.lidar_tolerance_ms * 1e6)
        return any(lidar.awaits(stamp_ns, tolerance_ns) for lidar in self._all.values())

    def returns(self, view: View, stamp_ns: int) -> Returns | None:
        """From each lidar's sweep that is nearest in time. None if none is near enough."""
        clouds, times_ns = [], []
        for lidar in self._all.values():
            sweep = min(lidar.recent, key=lambda s: abs(s.middle_ns - stamp_ns), default=None)
            if not sweep or abs(sweep.middle_ns - stamp_ns) > view.config.lidar_tolerance_ms * 1e6:
                lidar.hopeless = True
            elif (pose := sweep_to_level(self._transforms, view, sweep, stamp_ns)) is not None:
                clouds.append(moved(pose, sweep.points_m))
                times_ns.append(sweep.middle_ns)
        return Returns(np.concatenate(clouds), max(times_ns)) if clouds else None


def sweep_to_level(
    transforms: TransformBuffer, view: View, sweep: FilteredSweep, stamp_ns: int
) -> Floats | None:
    """From a sweep's frame to a camera's level frame, as that stood at the stamp."""
    if (motion := _motion(transforms, view.config, sweep, stamp_ns)) is None:
        return None
    return np.linalg.solve(view.base_from_level, motion).astype(np.float32)


def _motion(
    transforms: TransformBuffer, config: SceneConfig, sweep: FilteredSweep, stamp_ns: int
) -> Floats | None:
    """From the sweep's frame to the base frame at that stamp. With no odometry, the robot is
    taken to stand. None if odometry jumped between the two, or their frames are not joined."""
    lookup, frames = transforms.lookup, (config.odom_frame, config.base_frame)
    try:
        joint = lookup(config.base_frame, sweep.frame_id, sweep.stamp_ns, True)
    except FrameError:
        return None
    with suppress(FrameError):
        if config.odom_frame:
            then, now = (lookup(*frames, ns) for ns in (sweep.stamp_ns, stamp_ns))
            if jumped(flattened(then), flattened(now), abs(stamp_ns - sweep.stamp_ns) / 1e9):
                return None
            return np.linalg.solve(now, then @ joint)
    return joint
