"""The doctor, beside the real Nav2."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nav2_msgs.msg import SpeedLimit
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Bool

from support.checkout import ROOT
from support.nav2 import RADIUS_M, Nav2, distro, missing, section

pytestmark = pytest.mark.skipif(bool(missing()), reason=missing())

SITE = np.zeros((400, 400), np.int8)
CHECKS = ("Nav2", "commands", "stop", "speed limit", "progress", "costmaps")


def examine(*changes):
    with Nav2(*changes, site=SITE, zones=SITE) as nav2, ThreadPoolExecutor(1) as pool:
        ours, watchdog = nav2.add_node("postprocess"), nav2.add_node("watchdog")
        ours.declare_parameter("robot_radius_m", RADIUS_M)
        ours.create_publisher(PointCloud2, "obstacles", 1)
        watchdog.create_publisher(Bool, "motion_lock", 1)
        watchdog.create_publisher(SpeedLimit, "speed_limit", 1)
        watchdog.create_subscription(SpeedLimit, "speed_limit/zones", lambda limit: None, 1)
        nav2.hand_over()
        command = [sys.executable, "-m", "amr_trt", "doctor", "--json", "--wait", "3"]
        options = {"cwd": ROOT, "env": nav2.environment, "capture_output": True}
        done = pool.submit(subprocess.run, command, **options)
        nav2.until(done.done)
    return [c for c in json.loads(done.result().stdout)["checks"] if c["check"] in CHECKS]


def test_our_files_pass():
    checks = examine()
    assert [check["level"] for check in checks] == ["ok"] * 4, checks


def test_each_silent_mistake_is_named():
    checks = examine(
        section(
            "controller_server",
            FollowPath={"desired_linear_vel": 0.3, "vx_max": 0.3},
            progress_checker={"required_movement_radius": 0.5},
        ),
        section(
            "global_costmap",
            camera_layer={"combination_method": 2},
            speed_filter={"speed_limit_topic": "speed_limit/zones"},
        ),
        section("local_costmap", robot_radius=0.4, camera_layer={"wipe": {"topic": "/clearing"}}),
        section("/**/twist_mux", topics={"navigation": {"topic": "cmd_vel"}}),
    )
    said = " ".join(check["found"] for check in checks)
    chain = "miss the collision monitor" if distro() == "humble" else "writes /cmd_vel_safe"
    expected = chain, "/global_costmap/speed_limit/zones", "0.45 m", "unmapped", "strands", "keeps"
    assert not [words for words in expected if words not in said], said
