"""The real Nav2 and twist_mux under our files, on a clock that the test drives.

    pytestmark = pytest.mark.skipif(bool(missing()), reason=missing())

    with Nav2() as nav2:
        nav2.follow([(0, 0), (4, 0)])
        while nav2.status != "reached":
            nav2.move(0.1, pose, velocity)  # The clock, TF and odometry.
            nav2.show(marks)                # Or `publish`, or your own nodes on `nav2.context`.
            nav2.brake(locked=False, percent=100)  # Or a real watchdog, in `nav2.environment`.
            velocity = nav2.command()       # Waits until Nav2 has answered all of that.

Each has a ROS domain of its own, since our files' topics are absolute. Nav2's loops run on the wall
clock whatever the time, so they are set fast here, and a step takes a few of their periods. Its
timeouts count simulated time, so a busy machine makes a run longer and trips none of them.
"""

import fcntl
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import rclpy
import yaml
from action_msgs.msg import GoalStatus
from ament_index_python import PackageNotFoundError, get_package_prefix
from geometry_msgs.msg import PolygonStamped, PoseStamped, TransformStamped, Twist
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from nav2_msgs.msg import SpeedLimit
from nav_msgs.msg import OccupancyGrid, Odometry
from nav_msgs.msg import Path as PathMessage
from rclpy.action import ActionClient
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Bool
from tf2_msgs.msg import TFMessage

from amr_trt.ros.scene.messages import stamped
from amr_trt.scene.records import MARK_HEIGHT_M
from amr_trt.sensors.lidar.messages import pack_cloud
from support.checkout import ROOT

BASE_FRAME, BASE_TOPIC = "base_footprint", "/base/cmd_vel"
RADIUS_M, SPEED_MPS, CELL_M = 0.3, 0.5, 0.05
FREE, LETHAL, UNKNOWN = 0, 254, 255
MAP_CORNER_M = -10.0  # The x and y of cell [0, 0] of a `site` or `zones`, whose rows go along y.

_PACKAGES = {
    "controller_server": "nav2_controller",
    "planner_server": "nav2_planner",
    "velocity_smoother": "nav2_velocity_smoother",
    "collision_monitor": "nav2_collision_monitor",
    "twist_mux": "twist_mux",
}
_PLUGINS = ("nav2_regulated_pure_pursuit_controller", "nav2_navfn_planner", "nav2_bringup")
_DOMAINS = range(215, 233)  # Their ports lie above Linux's ephemeral ones. No other test is here.
_PATIENCE_S, _RATE_HZ, _RETRY_NS = 90, 40.0, 500_000_000
_LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
_TURNS = np.linspace(0, 2 * np.pi, 2048, endpoint=False)
_RING_M = 30 * np.c_[np.cos(_TURNS), np.sin(_TURNS)]


def missing(*others):
    """The reason to skip, or nothing. `others` are further packages."""
    try:
        for package in (*_PACKAGES.values(), *_PLUGINS, *others):
            get_package_prefix(package)
        from nav2_msgs.action import FollowPath  # noqa: F401
    except (PackageNotFoundError, OSError):
        return f"needs Nav2 and twist_mux, and {package} is not installed"
    except ImportError:
        return "needs Nav2's own nav2_msgs, and this one has no actions"
    return ""


def _share(package):
    return Path(get_package_prefix(package), "share", package)


def distro():
    """Whose Nav2 is installed."""
    manifest = (_share("nav2_controller") / "package.xml").read_text()
    return "humble" if re.search(r"<version>1\.1\.", manifest) else "jazzy"


def merged(*layers):
    """Later keys win, as when Nav2 is given several files."""
    result = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both else value
    return result


def section(node, **parameters):
    """As a file has it. A costmap's name is its namespace too."""
    content = {node: {"ros__parameters": parameters}}
    return {node: content} if node.endswith("_costmap") else content


