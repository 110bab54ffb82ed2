"""What turns a perceiver's outputs into a robot's velocity: Nav2 itself, or a small model of it.

Both take a path in odom, and each step the robot's odometry, the outputs and the brakes.
"""

import math
from contextlib import ExitStack

import numpy as np

from support.rig import STEP_S, driven

RADIUS_M, SPEED_MPS = 0.3, 0.5
_PADDED_M, _CELL_M = RADIUS_M + 0.01, 0.05
_LOOKAHEAD_M, _COLLISION_S, _APPROACH_S, _STALE_S = 0.6, 2.5, 1.2, 0.5
_ACCELERATION = np.array([2.5, 3.2])


class Model(ExitStack):
    """Nav2 under config/nav2_jazzy.yaml: our layer, pure pursuit, the smoother and the monitor.

    test/nav2/test_scenarios.py holds it against the real one.
    """

    def __init__(self, rig, zone=None):
        super().__init__()
        self._rig, self._zone = rig, zone
        self.reached, self._path = False, None
        self._points, self._seen_s = np.zeros((0, 2)), -math.inf
        self._velocity = np.zeros(2)

    def follow(self, path_m):
        corners = np.asarray(path_m, float)
        along = np.r_[0, np.cumsum(np.hypot(*np.diff(corners, axis=0).T))]
        steps = np.linspace(0, along[-1], int(along[-1] / _CELL_M) + 2)
        self._path = np.column_stack([np.interp(steps, along, axis) for axis in corners.T])
        self.reached = False

    def cancel(self):
        self._path = None

    def cells(self):
        """The layer is the newest cloud, less what lies under the robot or outside its window."""
        cells = (np.unique(np.floor(self._points / _CELL_M), axis=0) + 0.5) * _CELL_M
        offsets = cells - self._pose[:2]
        return cells[(np.abs(offsets).max(1) < 1.5) & (np.hypot(*offsets.T) > _PADDED_M)]

    def command(self, pose, outputs, percent, locked, drive_mps=None):
        """`drive_mps` goes past the controller, as a recovery or a docking server does."""
        self._pose = pose
        if outputs and outputs.obstacles:
            self._points = self._rig.in_world(outputs.obstacles.points_m, pose)
            self._seen_s = self._rig.now_s
        if self._zone and self._zone[0] <= pose[0] < self._zone[1]:
            percent = min(percent, self._zone[2])
        wanted = self._pursue(SPEED_MPS * percent / 100) if drive_mps is None else (drive_mps, 0)
        most = _ACCELERATION * STEP_S
        self._velocity += np.clip(wanted - self._velocity, -most, most)
        if locked or self._rig.now_s - self._seen_s > _STALE_S:
            return 0.0, 0.0
        return tuple(self._velocity * self._approach())

    def _pursue(self, speed_mps):
        if self._path is None:
            return 0, 0
        x, y, yaw = self._pose
        apart_m = np.hypot(*(self._path - (x, y)).T)
        if apart_m[-1] < 0.25:
            self.reached, self._path = True, None
            return 0, 0
        nearest = apart_m[:30].argmin()
        self._path, apart_m = self._path[nearest:], apart_m[nearest:]
        carrot = np.argmax(np.append(apart_m[:-1], np.inf) >= _LOOKAHEAD_M)
        dx, dy = self._path[carrot] - (x, y)
        off_rad = (math.atan2(dy, dx) - yaw + np.pi) % (2 * np.pi) - np.pi
        cells = self.cells()
        if abs(off_rad) > 0.785:
            touches = (np.hypot(*(cells - (x, y)).T) < _PADDED_M + _CELL_M).any()
            return 0, 0 if touches else math.copysign(0.8, off_rad)
        curvature = 2 * math.sin(off_rad) / apart_m[carrot]
        speed_mps = min(speed_mps, max(SPEED_MPS * min(1 / (0.9 * abs(curvature) + 1e-9), 1), 0.25))
        pose = self._pose
        for _ in range(int(min(speed_mps * _COLLISION_S, apart_m[carrot]) / _CELL_M) + 1):
            if (np.hypot(*(cells - pose[:2]).T) < _PADDED_M + _CELL_M / 2).any():
                return 0, 0
            pose = driven(pose, _CELL_M / STEP_S, curvature * _CELL_M / STEP_S)
        return speed_mps, speed_mps * curvature

    def _approach(self):
        """The share of the command that the collision monitor leaves."""
        pose = self._pose
        points = self._points[np.hypot(*(self._points - pose[:2]).T) < 1.2]
        for step in range(-1, round(_APPROACH_S / STEP_S) + 1):
            if (np.hypot(*(points - pose[:2]).T) < _PADDED_M).any():
                return max(step, 0) * STEP_S / _APPROACH_S
            pose = driven(pose, *self._velocity)
        return 1.0


class Real(ExitStack):
    """The clouds go out through the nodes' own publishers. `changes` are merged over our files."""

    def __init__(self, rig, zone=None, changes=()):
        from amr_trt.ros.scene.publishers import Publishers
        from support.nav2 import CELL_M, MAP_CORNER_M, Nav2, section

        super().__init__()
        maps = {}
        if zone:
            maps = {"site": np.zeros((400, 400), np.int8), "zones": np.zeros((400, 400), np.int8)}
            first, last = (round((x - MAP_CORNER_M) / CELL_M) for x in zone[:2])
            maps["zones"][:, first:last] = zone[2]
            # It runs by the wall clock, and no step waits for it.
            changes = section("global_costmap", update_frequency=20.0), *changes
        self.nav2 = nav2 = self.enter_context(Nav2(*changes, pose=rig.pose, **maps))
        mount = rig.camera.mount
        nav2.mount(mount.child, mount.translation_m, mount.rotation)
        self._publishers = Publishers(nav2.node, "", rig.config)
        self._moving, rig.stamp_ns = (0.0, 0.0), nav2.now_ns

    @property
    def reached(self):
        return self.nav2.status == "reached"

    def follow(self, path_m):
        self.nav2.follow(path_m)

    def cancel(self):
        if self.nav2.status == "active":
            self.nav2.cancel()
        self.nav2.give_up()

    def cells(self):
        return self.nav2.cells()

    def command(self, pose, outputs, percent, locked, drive_mps=None):
        self.nav2.move(STEP_S, pose, self._moving)
        if outputs:
            self._publishers.publish(outputs)
        if drive_mps is not None:
            self.nav2.drive(drive_mps)
        self.nav2.brake(locked, percent)
        self._moving = self.nav2.command()
        return self._moving
