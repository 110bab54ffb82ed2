"""`./dev demo --live`: the real nodes, watchdog and live view, on the tests' simulated robot."""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import rclpy
from nav2_msgs.msg import SpeedLimit
from sensor_msgs.msg import LaserScan
from std_msgs.msg import Bool

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))

from amr_trt.bench.peers import our_nodes, private_namespace, running
from amr_trt.bench.topics import check_alive
from amr_trt.core.errors import UserError
from amr_trt.core.process import keep_freed_memory
from amr_trt.power.sim.tree import Tree
from amr_trt.ros.middleware.start import private_context
from replay.drives import colour_detector
from support.lidars import Lidar
from support.navigators import RADIUS_M, SPEED_MPS
from support.rig import STEP_S
from support.scene_drivers import Drivers
from support.scenes import FLOOR, Camera, Thing, pallet

CAMERAS = {
    "front": Camera(width=320, height=256, frame="front_optical"),
    "rear": Camera("pinhole", 320, 256, (-0.2, 0.0, 1.0), (0.0, 15.0, 180.0), "rear_optical"),
}
LIDAR = Lidar(rings_deg=(0,), xyz_m=(0.0, 0.0, 0.35), columns=360, period_s=0)
SETTINGS = {
    **dict.fromkeys(("track", "detections_3d", "obstacles", "speed_limit", "depth", "lidar"), True),
    **{
        "cameras": [*CAMERAS],
        "backend": "cpu",
        "robot_radius_m": RADIUS_M,
        "lidar_xyz_m": [*LIDAR.xyz_m],
        "timeout_s": 1.0,
    },
}
_APART_M, _WALK_MPS = 14.0, 0.8  # The detector gives one box for each colour, so a view has one.
_NOISE = np.random.default_rng(0).integers(0, 3, (7, 256, 320, 1), np.uint8)
_COLOURS = {"person": (40, 50, 250), "pallet": (250, 70, 40), None: (120, 165, 190)}


class Warehouse:
    """A robot drives down an endless aisle, as fast as it may, and people walk towards it."""

    def __init__(self, node):
        self._drivers = {name: Drivers(node, camera, name) for name, camera in CAMERAS.items()}
        self._lidar = node.create_publisher(LaserScan, "lidar", 1)
        self._x_m, self._steps, self._percent, self._locked = 0.0, 0, 0.0, True
        node.create_subscription(SpeedLimit, "speed_limit", self._hear_limit, 1)
        node.create_subscription(Bool, "motion_lock", self._hear_lock, 1)

    def step(self, covered=(), silent=()):
        """Each argument names the sensors that have that fault. No lidar is ever covered."""
        self._steps += 1
        self._x_m += 0 if self._locked else STEP_S * SPEED_MPS * self._percent / 100
        stamp_ns = time.time_ns()
        if "lidar" not in silent:
            things = self._things(behind=False) + self._things(behind=True)
            self._lidar.publish(LIDAR.render(things, (self._x_m, 0, 0), stamp_ns).message())
        for name in CAMERAS.keys() - {*silent}:
            things = self._things(behind=name == "rear")
            shot = CAMERAS[name].render(things, (self._x_m, 0, 0), stamp_ns)
            picture = _shaded(CAMERAS[name], shot) * (name not in covered)
            self._drivers[name].send(shot, picture + _NOISE[self._steps % len(_NOISE)])

    def _things(self, behind):
        def nearest(x_m):
            return self._x_m + (x_m - self._x_m) % _APART_M - _APART_M * behind

        person_m = nearest(11 - _WALK_MPS * STEP_S * self._steps)
        return [
            Thing(person_m, 1.0, height_m=1.45),
            Thing(person_m, 1.0, width_m=0.22, height_m=0.28, above_m=1.45),
            pallet(nearest(6), -1.3),
            Thing(nearest(9), -0.9, None, 0.4, 0.25, 0.4),  # Only depth shows this box.
            *(Thing(self._x_m, side, None, 1, 3, 60) for side in (-2.6, 2.6)),
        ]

    def _hear_limit(self, message):
        self._percent = message.speed_limit

    def _hear_lock(self, message):
        self._locked = message.data


def _shaded(camera, shot):
    """With tiles and shelves. The detector takes red for a person, and blue for a pallet."""
    colours = [*(_COLOURS[thing.label] for thing in shot.things), (70, 60, 55), (150, 150, 145)]
    depth_m = np.float32(np.minimum(shot.depth_m, 30))
    rays = np.float32(camera.turn.as_matrix() @ camera.rays).reshape(3, *depth_m.shape)
    x, y, z = rays * depth_m + np.float32(camera.position(shot.pose))[:, None, None]
    tiles = (np.int32(x + 30) + np.int32(y + 30)) % 2 * (shot.shown == FLOOR)
    shelves = (np.abs(y) > 2.05) & (shot.shown >= 0) & ((x % 2 < 0.15) | (z % 0.9 < 0.1))
    light = 1 - depth_m / 60 - 0.1 * tiles - 0.4 * shelves
    return np.uint8(np.float32(colours)[shot.shown] * light[..., None])


def demo(port):
    keep_freed_memory()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        namespace = private_namespace()
        os.environ["AMR_TRT_STATE"] = str(folder)
        board = Tree(folder / "board")
        settings = SETTINGS | {"model": colour_detector(folder), "view_port": port}
        nodes = our_nodes(namespace, settings)
        watchdog = ["amr_trt", "watchdog", "--root", str(board.root), "--ros-args"]
        watchdog += ["-r", f"__ns:={namespace}", "--log-level", "error"]
        processes = [stack.enter_context(running(command)) for command in (nodes, watchdog)]
        context = private_context(stack)
        node = rclpy.create_node("robot", namespace=namespace, context=context)
        stack.callback(node.destroy_node)
        executor, world = rclpy.executors.SingleThreadedExecutor(context=context), Warehouse(node)
        executor.add_node(node)
        print(f"Open http://127.0.0.1:{port} in a browser. Ctrl-C ends the demo.")
        print(
            "The robot, its sensors and its board are simulated, and the detector goes by colour."
        )
        print("Once a minute, something covers the rear camera.", flush=True)
        began_s = time.monotonic()
        while True:
            for process in processes:
                check_alive(process)
            now_s = time.monotonic()
            board.show(62 + 6 * math.sin((now_s - began_s) / 30), 12)
            world.step(covered=["rear"] * ((now_s - began_s) % 60 > 52))
            for _ in range(2):
                executor.spin_once(0)
            time.sleep(max(now_s + STEP_S - time.monotonic(), 0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./dev demo --live", description=__doc__)
    parser.add_argument("--live", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, default=8080, help="Of the page. Default: 8080.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            demo(parser.parse_args().port)
    except UserError as error:
        print(f"demo: {error}", file=sys.stderr)
        sys.exit(2)
