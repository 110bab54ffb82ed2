"""A node reads /clock when it is asked the time, and no executor wakes for it."""

import pytest
from builtin_interfaces.msg import Time
from rclpy.parameter import Parameter
from rosgraph_msgs.msg import Clock

from amr_trt import Perception
from amr_trt.ros.middleware.sim_time import SimTimeNode
from support.fleet import release


def options(robot, **values):
    return {
        "context": robot.context,
        "namespace": robot.namespace,
        "cli_args": ["--ros-args", "-r", "/clock:=clock"],
        "parameter_overrides": [Parameter(key, value=value) for key, value in values.items()],
    }


@pytest.fixture
def node(robot):
    node = SimTimeNode("reader", **options(robot, use_sim_time=True))
    robot.callback(node.destroy_node)
    return node


def seconds(node):
    return node.get_clock().now().seconds_nanoseconds()[0]


def tell(robot, clock, sec, heard):
    robot.until(heard, lambda: clock.publish(Clock(clock=Time(sec=sec))), 0.05)


def test_it_follows_a_clock_that_pauses_and_loops_with_no_executor(robot, node):
    clock = robot.camera("clock", Clock)
    assert seconds(node) == 0
    for sec in 50, 51, 3:
        tell(robot, clock, sec, lambda sec=sec: seconds(node) == sec)
    before = node.clock_messages
    tell(robot, clock, 3, lambda: seconds(node) == 3 and node.clock_messages > before + 2)
    assert not list(node.subscriptions)


def test_it_takes_only_the_newest_of_many_messages(robot, node):
    clock = robot.camera("clock", Clock)
    tell(robot, clock, 1, lambda: seconds(node) == 1)
    before = node.clock_messages
    for sec in range(2, 500):
        clock.publish(Clock(clock=Time(sec=sec)))
    tell(robot, clock, 500, lambda: seconds(node) == 500)
    assert node.clock_messages - before < 100


def test_a_time_before_zero_is_ignored(robot, node):
    clock = robot.camera("clock", Clock)
    tell(robot, clock, 7, lambda: seconds(node) == 7)
    robot.spin(0.3, lambda: clock.publish(Clock(clock=Time(sec=-1))))
    assert seconds(node) == 7


def test_it_follows_use_sim_time_as_that_changes(robot, node):
    clock = robot.camera("clock", Clock)
    tell(robot, clock, 7, lambda: seconds(node) == 7)
    node.set_parameters([Parameter("use_sim_time", value=False)])
    assert seconds(node) > 10**9
    robot.until(lambda: not clock.get_subscription_count())
    node.set_parameters([Parameter("use_sim_time", value=True)])
    tell(robot, clock, 8, lambda: seconds(node) == 8)
    assert not list(node.subscriptions)


def test_a_host_s_timer_fires_though_nobody_asks_the_time(robot, node):
    clock, fired = robot.camera("clock", Clock), []
    node.create_timer(1.0, lambda: fired.append(True))
    robot.executor.add_node(node)
    robot.callback(robot.executor.remove_node, node)
    tell(robot, clock, 5, lambda: fired)


def test_no_stage_leaves_the_clock_to_the_executor(robot, tmp_path):
    values = {"model": release(tmp_path, "first"), "backend": "cpu", "use_sim_time": True}
    nodes = robot.enter_context(Perception(ros_args=[], **options(robot, **values))).nodes
    kept = [node.get_clock() for node in nodes]
    tell(robot, robot.camera("clock", Clock), 9, lambda: all(c.now().nanoseconds for c in kept))
    assert not [each for node in nodes for each in node.subscriptions if each.msg_type is Clock]
