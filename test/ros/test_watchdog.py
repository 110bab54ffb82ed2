"""The watchdog's process, with the test in the part of a healthy pipeline."""

import signal
import time

import pytest
import yaml
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import Twist, TwistStamped
from nav2_msgs.msg import SpeedLimit
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import BatteryState

from amr_trt.core.health import CAMERA, Health, Part, State
from amr_trt.power.nvpmodel import PROGRAM
from amr_trt.ros import link
from support.checkout import ROOT
from support.watchdog import Guard

USUAL, LOWEST = ("MAXN_SUPER", 1020), ("15W", 408)


@pytest.fixture
def guard(robot, tmp_path):
    guard = Guard(robot, tmp_path)
    health = robot.node.create_publisher(DiagnosticArray, link.HEALTH_TOPIC, link.QOS)
    guard.report = link.pack_health(Health((Part(CAMERA, "", State.OK),)))
    guard.pipeline = lambda: health.publish(guard.report)
    guard.meanwhile = guard.pipeline
    return guard


def test_it_starts_restricted_and_gives_the_lowest_limit_of_all(robot, guard):
    guard.meanwhile = lambda: None
    guard.start(max_speed_mps=2).says("Waiting for the pipeline")
    guard.until(lambda: guard.limits and guard.beats and guard.locks)
    assert {m.speed_limit for m in guard.limits} == {10} and not any(m.data for m in guard.beats)
    guard.meanwhile = guard.pipeline
    guard.limit_becomes(100, healthy=True)

    zones, people, rival = (
        robot.node.create_publisher(SpeedLimit, f"speed_limit{name}", 10)
        for name in ("/zones", "/people", "")
    )
    guard.until(lambda: zones.get_subscription_count() and people.get_subscription_count())
    robot.spin(0.5, guard.pipeline)
    for source, limit, percentage, lowest in [
        (zones, 40.0, True, 40),
        (people, 0.5, False, 25),
        (people, 0.0, True, 40),
        (zones, 0.0, True, 100),
        (rival, 1.2, False, 60),
    ]:
        source.publish(SpeedLimit(speed_limit=limit, percentage=percentage))  # Once only.
        guard.limit_becomes(lowest)
    guard.says("Another node publishes")

    late = []
    robot.node.create_subscription(SpeedLimit, "speed_limit", late.append, 10)
    assert guard.until(lambda: [m for m in late if m.speed_limit == 60])
    mux = yaml.safe_load((ROOT / "config/twist_mux.yaml").read_text())["/**/twist_mux"]
    lock = mux["ros__parameters"]["locks"]["perception"]
    assert robot.node.count_publishers(f"{robot.namespace}/{lock['topic']}") and lock["timeout"]
    guard.stop()
    robot.until(lambda: guard.limits[-1].speed_limit == 10 and guard.locks[-1].data)


@pytest.mark.parametrize("kind", [Twist, TwistStamped])
def test_a_lock_comes_with_a_zero_of_the_type_that_is_read(robot, guard, kind):
    zeros = robot.heard("cmd_vel_stop", kind)
    guard.start().limit_becomes(100, healthy=True)
    guard.until(lambda: robot.node.count_publishers(f"{robot.namespace}/cmd_vel_stop"))
    zeros.clear()
    robot.spin(0.5, guard.meanwhile)
    assert not zeros or any(lock.data for lock in guard.locks)
    guard.meanwhile = lambda: None
    guard.until(lambda: zeros)
    assert getattr(zeros[-1], "twist", zeros[-1]) == Twist()


