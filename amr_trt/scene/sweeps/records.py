"""What the filter makes of a sweep."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from amr_trt.scene.records import Flags, Floats
from amr_trt.sensors.lidar.messages import pack_cloud


@dataclass(frozen=True, eq=False)
class FilteredSweep:
    """The points in the base frame, as that stood at the header's stamp. It owns its memory.

    `rows_m` is N x 4 float32: x, y, z, and the height above the ground there. They are measured
    points in the driver's order, one for each voxel of a cloud and all of a `planar` scan.
    `middle_ns` is when half of the sweep was done, and `origin_m` is the lidar's place.
    `odometry` takes the base frame to the one that stands still, and is None if TF lacks it.
    """

    frame_id: str
    stamp_ns: int
    middle_ns: int
    rows_m: Floats
    least_height_m: float
    origin_m: Floats
    odometry: Floats | None
    planar: bool

    @cached_property
    def ground(self) -> Flags:
        return self.rows_m[:, 3] < np.float32(self.least_height_m)

    @cached_property
    def points_m(self) -> Floats:
        """N x 3, of all that is not ground."""
        return self.rows_m.compress(~self.ground, 0)[:, :3]

    def pack(self) -> bytes:
        """`points_m` as a `sensor_msgs/PointCloud2`."""
        return pack_cloud(self.points_m, self.stamp_ns, self.frame_id)
