"""The records that a scene fills, free of ROS. `events.Outputs` holds those of one frame."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.errors import FrameError
from amr_trt.core.health import Fault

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
    """One row for each detection, in their order, and then one for each person whom only a lidar
    still sees. Boxes lie along the frame's axes.

    `sources` are `lidar`, `depth`, `ground` or `none`. With `none`, all that is measured is NaN.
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
    names: tuple[str, ...] = ()  # All of the model's labels, in its order.


class Recall(IntEnum):
    """How an obstacle is known."""

    SEEN = 0  # In this frame.
    REMEMBERED = 1
    UNSURE = 2  # Remembered on the word of a box that another precision might not give.


@dataclass(slots=True)
class Obstacles:
    """All three clouds are N x 3. All is clear from the frame's origin to each of `ray_ends_m`.

    `recalls` has a `Recall` for each of `points_m`. `ring_m` lies all round, far away: rays to it
    wipe a costmap's layer, which then holds just these points. A stereo camera's lens may be
    turned and shifted in its frame. Then `offset` takes the clouds there.
    """

    frame_id: str
    points_m: Floats
    recalls: Ints
    ray_ends_m: Floats
    ring_m: Floats
    offset: Floats | None = None

    def in_frame(self, cloud: Floats) -> Floats:
        if self.offset is None:
            return cloud
        return np.asarray(cloud @ self.offset[:3, :3].T + self.offset[:3, 3], cloud.dtype)
