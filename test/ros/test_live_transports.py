import json
import subprocess
import sys

import numpy as np
from sensor_msgs.msg import PointCloud2

from replay import drives
from support.bags import Entry, make, write_bag
from support.checkout import ROOT
from support.transports import rvl, zstd


def compressed(entry):
    raw = entry.message
    if entry.topic == drives.DEPTH:
        way, format = "compressedDepth", "16UC1; compressedDepth rvl"
        data = rvl(raw.data.view(np.uint16).reshape(raw.height, -1))
    elif entry.topic == drives.IMAGE:
        way = format = "zstd"
        data = zstd(raw.data.reshape(raw.height, raw.width, -1), raw.encoding)
    else:
        return entry
    message = make("sensor_msgs/CompressedImage", header=raw.header, format=format, data=data)
    return Entry(f"{entry.topic}/{way}", entry.logged_ns, message)


def test_the_nodes_find_obstacles_in_zstd_and_rvl(robot, tmp_path):
    stray = Entry("/note", 0, make("std_msgs/String", data=""))
    bag = write_bag(tmp_path / "bag", [stray, *map(compressed, drives.entries(drives.shots(25)))])
    remaps = "-r", "image:=eye/raw/zstd", "-r", "/tf:=tf", "-r", "/tf_static:=tf_static"
    robot.run(
        drives.colour_detector(tmp_path), *remaps, depth=True, obstacles=True, use_sim_time=True
    )
    marks = robot.heard("obstacles", PointCloud2)
    robot.status("postprocess", lambda status: status.values)
    command = [sys.executable, "-m", "amr_trt", "replay", bag, "--live", "--json", "--start", "0.5"]
    command += ["--namespace", robot.namespace, "--image-topic", "eye/raw/zstd"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as player:
        try:
            robot.until(lambda: player.poll() is not None)
        finally:
            player.kill()
        assert (player.returncode, json.load(player.stdout)["sent"]) == (0, 20)
    assert any(cloud.width for cloud in marks), robot.log
    assert robot.node.count_subscribers(f"{robot.namespace}/eye/camera_info")
