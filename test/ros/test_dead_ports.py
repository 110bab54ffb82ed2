"""A process that follows a killed one must hear a camera that never noticed the death."""

import fcntl
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rclpy.utilities import get_rmw_implementation_identifier

from amr_trt.ros.middleware.dead_ports import close_dead_ports
from amr_trt.ros.middleware.transport import PROFILE, shipped_profile
from support.fleet import GREY
from support.models import tiny_yolox
from support.robot import image_message

pytestmark = pytest.mark.skipif(
    "fastrtps" not in get_rmw_implementation_identifier(), reason="needs Fast DDS"
)
# A death goes unnoticed only in a window of microseconds. Here senders look once an hour instead.
UNWATCHED = """<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors><transport_descriptor>
    <transport_id>memory</transport_id><type>SHM</type>
    <healthy_check_timeout_ms>3600000</healthy_check_timeout_ms>
  </transport_descriptor></transport_descriptors>
  <participant profile_name="unwatched" is_default_profile="true"><rtps>
    <userTransports><transport_id>memory</transport_id></userTransports>
    <useBuiltinTransports>false</useBuiltinTransports>
  </rtps></participant>
</profiles>"""


@pytest.mark.parametrize("between", [[], ["health", "--wait", "0.1"]], ids=["at_once", "health"])
def test_the_nodes_hear_the_camera_after_a_kill(robot, tmp_path, monkeypatch, between):
    model, camera, message = tiny_yolox(tmp_path), robot.camera(), image_message(GREY)
    (tmp_path / "dds.xml").write_text(UNWATCHED)
    with monkeypatch.context() as patch:
        patch.setenv("FASTRTPS_DEFAULT_PROFILES_FILE", str(tmp_path / "dds.xml"))
        robot.run(model)
    robot.ask(camera, message)
    robot.process.kill()
    robot.process.wait()
    monkeypatch.setenv(PROFILE, str(shipped_profile()))
    if between:  # A container's health check takes the same port, and removes it as it ends.
        command = [sys.executable, "-m", "amr_trt", *between]
        assert subprocess.run(command, capture_output=True).returncode == 1
    assert robot.run(model).ask(camera, message).detections


@pytest.fixture
def port(robot, tmp_path):
    """A copy of one that this process reads, with a lock that nobody holds."""
    locks = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
    own = next(path for path in locks if re.fullmatch(r"/dev/shm/fastrtps_port\d+_el", path))
    real = Path(own.removesuffix("_el"))
    (tmp_path / real.name).write_bytes(real.read_bytes())
    (tmp_path / f"{real.name}_el").touch()
    return tmp_path / real.name


def bits_changed(port):
    before = int.from_bytes(port.read_bytes(), "little")
    close_dead_ports(port.parent)
    return (before ^ int.from_bytes(port.read_bytes(), "little")).bit_count()


def test_one_bit_changes_and_only_once_the_reader_is_dead(port):
    with open(f"{port}_el") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert bits_changed(port) == 0
    assert [bits_changed(port), bits_changed(port)] == [1, 0]


def test_another_layout_is_left_alone(port):
    port.write_bytes(port.read_bytes().replace(b"port_node_abi5", b"port_node_abi6"))
    assert bits_changed(port) == 0


def test_broken_ports_do_not_keep_a_dead_one_open(port):
    cut_short = b"port_node_abi5" + np.array([3, 1], "uint32").tobytes()
    for number, content in (1, None), (2, b""), (3, cut_short), ("x", b""):
        (port.parent / f"fastrtps_port{number}_el").touch()
        if content is not None:
            (port.parent / f"fastrtps_port{number}").write_bytes(content)
    assert bits_changed(port) == 1