def test_a_slow_zone_outlasts_a_kill_for_as_long_as_its_publisher(robot, guard):
    def killed():
        guard.process.kill()
        guard.process.wait()
        robot.spin(0.2)
        guard.limits.clear()
        return guard

    zones = robot.node.create_publisher(SpeedLimit, "speed_limit/zones", 10)
    guard.start().limit_becomes(100)
    guard.until(zones.get_subscription_count)
    robot.spin(0.5, guard.pipeline)
    zones.publish(SpeedLimit(speed_limit=40.0, percentage=True))
    guard.until(lambda: list(guard.folder.glob("state/watchdog/limits-*")))
    killed().start().says("speed_limit/zones is from before this start")
    robot.spin(3.5, guard.pipeline)
    assert max(message.speed_limit for message in guard.limits) == 40

    robot.node.destroy_publisher(zones)  # As when Nav2 has started anew, somewhere else.
    killed().start().limit_becomes(100)

    next(guard.folder.glob("state/watchdog/limits-*")).write_text('{"format_version": 1}')
    status = killed().start().says("Cannot read")
    guard.limit_becomes(10, healthy=True)
    robot.spin(2.5, guard.pipeline)
    assert status.level == status.ERROR and {m.speed_limit for m in guard.limits} == {10}
    assert f"ros2 service call {robot.namespace}/watchdog/reset " in status.message
    assert "speed_limit/zones" in guard.reset()
    guard.limit_becomes(100)


def test_it_waits_for_a_periodic_source_that_has_a_publisher(robot, guard):
    people = robot.node.create_publisher(SpeedLimit, "speed_limit/people", 10)
    guard.start().says("Waiting for the first limit from speed_limit/people")
    robot.spin(2.5, guard.pipeline)
    assert {message.speed_limit for message in guard.limits} == {10}
    limit = SpeedLimit(speed_limit=60.0, percentage=True)
    guard.meanwhile = lambda: (guard.pipeline(), people.publish(limit))
    guard.limit_becomes(60, healthy=True)


def test_a_report_that_waited_or_was_recorded_vouches_for_nothing(robot, guard):
    guard.start().limit_becomes(100, healthy=True)
    robot.spin(0.3, guard.pipeline)
    guard.locks.clear()
    guard.until(lambda: guard.locks)  # So that no beat is half sent when it stops.
    guard.process.send_signal(signal.SIGSTOP)
    robot.spin(0.5, guard.pipeline)
    robot.spin(2)
    guard.beats.clear()
    guard.process.send_signal(signal.SIGCONT)
    robot.until(lambda: len(guard.beats) > 12)
    assert not any(beat.data for beat in guard.beats)

    guard.limit_becomes(100, healthy=True)
    guard.report.header.stamp.sec = int(time.time()) - 60
    guard.says("s before it came")
    guard.limit_becomes(10, healthy=False)


def test_it_warns_when_nav2_listens_in_another_namespace(robot, guard):
    robot.node.create_subscription(SpeedLimit, "nav/speed_limit", lambda message: None, 10)
    guard.start("--ros-args", "-r", "speed_limit:=unheard")
    guard.says(f"Nothing obeys {robot.namespace}/unheard, and `robot` listens on")


def test_the_battery_a_pin_an_emergency_and_a_silent_sensor(robot, guard):
    guard.start("--dry-run", power_modes=["15W"], sensor_timeout_s=0.5).limit_becomes(100)
    battery = robot.node.create_publisher(BatteryState, "battery_state", qos_profile_sensor_data)
    for percentage, percent in (0.05, 70), (0.9, 100):
        level = BatteryState(percentage=percentage)
        guard.meanwhile = lambda level=level: (guard.pipeline(), battery.publish(level))
        guard.limit_becomes(percent)

    assert "Did you mean `hot`?" in robot.set("watchdog", pin="hott").reason
    assert robot.set("watchdog", pin="lean").successful
    guard.limit_becomes(90)
    for temp_c, said in (95, "emergency heat"), (None, "Sensors do not answer: cpu, gpu, tj"):
        guard.tree.show(temp_c)
        guard.limit_becomes(25, healthy=True)
        status = guard.says(said)
        guard.until(lambda: "would set the power mode to 15W" in guard.log)
        assert status.level == status.ERROR and guard.setting == USUAL
        guard.tree.show(50)
        guard.says("`lean`: pinned")
    guard.stop()


