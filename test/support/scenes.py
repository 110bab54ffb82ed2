"""Scenes of known geometry, ray-cast through OpenCV's camera models rather than our own.

The world is `odom`, with the floor at z = 0. A robot's pose is x, y and yaw.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from amr_trt.core.frame import Frame
from amr_trt.core.image import Image
from amr_trt.core.results import Detections, Mask, Result
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.depth import Depth
from amr_trt.scene.lens import CameraInfo
from amr_trt.scene.records import Transform
from amr_trt.scene.scene import Scene

LABELS = ("person", "pallet")
KINDS = (*LABELS, "forklift")  # The usual detector does not know the last.
OPTICAL, BASE = "front_optical", "base_footprint"
LENSES = {
    "pinhole": ("plumb_bob", ()),
    "plumb_bob": ("plumb_bob", (-0.25, 0.08, 0.002, -0.001, -0.008)),
    "rational": ("rational_polynomial", (0.5, -0.1, 0.001, 0.001, 0.02, 0.75, -0.05, 0.03)),
    "equidistant": ("equidistant", (-0.03, 0.01, -0.004, 0.001)),
}
FLOOR, SKY = -1, -2
FLAT = ((-1e6, 0), (1e6, 0))


@dataclass(frozen=True)
class Thing:
    """An upright cylinder, or with `length_m` a block along the axes. No `label`, no detection."""

    x: float
    y: float
    label: str | None = "person"
    width_m: float = 0.5
    height_m: float = 1.7
    length_m: float | None = None
    above_m: float = 0.0

    def range_from(self, x, y):
        dx, dy = abs(self.x - x), abs(self.y - y)
        if self.length_m is None:
            return np.hypot(dx, dy) - self.width_m / 2
        return np.hypot(np.maximum(dx - self.length_m / 2, 0), np.maximum(dy - self.width_m / 2, 0))

    def hit(self, origin, rays):
        """How far along each ray it is; infinite for a miss."""
        x, y, z = (origin - (self.x, self.y, self.above_m + self.height_m / 2)).T
        spans = [_slab(z, rays[2], self.height_m)]
        if self.length_m is None:
            a, b = rays[0] ** 2 + rays[1] ** 2, x * rays[0] + y * rays[1]
            root = np.sqrt(b * b - a * (x * x + y * y - self.width_m**2 / 4))
            spans.append(((-b - root) / a, (-b + root) / a))
        else:
            spans += [_slab(x, rays[0], self.length_m), _slab(y, rays[1], self.width_m)]
        enter, leave = np.max([s[0] for s in spans], 0), np.min([s[1] for s in spans], 0)
        return np.where((enter <= leave) & (enter > 0), enter, np.inf)


def pallet(x, y):
    return Thing(x, y, "pallet", width_m=0.8, height_m=0.5, length_m=1.2)


def forklift(x, y):
    return Thing(x, y, "forklift", width_m=1.2, height_m=2.1, length_m=2.0)


def step_down(x, depth_m):
    return (-1e6, 0), (x, 0), (x, -depth_m), (1e6, -depth_m)


def _meet(origin, rays, start, end):
    """How far along each ray it meets a strip of floor that runs along y."""
    (x, z), (dx, dz) = np.subtract(start, origin[..., ::2]).T, np.subtract(end, start)
    turn = rays[0] * dz - rays[2] * dx
    along, share = (x * dz - z * dx) / turn, (x * rays[2] - z * rays[0]) / turn
    return np.where((along > 0) & (share >= 0) & (share <= 1), along, np.inf)


def _slab(start, directions, size):
    a, b = (-size / 2 - start) / directions, (size / 2 - start) / directions
    return np.minimum(a, b), np.maximum(a, b)


@dataclass(frozen=True)
class Camera:
    lens: str = "pinhole"
    width: int = 640
    height: int = 480
    xyz_m: tuple = (0.2, 0.0, 1.0)
    rpy_deg: tuple = (0.0, 15.0, 0.0)
    frame: str = OPTICAL

    @cached_property
    def info(self):
        f, cx, cy = 0.62 * self.width, 0.505 * self.width, 0.49 * self.height
        k, p = (f, 0.0, cx, 0.0, f, cy, 0.0, 0.0, 1.0), (f, 0, cx, 0, 0, f, cy, 0, 0, 0, 1, 0)
        model, d = LENSES[self.lens]
        return CameraInfo(self.width, self.height, k, d, model, tuple(map(float, p)), self.frame)

    @cached_property
    def turn(self):
        optical = Rotation.from_euler("xyz", (-90, 0, -90), degrees=True)
        return Rotation.from_euler("xyz", self.rpy_deg, degrees=True) * optical

    @property
    def mount(self):
        return Transform(BASE, self.frame, self.xyz_m, tuple(self.turn.as_quat().tolist()))

    @cached_property
    def rays(self):
        """3 x pixels, with z = 1."""
        pixels = np.mgrid[: self.height, : self.width][::-1].reshape(2, -1).T[:, None].astype(float)
        pixels, k, d = pixels.copy(), np.reshape(self.info.k, (3, 3)), np.array(self.info.d)
        if self.lens == "equidistant":
            flat = cv2.fisheye.undistortPoints(pixels, k, d)
        else:
            until = (cv2.TERM_CRITERIA_COUNT, 30 if d.size else 1, 0)
            flat = cv2.undistortPointsIter(pixels, k, d if d.size else None, None, None, until)
        return np.vstack([flat[:, 0].T, np.ones(len(flat))])

    def position(self, pose=(0, 0, 0)):
        return np.add(Rotation.from_euler("z", pose[2]).apply(np.array(self.xyz_m)), (*pose[:2], 0))

    def render(self, things, pose=(0, 0, 0), stamp_ns=0, floor=FLAT, pitch_deg=0):
        """`floor` is its profile, as x and z. The robot pitches down without TF's knowledge."""
        origin = self.position(pose)
        body = Rotation.from_euler("ZY", (pose[2], np.radians(pitch_deg)))
        rays = (body * self.turn).as_matrix() @ self.rays
        with np.errstate(all="ignore"):
            depth_m = np.min([_meet(origin, rays, *ends) for ends in pairwise(floor)], 0)
            shown = np.where(np.isfinite(depth_m), FLOOR, SKY)
            for number, thing in enumerate(things):
                along = thing.hit(origin, rays)
                shown[along < depth_m] = number
                depth_m = np.minimum(depth_m, along)
        shape = self.height, self.width
        return Shot(things, shown.reshape(shape), depth_m.reshape(shape), pose, stamp_ns)

    def scene(self, models=("",), **settings):
        """One that knows this camera."""
        scene = Scene(SceneConfig(**settings), models)
        scene.set_camera_info(self.info)
        scene.transforms.add(self.mount)
        return scene


