"""Each test here fails if a new rclpy changes something below its public API that we rely on.

`test_take.py` does the same for rcl's structs, and `test_dead_ports.py`, `test_transport.py` and
`test_watchdog_transport.py` for DDS.
"""

import gc
import os
import threading
import time
import weakref
from contextlib import closing

import numpy as np
import rclpy
from rclpy.parameter import Parameter
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from std_msgs.msg import String

from amr_trt.ros.middleware.inbox import Inbox, Waiter
from amr_trt.ros.middleware.lifecycle import given_parameters
from amr_trt.ros.middleware.subscription import SensorSubscription
from amr_trt.ros.middleware.transport import in_use
from amr_trt.sensors.camera.sensor import CameraSensor
from support.robot import PATIENCE_S


def linked(robot, topic="words"):
    inbox = robot.enter_context(closing(Inbox(robot.node, String, topic, QoSProfile(depth=5))))
    publisher = robot.camera(topic, String, 5)
    robot.until(publisher.get_subscription_count)
    return publisher, inbox


def test_an_inbox_keeps_its_messages_from_the_executor_with_their_times(robot):
    (publisher, inbox), taken = linked(robot), []
    assert inbox.topic == f"{robot.namespace}/words" and inbox.take() == []
    before_ns = time.time_ns()
    for word in "one", "two":
        publisher.publish(String(data=word))
    robot.spin(0.1)
    after_ns = time.time_ns()  # A time that is missing would be replaced by a later one.
    robot.until(lambda: taken.extend(inbox.take()) or len(taken) == 2)
    assert [message.data for message, _ in taken] == ["one", "two"]
    assert all(before_ns <= sent_ns < after_ns for _, sent_ns in taken)


def test_an_inbox_gives_bytes_and_the_publishers_count(robot):
    publisher, inbox = linked(robot)
    assert inbox.take_bytes() is None
    for word in "one", "two":
        publisher.publish(String(data=word))
    first, second = (robot.until(inbox.take_bytes) for _ in range(2))
    assert deserialize_message(second.message, String).data == "two"
    if in_use().fast_dds and os.environ.get("ROS_DISTRO") != "humble":
        assert second.sequence == first.sequence + 1


def test_an_inbox_has_its_qos_and_leaves_the_graph_when_closed(robot):
    qos = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
    inbox, ends = (
        Inbox(robot.node, String, "words", qos),
        robot.node.get_subscriptions_info_by_topic,
    )
    (end,) = robot.until(lambda: ends(inbox.topic))
    assert end.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT
    inbox.close()
    robot.until(lambda: not ends(inbox.topic))


def test_a_waiter_lets_other_threads_run_and_wakes_for_any_inbox(robot):
    (_, silent), (publisher, inbox) = linked(robot, "silent"), linked(robot)
    waiter = robot.enter_context(closing(Waiter(robot.node, 2)))
    waiter.wait([silent, inbox], -1)  # This must not be for ever.
    sender = threading.Timer(0.2, publisher.publish, [String(data="late")])
    sender.start()
    waiter.wait([silent, inbox], PATIENCE_S * 10**9)
    assert [message.data for message, _ in inbox.take()] == ["late"] and not silent.take()
    sender.join()


def test_a_subscription_reads_on_its_own_thread_and_knows_the_cameras_host(robot):
    camera, heard, faults = robot.camera(), [], []
    subscription = SensorSubscription(
        robot.node,
        "image",
        lambda message, type, _: heard.append((threading.current_thread().name, type, message)),
        lambda: None,
        faults.append,
        sensor=CameraSensor,
    )
    subscription.start()
    robot.callback(subscription.stop)
    robot.until(lambda: heard, lambda: camera.publish(Image(encoding="rgb8")), 0.1)
    thread, type, message = heard[0]
    assert (thread, type) == (f"{robot.namespace}/image", "sensor_msgs/msg/Image")
    assert deserialize_message(message, Image).encoding == "rgb8"
    # Only Fast DDS's IDs name the host.
    assert subscription._same_host() is (True if in_use().fast_dds else None)
    subscription.stop()
    robot.until(lambda: not camera.get_subscription_count())
    assert not faults


def test_a_stopped_subscription_frees_its_landing_without_the_collector(robot):
    class Landing:
        memory, sizes = np.empty(1000, np.uint8), []

        def room(self, size):
            return self.memory

        def landed(self, message, arrived_ns):
            self.sizes.append(len(message))

    gc.disable()
    robot.callback(gc.enable)
    camera, landing = robot.camera(), Landing()
    subscription = SensorSubscription(
        robot.node, "image", id, bool, id, landing, sensor=CameraSensor
    )
    subscription.start()
    try:
        robot.until(lambda: Landing.sizes, lambda: camera.publish(Image()), 0.1)
    finally:
        subscription.stop()
    gone = weakref.ref(landing)
    del landing, subscription
    assert gone() is None


def test_parameters_that_nobody_declares_are_seen(robot):
    node = rclpy.create_node(
        "given",
        context=robot.context,
        cli_args=["--ros-args", "-p", "on_the_command_line:=3"],
        parameter_overrides=[Parameter("in_python", value="yes")],
    )
    robot.callback(node.destroy_node)
    given = {key: parameter.value for key, parameter in given_parameters(node).items()}
    assert given == {"on_the_command_line": 3, "in_python": "yes"}
