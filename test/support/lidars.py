"""Lidars in the world of `support.scenes`, whose beams are cast while the robot drives."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation

from amr_trt.core.cdr import CdrWriter
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.memory import Memory
from amr_trt.scene.records import Transform
from amr_trt.scene.sweeps.mounted import MountedLidar
from amr_trt.scene.transforms import TransformBuffer, moved
from amr_trt.sensors.lidar.config import LidarConfig
from amr_trt.sensors.lidar.messages import DATATYPES, LASER_SCAN, POINT_CLOUD
from amr_trt.sensors.lidar.sensor import LidarSensor
from support.scenes import BASE, FLAT, FLOOR, SKY, _meet

VLP16 = tuple(range(-15, 16, 2))
OS64 = tuple(np.linspace(-22.5, 22.5, 64))
XYZ = [(axis, "f4") for axis in "xyz"]
STAMP_NS = 1_714_506_077 * 10**9
# Each driver's fields, and its last field for a time in the sweep. The last two are made up.
DRIVERS = {
    "ouster": ([*XYZ, ("_", "u4"), ("intensity", "f4"), ("t", "u4")], lambda s: s * 1e9),
    "velodyne": ([*XYZ, ("intensity", "f4"), ("ring", "u2"), ("time", "f4")], lambda s: s - 0.1),
    "livox": (
        [*XYZ, ("i", "f4"), ("tag", "u2"), ("timestamp", "f8")],
        lambda s: STAMP_NS + s * 1e9,
    ),
    "hesai": (
        [*XYZ, ("i", "f4"), ("ring", "u2"), ("timestamp", "f8")],
        lambda s: STAMP_NS / 1e9 + s,
    ),
    "odd": (
        [("z", ">f8"), ("i", "u1"), ("x", ">f4"), ("y", ">f8"), ("t", ">i4")],
        lambda s: s * 1e9,
    ),
    "own_clock": ([*XYZ, ("time_stamp", "f8")], lambda s: 5e6 + s * 1e3),
}


def cloud_bytes(points, stamp_ns=0, frame_id="lidar", padding=0):
    """A `PointCloud2` of a structured array, which is rows x columns or flat."""
    points, codes = np.atleast_2d(points), {kind: code for code, kind in DATATYPES.items()}
    writer = CdrWriter().header(stamp_ns, frame_id).numbers("3I", *points.shape, len(points.dtype))
    for name, (kind, offset) in points.dtype.fields.items():
        writer.text(name).numbers("IB", offset, codes[kind.str[1:]]).numbers("I", 1)
    rows = np.pad(np.ascontiguousarray(points).view(np.uint8), ((0, 0), (0, padding)))
    writer.numbers("?", points.dtype[0].str[0] == ">").numbers("II", points.itemsize, rows.shape[1])
    return writer.finish(rows.ravel()) + b"\0"


def as_driver(turn, driver):
    """A `Turn` that began at `STAMP_NS`. Velodyne stamps the end, and gives NaN for no return."""
    (fields, clock), velodyne = DRIVERS[driver], driver == "velodyne"
    points = np.zeros(turn.ranges_m.shape, fields)
    points_m = np.where(np.isinf(turn.ranges_m)[..., None] & velodyne, np.nan, turn.points_m)
    points["x"], points["y"], points["z"] = np.moveaxis(points_m, -1, 0)
    points[fields[-1][0]] = clock(turn.times_s)
    return cloud_bytes(points, STAMP_NS + 10**8 * velodyne, padding=3 * (driver == "odd"))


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
    least_m: float = 0.05  # What is nearer gives no return.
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
        lost = (ranges_m > self.reach_m) | (ranges_m < self.least_m)
        shown[lost], ranges_m[lost] = SKY, np.inf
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
        writer.numbers("2f", lidar.least_m, lidar.reach_m + 1).numbers("I", count)
        return writer.numbers(f"{count}f", *self.ranges_m[0]).numbers("I", 0).finish()

    def frame(self, arrived_ns=0):
        return LidarSensor.read(self.message(), self.type, "/lidar", arrived_ns or self.stamp_ns)


class LidarRig:
    """A `MountedLidar` on a robot. Set `things`, `floor` and `twist`, and call `run`.

    With a camera's `Rig`, it shares that one's memory, TF and clock.
    """

    def __init__(self, lidar=None, config=None, beside=None, **settings):
        self.lidar, self.things, self.floor, self.twist = lidar or Lidar(), [], FLAT, (0, 0)
        self.pose, self.stamp_ns, self.beside = (0.0, 0.0, 0.0), 10**9, beside
        self.transforms = beside.perceiver.transforms if beside else TransformBuffer()
        self.memory = beside.perceiver.scene("").memory if beside else Memory(0.05)
        self.transforms.add(self.lidar.mount)
        scene = SceneConfig(**{"obstacles": True, **settings})
        self.mounted = MountedLidar(config or LidarConfig(), scene, self.transforms, self.memory)

    def run(self, sweeps=1):
        for _ in range(sweeps):
            if self.beside:
                self.beside.step(frames=False)
                self.pose, self.stamp_ns = self.beside.pose, self.beside.stamp_ns
            self.turn = self.lidar.render(
                self.things, self.pose, self.stamp_ns, self.twist, self.floor
            )
            for ms in range(0, 101, 20) if not self.beside else ():
                pose = driven(self.pose, self.twist, ms / 1000)
                self.transforms.add(odometry(pose), self.stamp_ns + ms * 10**6)
            self.filtered, self.obstacles = self.mounted.process(self.turn.frame())
            self.pose, self.stamp_ns = driven(self.pose, self.twist, 0.1), self.stamp_ns + 10**8
        return self

    def in_world(self, points_m):
        return moved(self.filtered.odometry, points_m)

    def marks(self):
        points_m = self.obstacles.points_m @ self.lidar.turn.as_matrix().T + self.lidar.xyz_m
        return self.in_world(points_m)[:, :2]

    def marks_at(self, thing, within_m=0.1):
        return int((thing.range_from(*self.marks().T) < within_m).sum())


def real_clouds(folder):
    """Each cloud under `lidar/` by name: its points with all their fields, and its height."""
    for path in sorted(folder.glob("kitti/velodyne*/*.bin")):
        yield f"{path.parent.name}/{path.stem}", np.fromfile(path, [*XYZ, ("i", "f4")]), 1.73
    for name, height_m in (("vlp16", 0.3), ("vlp32", 0.31)):
        head, _, body = (folder / f"{name}.pcd").read_bytes().partition(b"DATA binary\n")
        said = {key: rest for key, *rest in map(str.split, head.decode().splitlines())}
        fields = zip(said["FIELDS"], said["TYPE"], said["SIZE"], strict=True)
        dtype = [(field, kind.lower() + size) for field, kind, size in fields]
        yield name, np.frombuffer(body, dtype, int(*said["POINTS"])), height_m