def _robot():
    """nav2_bringup's own file, for a round robot with pure pursuit, no lidar and fast loops."""
    body = {"robot_base_frame": BASE_FRAME, "robot_radius": RADIUS_M, "publish_frequency": 0.0}
    pursuit = {
        "plugin": "nav2_regulated_pure_pursuit_controller::RegulatedPurePursuitController",
        "desired_linear_vel": SPEED_MPS,
        "rotate_to_heading_angular_vel": 0.8,
        "max_angular_accel": 3.2 * _RATE_HZ / 10,  # Per period, and odometry comes once a step.
    }
    return merged(
        yaml.safe_load((_share("nav2_bringup") / "params/nav2_params.yaml").read_text()),
        section("controller_server", controller_frequency=_RATE_HZ, FollowPath=pursuit),
        section("local_costmap", update_frequency=_RATE_HZ, **body),
        section("local_costmap", voxel_layer={"enabled": False, "publish_voxel_map": False}),
        section("global_costmap", update_frequency=4.0, **body),
        section(
            "velocity_smoother",
            smoothing_frequency=_RATE_HZ,
            max_velocity=[SPEED_MPS, 0.0, 2.0],
            min_velocity=[-SPEED_MPS, 0.0, -2.0],
        ),
        section("collision_monitor", scan={"enabled": False}),
    )


def _remappings(node):
    """nav2_bringup's, and those that twist_mux.yaml asks for."""
    rules = ["cmd_vel:=cmd_vel_nav"] if node in ("controller_server", "velocity_smoother") else []
    if node == "velocity_smoother" and distro() == "humble":
        rules.append("cmd_vel_smoothed:=cmd_vel")
    if node == "twist_mux":
        rules.append(f"cmd_vel_out:={BASE_TOPIC}")
    if node == "twist_mux" and distro() != "humble":
        rules.append("cmd_vel_dock:=cmd_vel")
    return [word for rule in rules for word in ("-r", rule)]


def _place(position, orientation, pose):
    position.x, position.y = float(pose[0]), float(pose[1])
    orientation.z, orientation.w = math.sin(pose[2] / 2), math.cos(pose[2] / 2)