@dataclass
class Shot:
    """`shown` has each pixel's thing, FLOOR or SKY."""

    things: list
    shown: np.ndarray
    depth_m: np.ndarray
    pose: tuple
    stamp_ns: int

    @cached_property
    def detected(self):
        """The box of each labelled thing in view, by its number."""
        boxes = {}
        for number, thing in enumerate(self.things):
            x, y, width, height = cv2.boundingRect((self.shown == number).view(np.uint8))
            if thing.label and min(width, height) > 2:
                boxes[number] = x, y, x + width, y + height, 0.95, KINDS.index(thing.label)
        return boxes

    @property
    def picture(self):
        """BGR: people are red, other things blue, the floor grey and the sky black."""
        colours = [(0, 0, 255) if thing.label == "person" else (255, 0, 0) for thing in self.things]
        return np.uint8([*colours, (0, 0, 0), (128, 128, 128)])[self.shown]

    @property
    def odometry(self):
        x, y, yaw = map(float, self.pose)
        return Transform("odom", BASE, (x, y, 0.0), (0.0, 0.0, np.sin(yaw / 2), np.cos(yaw / 2)))

    def depth(self, encoding="16UC1"):
        near = self.depth_m < 20
        if encoding == "32FC1":
            values = np.float32(np.where(near, self.depth_m, np.nan))
        else:
            values = np.uint16(np.rint(np.where(near, self.depth_m, 0) * 1000))
        return Depth(values, self.stamp_ns, OPTICAL)

    def boxes(self, model=""):
        """What a perfect detector finds."""
        rows = np.float32(list(self.detected.values())).reshape(-1, 6)
        return Result(self._frame(), "", model, LABELS, Detections(rows))

    def floor(self, model=""):
        """What a perfect segmentation model finds."""
        mask = Mask("da", ("background", "drivable"), np.uint8(self.shown == FLOOR))
        return Result(self._frame(), "", model, (), Detections.without_boxes([mask]))

    def through(self, scene, result=None):
        """Gives the scene this moment's depth and odometry, and then the result."""
        result = result or self.boxes()
        scene.transforms.add(self.odometry, self.stamp_ns)
        if scene.config.depth:
            scene.depths.add(self.depth())
        return processed(scene, result, scene.track(result))

    def _frame(self):
        image = Image.from_array(np.zeros(self.shown.shape, np.uint8), "mono8")
        return Frame(image, self.stamp_ns, OPTICAL)


class Costmap:
    """Nav2's obstacle layer in small, for a robot at the origin: rays clear, then points mark."""

    def __init__(self, camera):
        self._camera, self._cells = camera, np.zeros((400, 400), np.uint8)

    def update(self, points_m, ray_ends_m):
        """From clouds in the optical frame. Gives the centres of the marked cells."""
        origin = [int(metres / 0.05 + 200.001) for metres in self._camera.xyz_m[:2]]
        for end in self._index(ray_ends_m):
            cv2.line(self._cells, origin, end, 0)
        for x, y in self._index(points_m):
            self._cells[y, x] = 1
        return (np.argwhere(self._cells.T) - 199.5) * 0.05

    def _index(self, cloud):
        places = cloud @ self._camera.turn.as_matrix().T + self._camera.xyz_m
        assert ((places[:, 2] > 0.05) & (places[:, 2] < 0.5)).all()  # Or Nav2 would drop them.
        return np.int32(places[:, :2] / 0.05 + 200.001).tolist()


def processed(scene, result, ids=None):
    return scene.describe(scene.process(result, ids), ids)
