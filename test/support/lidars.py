"""Lidars in the world of `support.scenes`, whose beams are cast while the robot drives."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation

from amr_trt.core.cdr import CdrWriter
from amr_trt.scene.records import Transform
from amr_trt.sensors.lidar.messages import DATATYPES, LASER_SCAN, POINT_CLOUD
from amr_trt.sensors.lidar.sensor import LidarSensor
from support.scenes import BASE, FLAT, FLOOR, SKY, _meet

VLP16 = tuple(range(-15, 16, 2))
OS64 = tuple(np.linspace(-22.5, 22.5, 64))
XYZ = [(axis, "f4") for axis in "xyz"]


def cloud_bytes(points, stamp_ns=0, frame_id="lidar", padding=0):
    """A `PointCloud2` of a structured array, which is rows x columns or flat."""
    points, codes = np.atleast_2d(points), {kind: code for code, kind in DATATYPES.items()}
    writer = CdrWriter().header(stamp_ns, frame_id).numbers("3I", *points.shape, len(points.dtype))
    for name, (kind, offset) in points.dtype.fields.items():
        writer.text(name).numbers("IB", offset, codes[kind.str[1:]]).numbers("I", 1)
    rows = np.pad(np.ascontiguousarray(points).view(np.uint8), ((0, 0), (0, padding)))
    writer.numbers("?", points.dtype[0].str[0] == ">").numbers("II", points.itemsize, rows.shape[1])
    return writer.finish(rows.ravel()) + b"\0"


def driven(pose, twist, seconds):
    """The pose after so long at `twist`: metres and radians a second."""
    (x, y, yaw), (speed, turning) = pose, twist
    chord = speed * seconds * np.sinc(turning * seconds / 2 / np.pi)
    middle = yaw + turning * seconds / 2
    return x + chord * np.cos(middle), y + chord * np.sin(middle), yaw + turning * seconds


def odometry(pose):
    x, y, yaw = map(float, pose)
    return Transform("odom", BASE, (x, y, 0.0), (0.0, 0.0, np.sin(yaw / 2), np.cos(yaw / 2)))


@dataclass(frozen=True)
class Lidar:
    """With one ring it sends a `LaserScan`, and else a cloud with times, as Ouster's does."""

    rings_deg: tuple = VLP16
    xyz_m: tuple = (0.0, 0.0, 0.5)
    rpy_deg: tuple = (0.0, 0.0, 0.0)
    columns: int = 900
    period_s: float = 0.1
    noise_m: float = 0.005
    reach_m: float = 30.0
    frame_id: str = "lidar"

    @property
    def turn(self):
        return Rotation.from_euler("xyz", self.rpy_deg, degrees=True)

    @property
    def mount(self):
        return Transform(BASE, self.frame_id, self.xyz_m, tuple(self.turn.as_quat().tolist()))

    def render(self, things, pose=(0, 0, 0), stamp_ns=0, twist=(0, 0), floor=FLAT):
        """The sweep starts behind the lidar, at `pose` and `stamp_ns`."""
        shares, up = np.meshgrid(np.arange(self.columns) / self.columns, np.radians(self.rings_deg))
        around, times_s = (2 * shares - 1) * np.pi, shares * self.period_s
        beams = np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)], -1)
        x, y, yaw = driven(pose, twist, times_s.ravel())
        body = Rotation.from_euler("z", yaw[:, None])
        origins = body.apply(np.array(self.xyz_m)) + np.column_stack([x, y, 0 * x])
        rays = body.apply(self.turn.apply(beams.reshape(-1, 3))).T
        with np.errstate(all="ignore"):
            ranges_m = np.min([_meet(origins, rays, *ends) for ends in pairwise(floor)], 0)
            shown = np.full(len(ranges_m), FLOOR)
            for number, thing in enumerate(things):
                along = thing.hit(origins, rays)
                shown[along < ranges_m] = number
                ranges_m = np.minimum(ranges_m, along)
        shown[ranges_m > self.reach_m], ranges_m[ranges_m > self.reach_m] = SKY, np.inf
        ranges_m += np.random.default_rng(abs(stamp_ns)).normal(0, self.noise_m, len(ranges_m))
        return Turn(self, stamp_ns, beams, ranges_m.reshape(up.shape), times_s, shown)


@dataclass
class Turn:
    """Rings x columns. `shown` is flat, and has each beam's thing, FLOOR or SKY."""

    lidar: Lidar
    stamp_ns: int
    beams: np.ndarray
    ranges_m: np.ndarray
    times_s: np.ndarray
    shown: np.ndarray

    @property
    def type(self):
        return LASER_SCAN if len(self.ranges_m) == 1 else POINT_CLOUD

    @property
    def points_m(self):
        return self.beams * np.nan_to_num(self.ranges_m, posinf=0)[..., None]

    def message(self):
        lidar = self.lidar
        if self.type == POINT_CLOUD:
            points = np.zeros(self.ranges_m.shape, [*XYZ, ("t", "u4")])
            points["x"], points["y"], points["z"] = np.moveaxis(self.points_m, -1, 0)
            points["t"] = self.times_s * 1e9
            return cloud_bytes(points, self.stamp_ns, lidar.frame_id)
        step, count = 2 * np.pi / lidar.columns, lidar.columns
        writer = CdrWriter().header(self.stamp_ns, lidar.frame_id)
        writer.numbers("5f", -np.pi, np.pi - step, step, lidar.period_s / count, lidar.period_s)
        writer.numbers("2f", 0.05, lidar.reach_m + 1).numbers("I", count)
        return writer.numbers(f"{count}f", *self.ranges_m[0]).numbers("I", 0).finish()

    def frame(self, arrived_ns=0):
        return LidarSensor.read(self.message(), self.type, "/lidar", arrived_ns or self.stamp_ns)