class Simulation(ExitStack):
    """A robot's base and its clock, in a ROS domain of their own."""

    def __init__(self, pose=(0.0, 0.0, 0.0)):
        super().__init__()
        self.now_ns, self.pose = 10**9, pose
        self.map_to_odom = (0.0, 0.0, 0.0)  # Set it for a jump in localisation.
        self._publishers, self._clients, self._processes = {}, {}, {}

    def __enter__(self):
        try:
            self._join()
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def run(self, *words, **parameters):
        """A command of ours, on this clock. One that already runs is restarted."""
        if old := self._processes.get(words[0]):
            old.terminate()
            old.wait(_PATIENCE_S)
        command = [sys.executable, "-m", "amr_trt", *words, "--ros-args"]
        for key, value in {"use_sim_time": True, **parameters}.items():
            command += ["-p", f"{key}:={json.dumps(value)}"]
        self._spawn(words[0], command)

    def move(self, step_s, pose, velocity=(0.0, 0.0)):
        """`pose` is x, y and yaw in odom, and `velocity` is linear and angular."""
        self.now_ns, self.pose = self.now_ns + round(step_s * 1e9), pose
        links = []
        for parent, child, at in (("map", "odom", self.map_to_odom), ("odom", BASE_FRAME, pose)):
            links.append(stamped(TransformStamped(child_frame_id=child), self.now_ns, parent))
            _place(links[-1].transform.translation, links[-1].transform.rotation, at)
        self.send("/tf", TFMessage(transforms=links))
        odometry = stamped(Odometry(child_frame_id=BASE_FRAME), self.now_ns, "odom")
        _place(odometry.pose.pose.position, odometry.pose.pose.orientation, pose)
        odometry.twist.twist.linear.x, odometry.twist.twist.angular.z = map(float, velocity)
        self.send("/odom", odometry)
        self.send("/clock", Clock(clock=odometry.header.stamp))

    def mount(self, frame_id, xyz_m, quaternion_xyzw):
        """Fixes a camera's frame to the robot."""
        link = stamped(TransformStamped(child_frame_id=frame_id), 0, BASE_FRAME)
        shift, turn = link.transform.translation, link.transform.rotation
        shift.x, shift.y, shift.z = map(float, xyz_m)
        turn.x, turn.y, turn.z, turn.w = map(float, quaternion_xyzw)
        self._publisher("/tf_static", TFMessage, _LATCHED).publish(TFMessage(transforms=[link]))

    def add_node(self, name):
        node = rclpy.create_node(name, context=self.context)
        self.callback(node.destroy_node)
        self.executor.add_node(node)
        return node

    def send(self, topic, message):
        self._publisher(topic, type(message)).publish(message)

    def call(self, service, kind, meanwhile=lambda: None, **fields):
        if service not in self._clients:
            self._clients[service] = self.node.create_client(kind, service)
        self.until(self._clients[service].service_is_ready, meanwhile)
        return self._result(self._clients[service].call_async(kind.Request(**fields)), meanwhile)

    def until(self, condition, meanwhile=lambda: None):
        give_up_s = time.monotonic() + _PATIENCE_S
        while not self.spin(condition, 0.1):
            assert time.monotonic() < give_up_s, self.log
            assert all(each.poll() is None for each in self._processes.values()), self.log
            meanwhile()

    def spin(self, condition, wait_s):
        end_s = time.monotonic() + wait_s
        while not condition() and (left_s := end_s - time.monotonic()) > 0:
            self.executor.spin_once(left_s)
        return condition()

    @property
    def log(self):
        return (self.folder / "log").read_text()[-6000:]

    def _join(self):
        for domain in _DOMAINS:
            path = Path(tempfile.gettempdir(), f"nav2-{domain}.lock")
            lock = self.enter_context(path.open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                assert domain != _DOMAINS[-1], "Every domain has a Nav2. Run fewer at once."
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        ours = {"ROS_DOMAIN_ID": str(domain), "ROS_LOG_DIR": str(self.folder)}
        ours["AMR_TRT_CACHE"] = str(self.folder / "cache")
        self.environment, self.context = os.environ | ours, rclpy.Context()
        quiet = SignalHandlerOptions.NO
        rclpy.init(args=[], context=self.context, domain_id=domain, signal_handler_options=quiet)
        self.callback(self.context.try_shutdown)
        self.executor = SingleThreadedExecutor(context=self.context)
        # The base must not itself read the controller, or the doctor would rightly object.
        self.node, self._probe = self.add_node("base"), self.add_node("_probe")
        (self.folder / "log").touch()
        self.callback(self._stop)

    def _stop(self):
        """A clean end lets DDS remove its shared memory. A loop may wait on our stopped clock."""
        for process in self._processes.values():
            process.terminate()
        give_up_s = time.monotonic() + 3
        for process in self._processes.values():
            try:
                process.wait(max(give_up_s - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _publisher(self, topic, kind, qos=10):
        if topic not in self._publishers:
            self._publishers[topic] = self.node.create_publisher(kind, topic, qos)
        return self._publishers[topic]

    def _result(self, future, meanwhile=lambda: None):
        self.until(future.done, meanwhile)
        return future.result()

    def _start(self):
        """Whatever else runs from the beginning."""

    def _spawn(self, name, command):
        with (self.folder / "log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                command, cwd=ROOT, env=self.environment, stdout=log, stderr=log
            )


class Nav2(Simulation):
    """`site` is a map in CELL_M cells, and adds the planner and the global costmap. `zones` is a
    mask of percentages of the same shape. `changes` are `section`s, merged over our files.
    """

    servers = _PACKAGES

    def __init__(self, *changes, site=None, zones=None, pose=(0.0, 0.0, 0.0)):
        super().__init__(pose)
        self.velocity = (0.0, 0.0)  # The base's last command, which it keeps until the next.
        self.zone_percent = 100.0  # What the speed filter last said to the watchdog.
        self.status, self.failures = "idle", 0  # Then "active", and "reached" or "failed".
        self._site, self._zones, self._changes = site, zones, changes
        self._counts = {}
        self._path, self._goal, self._retry, self._failed_ns = None, None, False, 0

    def publish(self, topic, points_m, frame_id=BASE_FRAME, stamp_ns=None):
        """A cloud of N x 3, on /obstacles, /wipe or /clearing."""
        points = np.asarray(points_m, np.float32).reshape(-1, 3)
        cloud = pack_cloud(points, stamp_ns or self.now_ns, frame_id)
        self._publisher(topic, PointCloud2).publish(cloud)

    def show(self, marks_m=()):
        """As a camera at the robot's centre would, that remembers these x, y in odom."""
        x, y, yaw = self.pose
        turn = [[math.cos(yaw), -math.sin(yaw)], [math.sin(yaw), math.cos(yaw)]]
        marks = (np.reshape(marks_m, (-1, 2)) - (x, y)) @ turn
        for topic, points in (("/obstacles", marks), ("/wipe", _RING_M)):
            self.publish(topic, np.c_[points, np.full(len(points), MARK_HEIGHT_M)])

    def brake(self, locked=False, percent=100.0):
        """As the watchdog does. Unless one of them speaks every 0.5 s, twist_mux locks."""
        lowest = float(min(percent, self.zone_percent))
        self.send("/speed_limit", SpeedLimit(percentage=True, speed_limit=lowest))
        self.send("/motion_lock", Bool(data=bool(locked)))
        if locked:
            self.send("/cmd_vel_stop", Twist())

    def hand_over(self):
        """Leaves the topics of `brake` to a watchdog."""
        for topic in ("/speed_limit", "/motion_lock", "/cmd_vel_stop"):
            self.node.destroy_publisher(self._publishers.pop(topic))

    def drive(self, linear_mps, angular_rps=0.0):
        """As a recovery does, past the controller. Repeat it each step, with no goal active."""
        twist = Twist()
        twist.linear.x, twist.angular.z = float(linear_mps), float(angular_rps)
        self.send("/cmd_vel" if distro() == "humble" else "/cmd_vel_nav", twist)

    def command(self):
        """The base's velocity, once the costmap, the controller and the rest have each had a turn.

        The last two may rightly be silent, so they are not waited for long.
        """
        if self._retry and self.status == "failed" and self.now_ns > self._failed_ns + _RETRY_NS:
            self._send_goal()
        self._drain()
        self.until(self._next("costmap"))
        if self.status == "active":
            self.spin(self._next("controller"), 8 / _RATE_HZ)
        self.spin(self._next("base"), (8 if any(self.velocity) else 2) / _RATE_HZ)
        return self.velocity

    def follow(self, path_m, retry=True):
        """Through these x, y in odom. With `retry`, a goal that fails is sent again from the
        nearest point, as a behaviour tree would, and counted in `failures`.
        """
        corners = np.asarray(path_m, float)
        along = np.r_[0, np.cumsum(np.hypot(*np.diff(corners, axis=0).T))]
        steps = np.linspace(0, along[-1], int(along[-1] / CELL_M) + 2)
        points = np.column_stack([np.interp(steps, along, axis) for axis in corners.T])
        dx, dy = np.gradient(points, axis=0).T
        self._path, self._retry = np.c_[points, np.arctan2(dy, dx)], retry
        self._send_goal()

    def cancel(self):
        self._retry = False
        self._result(self._goal.cancel_goal_async())
        self.until(lambda: self.status != "active")

    def give_up(self):
        """On a goal that has ended."""
        self._retry, self.status = False, "idle"

    def plan(self, goal_m):
        """The planner's x, y in map, from the robot to the goal. Empty if it finds no way."""
        from nav2_msgs.action import ComputePathToPose

        goal = ComputePathToPose.Goal(goal=self._stamped_pose((*goal_m, 0.0), "map"))
        handle = self._result(self._planner.send_goal_async(goal))
        poses = self._result(handle.get_result_async()).result.path.poses
        return np.reshape([(p.pose.position.x, p.pose.position.y) for p in poses], (-1, 2))

    def cells(self, costmap="local", cost=LETHAL):
        """The x, y of the cells with this cost: in odom for "local", and in map for "global"."""
        from nav2_msgs.srv import GetCostmap

        grid = self.call(f"/{costmap}_costmap/get_costmap", GetCostmap).map
        info = grid.metadata
        rows, columns = np.nonzero(np.reshape(grid.data, (info.size_y, info.size_x)) == cost)
        corner = info.origin.position.x, info.origin.position.y
        return (np.c_[columns, rows] + 0.5) * info.resolution + corner

    def _start(self):
        ours = [ROOT / f"config/{name}.yaml" for name in (f"nav2_{distro()}", "twist_mux")]
        layers = [_robot(), *(yaml.safe_load(path.read_text()) for path in ours)]
        if self._zones is not None:
            speed_filter = {"filter_info_topic": "/zones_info"}
            layers += [
                section("global_costmap", filters=["speed_filter"], speed_filter=speed_filter)
            ]
        self.parameters = merged(*layers, *self._changes)
        file = self.folder / "nav2.yaml"
        file.write_text(yaml.safe_dump(self.parameters))
        for node, package in self.servers.items():
            if node != "planner_server" or self._site is not None:
                program = package if node == "docking_server" else node
                command = [Path(get_package_prefix(package), "lib", package, program), "--ros-args"]
                command += ["--params-file", file, "-p", "use_sim_time:=true", *_remappings(node)]
                command += ["-p", "bond_heartbeat_period:=0.0"]  # There is no lifecycle manager.
                self._spawn(node, command)
        self._bring_up()

    def _bring_up(self):
        from nav2_msgs.action import ComputePathToPose, FollowPath

        def tick():
            self.move(0.01, self.pose)
            self.show()
            self.brake()

        self._listen("costmap", PolygonStamped, "/local_costmap/published_footprint")
        self._listen("controller", Twist, "/cmd_vel_nav")
        self._listen("base", Twist, BASE_TOPIC, self._obey)
        self._listen("zones", SpeedLimit, "/speed_limit/zones", self._enter_zone)
        self._controller = ActionClient(self.node, FollowPath, "/follow_path")
        self._planner = ActionClient(self.node, ComputePathToPose, "/compute_path_to_pose")
        self.callback(self._controller.destroy)
        self.callback(self._planner.destroy)
        self._publisher("/clearing", PointCloud2)
        self._publisher("/cmd_vel_stop", Twist)
        self._publish_maps()
        managed = [node for node in self._processes if node != "twist_mux"]
        for node in managed:  # A server that has yet to find its client drops the reply.
            service = f"/{node}/change_state"
            self._clients[service] = self.node.create_client(ChangeState, service)
        self.until(lambda: all(each.service_is_ready() for each in self._clients.values()), tick)
        self.spin(bool, 0.5)
        for step in (Transition.TRANSITION_CONFIGURE, Transition.TRANSITION_ACTIVATE):
            for node in managed:
                service, transition = f"/{node}/change_state", Transition(id=step)
                reply = self.call(service, ChangeState, tick, transition=transition)
                assert reply.success, self.log
        self.until(self._controller.server_is_ready, tick)
        self.until(self._next("costmap"), tick)
        for _ in range(10):  # For the subscriptions that activation made to find us.
            tick()
            self.spin(bool, 0.05)

    def _publish_maps(self):
        for topic, cells in (("/map", self._site), ("/zones", self._zones)):
            if cells is not None:
                grid = stamped(OccupancyGrid(data=cells.astype(int).ravel().tolist()), 0, "map")
                grid.info.resolution, (grid.info.height, grid.info.width) = CELL_M, cells.shape
                grid.info.origin.position.x = grid.info.origin.position.y = MAP_CORNER_M
                self._publisher(topic, OccupancyGrid, _LATCHED).publish(grid)
        if self._zones is not None:
            from nav2_msgs.msg import CostmapFilterInfo

            percentages = CostmapFilterInfo(type=1, filter_mask_topic="/zones", multiplier=1.0)
            self._publisher("/zones_info", CostmapFilterInfo, _LATCHED).publish(percentages)

    def _listen(self, name, kind, topic, callback=lambda message: None):
        def hear(message):
            self._counts[name] += 1
            callback(message)

        self._counts[name] = 0
        node = self.node if topic == BASE_TOPIC else self._probe
        node.create_subscription(kind, topic, hear, 1)

    def _obey(self, twist):
        self.velocity = twist.linear.x, twist.angular.z

    def _enter_zone(self, limit):
        self.zone_percent = limit.speed_limit or 100.0

    def _next(self, name):
        count = self._counts[name]
        return lambda: self._counts[name] > count

    def _drain(self):
        for _ in range(len(self._counts) + 2):
            self.executor.spin_once(0)

    def _stamped_pose(self, pose, frame_id):
        message = stamped(PoseStamped(), 0, frame_id)
        _place(message.pose.position, message.pose.orientation, pose)
        return message

    def _send_goal(self):
        from nav2_msgs.action import FollowPath

        nearest = np.argmin(np.hypot(*(self._path[:-1, :2] - self.pose[:2]).T))
        poses = [self._stamped_pose(pose, "odom") for pose in self._path[nearest:]]
        path = stamped(PathMessage(poses=poses), 0, "odom")
        self._goal = None  # So that the end of a goal that this replaces is not taken for its own.
        goal = self._goal = self._result(
            self._controller.send_goal_async(FollowPath.Goal(path=path))
        )
        assert goal.accepted, self.log
        self.status = "active"
        goal.get_result_async().add_done_callback(
            lambda done: self._end(goal, done.result().status)
        )

    def _end(self, goal, status):
        if goal is self._goal:
            ends = {GoalStatus.STATUS_SUCCEEDED: "reached", GoalStatus.STATUS_CANCELED: "idle"}
            self.status, self._failed_ns = ends.get(status, "failed"), self.now_ns
            self.failures += self.status == "failed"
