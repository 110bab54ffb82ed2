"""What a scene gives for one frame, free of ROS."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.errors import FrameError
from amr_trt.core.health import Fault, Problem

if TYPE_CHECKING:
    from amr_trt.scene.view import View

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

# Scans and points lie at this height, inside the band that Nav2's collision monitor reads.
MARK_HEIGHT_M = 0.25


class Blindness(FrameError):
    """A frame that cannot be measured, for a cause that has a fault of its own."""

    def __init__(self, fault: Fault, reason: str) -> None:
        super().__init__(reason)
        self.fault = fault


@dataclass(frozen=True)
class Transform:
    """A child's pose in its parent, as TF has it. `rotation` is x, y, z, w."""

    parent: str
    child: str
    translation_m: tuple[float, ...]
    rotation: tuple[float, ...]


@dataclass(slots=True)
class Scan:
    """A range is +inf where all is floor out to `range_max_m`, and NaN where that is unknown."""

    frame_id: str
    angle_min_rad: float
    angle_step_rad: float
    range_min_m: float
    range_max_m: float
    ranges_m: Floats


@dataclass(slots=True)
class Grid:
    """`cells[y, x]` is 0 for floor, 100 for an obstacle's foot, and -1 for unknown."""

    frame_id: str
    resolution_m: float
    origin_m: tuple[float, float, float]
    cells: NDArray[np.int8]


@dataclass(slots=True)
class Objects:
    """One row for each detection, in their order. Boxes lie along the frame's axes.

    `sources` are `depth`, `ground` or `none`. With `none`, all that is measured is NaN.
    `ranges_m` run along the floor, from the camera to the nearest side.
    `velocities_mps` are None without tracks or odometry, and NaN until a track has a history.
    """

    frame_id: str
    labels: list[str]
    scores: Floats
    ids: Ints
    sources: list[str]
    centres_m: Floats
    sizes_m: Floats
    ranges_m: Floats
    velocities_mps: Floats | None


class Recall(IntEnum):
    """How an obstacle is known."""

    SEEN = 0  # In this frame.
    REMEMBERED = 1
    UNSURE = 2  # Remembered on the word of a box that another precision might not give.


@dataclass(slots=True)
class Obstacles:
    """All three clouds are N x 3. All is clear from the frame's origin to each of `ray_ends_m`.

    `recalls` has a `Recall` for each of `points_m`. `ring_m` lies all round, far away: rays to it
    wipe a costmap's layer, which then holds just these points.
    """

    frame_id: str
    points_m: Floats
    recalls: Ints
    ray_ends_m: Floats
    ring_m: Floats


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
    view: "View | None" = None
    problems: list[Problem] = field(default_factory=list)
    blindness: Problem | None = None
    person_m: float = np.inf  # The range of the nearest person in view,
    unseen_person_m: float = np.inf  # and of the nearest who may still be beside the robot.

    def note(self, problem: Problem, blind: bool = True) -> None:
        if blind:
            self.blindness = self.blindness or problem
        if problem not in self.problems:
            self.problems.append(problem)
