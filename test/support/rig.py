"""A perceiver behind a rendered camera and a detector that have the faults of real ones."""

from dataclasses import replace

import numpy as np

from amr_trt.core.checks import Checks
from amr_trt.core.frame import Frame
from amr_trt.core.image import Image
from amr_trt.core.results import Detections, Result, Selection
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.events import Calibration, DepthImage, LidarReading, Outputs
from amr_trt.scene.lidars import LidarSetup
from amr_trt.scene.perceiver import CameraSetup, Perceiver
from amr_trt.scene.records import Transform
from amr_trt.sensors.lidar.config import LidarConfig
from support.lidars import Lidar
from support.scenes import BASE, FLAT, KINDS, LABELS, OPTICAL, Camera, Thing

CAMERA = Camera(width=160, height=120)
SCANNER = Lidar((0,), (0.1, 0.0, 0.2), columns=720)
STEP_S = 0.1
LEAST_DEPTH_M, MOST_DEPTH_M = 0.25, 12.0
UNKNOWN_WITHIN_M = 0.2  # The detector knows nobody who is nearer to the camera.


class Rig:
    """Set `things`, `floor`, `pose` and the rest, and call `step`. `odometry` is None for exact.

    `spoil_depth` and `spoil_picture` each take what was rendered, and give what is sent.
    `models` has each detector's labels. `silent` names the detectors and lidars that send nothing.
    """

    def __init__(
        self, seed=0, camera=CAMERA, checks=None, perceiver=None, name="", lidars=(), **settings
    ):
        self.lidars, self.silent, self._was = {each.frame_id: each for each in lidars}, set(), None
        self.models = settings.pop("models", {"": LABELS})
        self.camera, self.name, self.random = camera, name, np.random.default_rng(seed)
        self.config = SceneConfig(**{"obstacles": True, "speed_limit": True, **settings})
        self.setup = CameraSetup(self.config, [*self.models], checks=checks or Checks())
        self.things, self.floor, self.pose, self.pitch_deg = [], FLAT, (0.0, 0.0, 0.0), 0.0
        self.odometry, self.has_odometry, self.stamp_ns = None, True, 10**9
        self.noise, self.missed = 0.004, 0.0
        self.spoil_depth = self.spoil_picture = lambda pixels: pixels
        self.outputs = None
        self.restart(perceiver)

    def restart(self, perceiver=None):
        lidars = {name: LidarSetup(LidarConfig(), self.config) for name in self.lidars}
        self.perceiver = perceiver or Perceiver({self.name: self.setup}, lambda: self.now_s, lidars)
        for sensor in (self.camera, *self.lidars.values()):
            self.perceiver.transforms.add(sensor.mount)
        self.perceiver.observe(Calibration(self.name, self.camera.info))

    @property
    def now_s(self):
        return self.stamp_ns / 1e9

    def step(self, frames=True):
        """A tenth of a second. Without `frames`, the camera is silent."""
        self.stamp_ns += round(STEP_S * 1e9)
        x, y, yaw = map(float, self.odometry or self.pose)
        if self.has_odometry:
            turn = 0.0, 0.0, np.sin(yaw / 2), np.cos(yaw / 2)
            self.perceiver.transforms.add(Transform("odom", BASE, (x, y, 0.0), turn), self.stamp_ns)
        self.all = self.perceiver.observe(*self._sweeps(), *(self.events() if frames else ()))
        self.outputs = next((each for each in self.all[::-1] if isinstance(each, Outputs)), None)
        return self.outputs

    def run(self, seconds, speed_mps=0.0, turn_rad_s=0.0):
        for _ in range(round(seconds / STEP_S)):
            self.pose = driven(self.pose, speed_mps, turn_rad_s)
            self.step()
        return self.outputs

    def events(self):
        shot = self.camera.render(self.things, self.pose, self.stamp_ns, self.floor, self.pitch_deg)
        frame = Frame(
            Image.from_array(self.spoil_picture(self._picture(shot))), self.stamp_ns, OPTICAL
        )
        rows, events = self._rows(shot), []
        for model, labels in (each for each in self.models.items() if each[0] not in self.silent):
            own = [
                [*row[:5], labels.index(k)] for row in rows if (k := KINDS[int(row[5])]) in labels
            ]
            found = Detections(np.float32(own).reshape(-1, 6))
            result = Result(frame, self.name, model, labels, found)
            events.append(self.perceiver.sighting(result, Selection(), self.now_s))
        if self.config.depth:
            depth = shot.depth("32FC1")
            depth.values = np.float32(self.spoil_depth(self._measured(depth.values)))
            events.append(DepthImage(self.name, depth))
        return events

    def marks(self):
        """The last frame's obstacles, as x and y in the world."""
        return self.in_world(self.outputs.obstacles.points_m)

    def in_world(self, cloud, pose=None):
        x, y, _ = (cloud @ self.camera.turn.as_matrix().T + self.camera.xyz_m).T
        at_x, at_y, yaw = pose or self.pose
        cos, sin = np.cos(yaw), np.sin(yaw)
        return np.stack([at_x + cos * x - sin * y, at_y + sin * x + cos * y], -1)

    def marks_at(self, thing, within_m=0.1):
        return int((thing.range_from(*self.marks().T) < within_m).sum())

    def _sweeps(self):
        """Each began a step ago, and people have legs in it."""
        (x, y, yaw), self._was = self._was or self.pose, self.pose
        way_m = np.dot(np.subtract(self.pose[:2], (x, y)), (np.cos(yaw), np.sin(yaw)))
        twist = way_m / STEP_S, (self.pose[2] - yaw) / STEP_S
        for name, lidar in (each for each in self.lidars.items() if each[0] not in self.silent):
            things = [part for thing in self.things for part in _parts(thing)]
            start_ns = self.stamp_ns - round(STEP_S * 1e9)
            yield LidarReading(name, lidar.render(things, (x, y, yaw), start_ns, twist).frame())

    def _picture(self, shot):
        """The floor has stripes, and all else is plain."""
        picture = np.int16(shot.picture) // 2 + 60
        with np.errstate(all="ignore"):
            stripes = (shot.shown == -1) & (shot.depth_m < 4) & (shot.depth_m % 1 < 0.5)
        picture[stripes] += 30
        return np.uint8(picture + self.random.integers(0, 4, (*shot.shown.shape, 1)))

    def _measured(self, depth_m):
        """Noise that grows with the range, speckles of holes, and none out of range."""
        with np.errstate(invalid="ignore"):
            noisy_m = depth_m * (1 + self.noise * depth_m * self.random.normal(size=depth_m.shape))
            lost = (depth_m < LEAST_DEPTH_M) | (depth_m > MOST_DEPTH_M)
        return np.where(lost | (self.random.random(depth_m.shape) < 0.02), np.nan, noisy_m)

    def _rows(self, shot):
        """Boxes shake, and stop up to 3% short of an edge that cuts them."""
        size = np.array([self.camera.width, self.camera.height] * 2)
        lens_m, rows = self.camera.position(self.pose)[:2], []
        for number, (*box, _, label) in shot.detected.items():
            too_near = self.things[number].range_from(*lens_m) < UNKNOWN_WITHIN_M
            if too_near or self.random.random() < self.missed or box[2] - box[0] < 0.04 * size[0]:
                continue
            short = self.random.uniform(0, 0.03, 4) * size * (1, 1, -1, -1)
            at_edge = (np.array(box) <= 0) | (box >= size)
            box = box + np.where(at_edge, short, self.random.normal(0, 0.002, 4) * size)
            rows.append([*box.clip(0, size), self.random.uniform(0.6, 0.9), label])
        return np.float32(rows).reshape(-1, 6)


def _parts(thing):
    """A person's legs swing as they walk."""
    if thing.label != "person":
        return [thing]
    swing_m, hip_m = 0.2 * np.sin(4.5 * (thing.x + thing.y)), thing.height_m / 2
    legs = [Thing(thing.x + s * swing_m, thing.y + s * 0.11, None, 0.13, hip_m) for s in (-1, 1)]
    return [*legs, replace(thing, height_m=hip_m, above_m=hip_m)]


def driven(pose, speed_mps, turn_rad_s):
    x, y, yaw = pose
    middle, way_m = yaw + turn_rad_s * STEP_S / 2, speed_mps * STEP_S
    return x + way_m * np.cos(middle), y + way_m * np.sin(middle), yaw + turn_rad_s * STEP_S
