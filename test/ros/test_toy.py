"""A task and a sensor that the package has never heard of, in the nodes."""

import pytest
from geometry_msgs.msg import PointStamped
from mcap.reader import make_reader
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image, LaserScan
from std_srvs.srv import Trigger

from support.models import sonar_model
from support.toy import SCAN


def test_scans_go_in_and_its_own_messages_come_out(robot, tmp_path):
    robot.run(sonar_model(tmp_path), topic="sonar", max_age_s=0.0, frozen_s=0.5)
    sonar, overlays = robot.camera("sonar", LaserScan), robot.heard("overlay", Image)
    robot.heard("nearest", PointStamped)
    scan = LaserScan(ranges=[5.0] * 9 + [1.0] + [5.0] * 6)
    point = robot.ask(sonar, scan, "nearest").point
    assert (point.x, point.y) == pytest.approx((0.75, 9))
    robot.until(lambda: overlays, lambda: sonar.publish(scan), 0.1)
    assert list(overlays[0].data[3 * 4 * 9 :][:3]) == [0, 0, 255]
    robot.until(lambda: "sends the same frames" in robot.log, lambda: sonar.publish(scan), 0.1)
    robot.until(
        lambda: "has 3 ranges" in robot.log, lambda: sonar.publish(LaserScan(ranges=[1.0] * 3)), 0.1
    )


def test_an_incident_holds_its_scans_and_its_messages_under_their_own_types(robot, tmp_path):
    folder = str(tmp_path / "incidents")
    robot.run(sonar_model(tmp_path), topic="sonar", max_age_s=0.0, incident_folder=folder)
    robot.heard("nearest", PointStamped)
    scan = LaserScan(ranges=[5.0] * 9 + [1.0] + [5.0] * 6)
    sonar = robot.camera("sonar", LaserScan)
    robot.ask(sonar, scan, "nearest")
    point = robot.ask(sonar, scan, "nearest")
    answer = robot.call(Trigger, "save_incident", Trigger.Request())
    assert answer.success, answer.message
    saved = {}
    with open(answer.message, "rb") as file:
        for schema, channel, message in make_reader(file).iter_messages():
            saved[channel.topic.rpartition("/")[2], schema.name] = message.data
    assert deserialize_message(saved["sonar", SCAN], LaserScan) == scan
    nearest = saved["nearest", "geometry_msgs/msg/PointStamped"]
    assert deserialize_message(nearest, PointStamped) == point
