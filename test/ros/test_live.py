import json
import subprocess
import sys

import numpy as np
import pytest
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CompressedImage, Image, PointCloud2
from std_srvs.srv import SetBool
from tf2_msgs.msg import TFMessage

from amr_trt.cli.main import main
from replay import drives
from support.bags import PERIOD_NS, START_NS, cut, image_entries, write_bag
from support.checkout import ROOT
from support.models import brightest_channel, tiny_yolox

PICTURES = np.random.default_rng(0).integers(0, 200, (8, 48, 64, 3), np.uint8)
OWN_TF = "-r", "/tf:=tf", "-r", "/tf_static:=tf_static"


def play(robot, bag, *flags, once_started=lambda: None):
    command = [sys.executable, "-m", "amr_trt", "replay", bag, "--live", "--json", *flags]
    command += ["--namespace", robot.namespace]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as player:
        try:
            once_started()
            robot.until(lambda: player.poll() is not None)
        finally:
            player.kill()
        return player.returncode, json.loads(player.stdout.read())


def ns(time):
    return time.sec * 10**9 + time.nanosec


@pytest.mark.parametrize(("kind", "encoding"), [("mcap", "bgr8"), ("ros1", "png")])
def test_the_nodes_answer_a_bag_on_its_own_clock(robot, tmp_path, kind, encoding):
    pictures = PICTURES.copy()
    pictures[3] = 255  # The model gives NaN for this one.
    bag = write_bag(tmp_path / "bag", image_entries(pictures, encoding=encoding), kind)
    robot.run(tiny_yolox(tmp_path), use_sim_time=True)
    heard, clocks = robot.heard(), robot.heard("/clock", Clock)
    robot.status("postprocess", lambda status: status.values)  # The nodes know of us by then.
    assert robot.call(SetBool, "standby", SetBool.Request(data=True)).success

    def resume():
        """The player waits for the nodes, and the bag may be over before it has found us."""
        robot.until(lambda: robot.node.count_publishers("/clock"))
        assert robot.call(SetBool, "standby", SetBool.Request(data=False)).success

    code, report = play(robot, bag, once_started=resume)
    assert (code, report["sent"], report["unreadable"]) == (0, 8, 0)
    assert report["dropped"] == 8 - report["answered"] >= 1
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["max"]
    stamps_ns = {ns(message.header.stamp) for message in heard}
    assert stamps_ns and stamps_ns <= {START_NS + n * PERIOD_NS for n in (0, 1, 2, 4, 5, 6, 7)}
    times_ns = [ns(message.clock) for message in clocks]
    assert times_ns == sorted(times_ns) and START_NS <= times_ns[0] < times_ns[-1]


def test_a_jump_in_time_is_skipped_and_a_cut_bag_fails(robot, tmp_path):
    bag = cut(write_bag(tmp_path / "bag", image_entries(PICTURES, period_ns=10**15)), 0.5)
    robot.run(tiny_yolox(tmp_path), "-r", "image:=eye")
    code, report = play(robot, bag, "--image-topic", "eye")
    assert code == 1 and report["answered"] and "was cut off" in report["cut_off"]


def test_it_plays_what_the_scene_reads_and_finds_the_answers(robot, tmp_path, capfd):
    bag = write_bag(tmp_path / "bag", drives.entries(drives.shots(25)))
    scene = {"depth": True, "obstacles": True, "use_sim_time": True, "models": ["things"]}
    robot.run(drives.colour_detector(tmp_path), *OWN_TF, "-r", "image:=eye/raw", **scene)
    marks, tf = robot.heard("obstacles", PointCloud2), robot.heard("tf", TFMessage)
    robot.status("postprocess", lambda status: status.values)
    code, report = play(robot, bag, "--image-topic", "eye/raw", "--start", "0.5")
    assert (code, report["sent"]) == (0, 20) and tf
    assert any(cloud.width for cloud in marks), robot.log

    robot.node.create_publisher(TFMessage, "tf", 1)  # As a robot that drives would.
    assert play(robot, bag, "--image-topic", "eye/raw")[0] == 0
    assert "the bag's TF stops" in capfd.readouterr().err


def test_a_mask_is_an_answer_and_nodes_in_real_time_get_no_tf(robot, tmp_path, capfd):
    robot.run(brightest_channel(tmp_path), *OWN_TF, floor_model="floor", floor_classes=["green"])
    tf = robot.heard("tf", TFMessage)
    code, report = play(robot, write_bag(tmp_path / "bag", drives.entries(drives.shots(8))))
    assert code == 0 and report["latency_ms"]
    assert not tf and "lack `use_sim_time`" in capfd.readouterr().err


def refused(robot, bag, *flags, meanwhile=lambda: None):
    """The player's last line."""
    command = [sys.executable, "-m", "amr_trt", "replay", bag, "--live", *flags]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as player:
        try:
            meanwhile()
            robot.until(lambda: player.poll() is not None)
        finally:
            player.kill()
        assert player.returncode == 2
        return player.stderr.read().splitlines()[-1]


def test_nodes_with_a_live_camera_get_no_bag(robot, tmp_path):
    bag = write_bag(tmp_path / "bag", image_entries(PICTURES, period_ns=10 * 10**9))
    robot.run(tiny_yolox(tmp_path), cameras=["front", "rear"], use_sim_time=True)
    clocks, heard = robot.heard("/clock", Clock), robot.heard("rear/detections")
    flags = ["--image-topic", f"{robot.namespace}/rear/image"]
    flags += ["--detections-topic", f"{robot.namespace}/rear/detections"]
    for name, kind in ("rear", CompressedImage), ("front", Image):
        camera = robot.camera(f"{name}/image", kind)
        robot.until(camera.get_subscription_count)
        assert f"another node publishes {camera.topic_name}" in refused(robot, bag, *flags)
        robot.node.destroy_publisher(camera)
    assert not clocks and not heard

    def a_camera_starts():
        robot.until(lambda: clocks)
        robot.camera("front/image")

    assert "live camera" in refused(robot, bag, *flags, meanwhile=a_camera_starts)


def test_nodes_that_open_their_own_camera_get_no_bag(robot, tmp_path):
    robot.run(tiny_yolox(tmp_path), source=str(tmp_path / "video0"), autostart=False)
    bag = write_bag(tmp_path / "bag", image_entries(PICTURES))
    assert "live camera as its `source`" in refused(robot, bag, "--namespace", robot.namespace)


def test_it_says_what_is_missing(robot, tmp_path, capsys):
    bag = write_bag(tmp_path / "bag", image_entries(PICTURES))
    for flags, message in [
        (("--namespace", robot.namespace), f"Nothing publishes {robot.namespace}/detections"),
        (("--namespace", "a b"), "a b"),
        (("--image-topic", "1?"), "1?"),
    ]:
        assert main(["replay", str(bag), "--live", "--wait", "0.1", *flags]) == 2
        assert message in capsys.readouterr().err
    assert main(["replay", str(bag), "--live", "--wait", "0.1", "--score", "0.9", *flags]) == 2
    assert "ignores `--score`" in capsys.readouterr().err
