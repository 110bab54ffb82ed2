"""What goes into the perceiver, and what comes out of it."""

import math
from dataclasses import dataclass, field

from amr_trt.core.frame import Frame
from amr_trt.core.health import Problem
from amr_trt.core.results import Result
from amr_trt.scene.depth import Depth
from amr_trt.scene.free_space import FloorSamples, FreeSpace
from amr_trt.scene.lens import CameraInfo
from amr_trt.scene.records import Grid, Ints, Objects, Obstacles, Scan, Transform
from amr_trt.scene.sweeps.records import FilteredSweep
from amr_trt.scene.view import View
from amr_trt.sensors.camera.checks import Glance

SampledFloor = tuple[FreeSpace, FloorSamples]
GAP_S = 0.5  # Nav2 minds no shorter gap, as where depth comes at half the image's rate.


@dataclass(slots=True)
class Sighting:
    """A model's result, with all that is needed of its frame, whose pixels may be gone.

    `at_s` is when the frame came, by the perceiver's clock. If `reused_ns` is set, no model ran:
    the tracks of an inference of that age are to stand in.
    """

    result: Result
    at_s: float
    classes: frozenset[int] | None = None  # Those that the model was asked for.
    glance: Glance | None = None
    repeated_s: float | None = None  # For how long the camera has sent only earlier frames.
    age_s: float = 0.0  # From its stamp to its arrival, which a replay does not know.
    reused_ns: int | None = None
    floor: SampledFloor | None = None  # From the GPU, where the masks do not last.


@dataclass(slots=True)
class DepthImage:
    """Or, as text, why a message on the depth topic was none."""

    camera: str
    depth: Depth | str


@dataclass(slots=True)
class LidarReading:
    """One sweep, in a `frame` whose payload lasts. `age_s` is as a sighting's."""

    lidar: str
    frame: Frame
    age_s: float = 0.0


@dataclass(slots=True)
class Calibration:
    camera: str
    info: CameraInfo


@dataclass(slots=True)
class Tracked:
    """A frame's boxes with their IDs. `age_ns` is 0 unless they are predicted."""

    result: Result
    ids: Ints
    age_ns: int


@dataclass(slots=True)
class Outputs:
    """An output is None if it is off, comes from another model, or cannot be trusted.

    `blindness` says why the last befell one. It is among `problems`, of which those with no fault
    are only advice. `level` is a frame of our own, which others need in order to read these.
    """

    stamp_ns: int
    camera: str = ""
    model: str = ""
    scan: Scan | None = None
    grid: Grid | None = None
    objects: Objects | None = None
    obstacles: Obstacles | None = None
    speed_percent: float | None = None
    level: Transform | None = None
    view: View | None = None
    problems: list[Problem] = field(default_factory=list)
    blindness: Problem | None = None
    person_m: float = math.inf  # The range of the person in view who slows the robot most,
    unseen_person_m: float = math.inf  # and of the one who may still be beside it.
    person_label: str = ""  # With `class_ranges_m`, either may be something else than a person.
    unseen_label: str = ""

    def note(self, problem: Problem, blind: bool = True) -> None:
        if blind:
            self.blindness = self.blindness or problem
        if problem not in self.problems:
            self.problems.append(problem)


@dataclass(slots=True)
class LidarOutputs:
    """Of one sweep. With a `blindness`, it has nothing else."""

    stamp_ns: int
    lidar: str
    sweep: FilteredSweep | None = None
    obstacles: Obstacles | None = None
    blindness: Problem | None = None


Event = Sighting | DepthImage | Calibration | LidarReading
Output = Tracked | Outputs | LidarOutputs