def test_settings_come_back_on_exit_and_after_a_kill_but_never_while_hot(guard):
    guard.tree.show(96)
    guard.start(power_modes=["15W"]).until(lambda: guard.setting == LOWEST)
    guard.process.kill()
    guard.process.wait()
    guard.tree.show(80)  # No rung starts here, and none ends.
    guard.start(power_modes=["15W"], up_dwell_s=600).says("recovering")
    guard.stop()
    assert guard.setting == LOWEST and "Too hot to restore" in guard.log

    guard.tree.show(50)
    guard.start(power_modes=["15W"], up_dwell_s=600).until(lambda: guard.setting == USUAL)
    guard.stop()
    guard.start("--ros-args", "-p", "pin:=critical", power_modes=["15W"])
    guard.until(lambda: guard.setting == LOWEST)
    guard.stop()
    assert guard.setting == USUAL


def test_its_own_stall_is_no_silent_sensor_and_its_exit_raises_no_limit(robot, guard):
    # The sensors' thread is slow to wake, so that a tick comes first.
    slow = "from amr_trt.power.sensors import Jetson as J; import time; read = J.read; "
    slow += "J.read = lambda self: (time.sleep(0.05), time.sleep(0.05), read(self))[2]"
    guard.start(prelude=slow, up_dwell_s=600, blind_speed_percent=40).limit_becomes(100)
    guard.process.send_signal(signal.SIGSTOP)
    robot.spin(2.5)
    guard.process.send_signal(signal.SIGCONT)
    robot.spin(0.5, guard.pipeline)
    assert "silent sensor" not in guard.log

    guard.tree.show(96)
    guard.limit_becomes(25, healthy=True)
    guard.stop()
    robot.until(lambda: guard.locks[-1].data)
    robot.spin(0.2)
    assert guard.limits[-1].speed_limit == 25


def test_the_heartbeat_goes_on_while_nvpmodel_hangs(guard):
    script = f"cd '{guard.tree.root}'; [ $1 = -q ] && exec cat var/mode; touch began"
    guard.tree.write(PROGRAM, f"#!/bin/sh\n{script}; until [ -e go ]; do sleep 0.1; done")
    guard.robot.callback(guard.tree.write, "go", "")
    guard.tree.show(96)
    guard.start(power_modes=["15W"], nvpmodel_timeout_s=60)
    guard.until((guard.tree.root / "began").exists)
    guard.beats.clear()
    guard.until(lambda: sum(beat.data for beat in guard.beats) > 5)
    assert "Cannot set" not in guard.log
    guard.tree.write("go", "")
    guard.says("Cannot set the power mode 15W")


def test_with_no_sensors_and_no_nav2_it_says_so_and_still_watches(guard):
    guard.tree.root = guard.folder / "empty"
    guard.tree.root.mkdir()
    guard.start(prelude="sys.modules['nav2_msgs'] = None")
    assert "nav2_msgs is not installed" in guard.says("no Jetson or NVML sensors").message
    guard.until(lambda: guard.beats and guard.beats[-1].data)
    guard.meanwhile = lambda: None
    guard.until(lambda: not guard.beats[-1].data)
    assert not guard.limits
    guard.stop()


@pytest.mark.parametrize("topic", ["slow zones", "zones/{site}", "battery_state"])
def test_a_bad_source_is_refused(guard, topic):
    assert guard.start(speed_sources=[topic]).process.wait(60) == 2
    assert f"`speed_sources` has '{topic}'" in guard.log and "Traceback" not in guard.log


def test_a_bad_clock_setting_is_refused(guard):
    assert guard.start("--ros-args", "-p", "use_sim_time:=maybe").process.wait(60) == 2
    assert "use_sim_time" in guard.log and "Traceback" not in guard.log
