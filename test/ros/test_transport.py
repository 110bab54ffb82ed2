"""How frames reach us. A case that opens discovery runs in a network of its own."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from rclpy.qos import qos_profile_sensor_data

from amr_trt.ros.middleware import transport
from amr_trt.ros.middleware.transport import (
    BUILTIN,
    LEAST_BYTES,
    LOCALHOST_ONLY,
    PROFILE,
    Transport,
)
from support.models import tiny_yolox
from support.reach import PEER, reaches
from support.robot import image_message

FAST, CYCLONE, ZENOH = "rmw_fastrtps_cpp", "rmw_cyclonedds_cpp", "rmw_zenoh_cpp"
RANGE, SHIPPED = "ROS_AUTOMATIC_DISCOVERY_RANGE", str(transport.shipped_profile())
UBUNTU_BYTES = 212992
HERE = transport.in_use()
fast_dds = pytest.mark.skipif(not HERE.fast_dds, reason="needs Fast DDS")


@pytest.fixture(autouse=True)
def stock_settings(monkeypatch):
    monkeypatch.setattr(transport, "_in_use", None)
    for name in PROFILE, BUILTIN:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.skipif(bool(HERE.shortage), reason="needs net.core.rmem_max of 4 MiB")
@pytest.mark.parametrize("settings", [{}, {LOCALHOST_ONLY: "1"}])
def test_a_whole_frame_waits_for_a_process_with_no_core(robot, tmp_path, monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    robot.run(tiny_yolox(tmp_path))
    assert values_of(robot, lambda values: values)["lost"] == "unknown"
    camera = robot.camera(qos=qos_profile_sensor_data)
    robot.ask(camera, image_message(np.zeros((32, 32, 3), np.uint8)))
    large = image_message(np.zeros((1080, 1920, 3), np.uint8))
    robot.process.send_signal(signal.SIGSTOP)
    camera.publish(large)
    time.sleep(0.1)
    robot.process.send_signal(signal.SIGCONT)
    robot.until(lambda: robot.heard()[-1].header == large.header)
    if HERE.fast_dds:
        assert values_of(robot, lambda values: values["lost"] != "unknown")["lost"] == "0"


def values_of(robot, condition):
    def values(status):
        return {value.key.split()[-1]: value.value for value in status.values}

    return values(robot.status("preprocess", lambda status: condition(values(status))))


@fast_dds
@pytest.mark.parametrize(
    "settings",
    [
        {RANGE: "SUBNET"},
        {RANGE: "OFF"},
        {RANGE: "LOCALHOST", "ROS_STATIC_PEERS": PEER},
        {LOCALHOST_ONLY: "1"},
        {"ROS_DISCOVERY_SERVER": PEER},
    ],
    ids=str,
)
def test_we_reach_exactly_as_far_as_a_plain_node(settings):
    plain, *ours = reaches(
        ("plain", settings),
        ("plain", {**settings, PROFILE: SHIPPED}),
        ("pipeline", settings),
        ("watchdog", settings),
    )
    if settings.get(RANGE) == "SUBNET":
        assert plain["sends"] and plain["joins"]
    for reach in ours:
        assert (reach["sends"], reach["joins"]) == (plain["sends"], plain["joins"])
    if LOCALHOST_ONLY in settings:  # Humble would not confine a transport of ours.
        assert not plain["sends"] and "0.0.0.0" not in ours[1]["listens"]
        assert "UDPv4" not in Path(SHIPPED).read_text()


@fast_dds
@pytest.mark.parametrize(
    ("name", "value"),
    [
        (PROFILE, "own.xml"),
        ("FASTDDS_DEFAULT_PROFILES_FILE", "own.xml"),
        (BUILTIN, "LARGE_DATA"),
        ("ROS_DISCOVERY_SERVER", "TCPv4:[127.0.0.1]:42100"),
        ("ROS_DISCOVERY_SERVER", ";::1"),
    ],
)
def test_a_users_setting_stands_and_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    before = dict(os.environ)
    with transport.room_for_frames():
        assert os.environ == before
    assert name in transport.in_use().advice(False, True)


@fast_dds
def test_an_earlier_node_is_named_as_the_obstacle(robot):
    with transport.room_for_frames():
        assert PROFILE not in os.environ
    assert "Create `Perception` first" in transport.in_use().advice(False, True)


@pytest.mark.parametrize("profile", ["", "own.xml", SHIPPED])
def test_only_our_profile_lets_us_edit_shared_memory(monkeypatch, profile):
    edits = []
    monkeypatch.setattr(transport, "close_dead_ports", lambda: edits.append(True))
    monkeypatch.setenv(PROFILE, profile)
    with transport.room_for_frames():
        assert bool(edits) == (profile == SHIPPED)


def test_cyclone_reads_a_users_settings_after_ours(monkeypatch):
    monkeypatch.setattr(transport, "_in_use", Transport.choose(CYCLONE))
    monkeypatch.setenv("CYCLONEDDS_URI", "file:///own.xml")
    with transport.room_for_frames():
        ours, theirs = os.environ["CYCLONEDDS_URI"].split(",")
    assert "SocketReceiveBufferSize max=" in ours
    assert theirs == os.environ["CYCLONEDDS_URI"] == "file:///own.xml"


def test_a_small_limit_keeps_shared_memory_and_is_named_with_the_command():
    small, large = Transport(FAST, UBUNTU_BYTES), Transport(FAST, LEAST_BYTES)
    assert not small.over_udp and "sudo sysctl -w net.core.rmem_max=" in small.shortage
    assert large.over_udp and not large.shortage


@pytest.mark.parametrize("middleware", [FAST, CYCLONE, ZENOH])
@pytest.mark.parametrize("reliable", [False, True])
@pytest.mark.parametrize("same_host", [False, True, None])
def test_advice_fits(middleware, reliable, same_host):
    advice = Transport(middleware, UBUNTU_BYTES).advice(reliable, same_host)
    assert ("fastdds.xml" in advice) == (middleware == FAST and same_host is True)
    assert ("rmem_max" in advice) == (middleware != ZENOH)
    assert ("as reliable" in advice) != reliable
    assert ("another host" in advice) == (same_host is False)


@fast_dds
def test_the_benchmark_names_its_transport_and_drops_a_robots_own(monkeypatch):
    monkeypatch.setenv(PROFILE, "own.xml")
    assert transport.benchmark_transport_name(stock=False) == "large shared memory"
    assert ("UDP" in transport.benchmark_transport_name(stock=True)) == Transport(
        FAST, HERE.buffer_bytes
    ).over_udp
    assert os.environ[PROFILE] == "own.xml"
