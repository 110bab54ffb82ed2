"""Which transport the watchdog takes. No case here reaches beyond this machine."""

import os
from pathlib import Path

import pytest
from rclpy.utilities import get_rmw_implementation_identifier

from amr_trt.ros.middleware import watchdog_transport as transport
from support.checkout import ROOT
from support.watchdog import Guard

pytestmark = pytest.mark.skipif(
    "fastrtps" not in get_rmw_implementation_identifier(), reason="needs Fast DDS"
)
FILE, BUILTIN = "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_BUILTIN_TRANSPORTS"
RANGE, ONLY = "ROS_AUTOMATIC_DISCOVERY_RANGE", "ROS_LOCALHOST_ONLY"
SHIPPED = str(ROOT / "config/fastdds.xml")
LOOPBACK, MULTICAST = "0100007F", "0100FFEF"  # As /proc/net/udp writes them.


@pytest.fixture(autouse=True)
def stock_settings(monkeypatch):
    for name in FILE, BUILTIN:
        monkeypatch.delenv(name, raising=False)


def on_shared_memory(guard):
    guard.until(lambda: guard.beats)
    return "/dev/shm/fastrtps_port" in Path(f"/proc/{guard.process.pid}/maps").read_text()


def sockets(pid):
    """The address and port of each that is UDP."""
    owned = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        owned.add(os.path.basename(os.path.realpath(descriptor)))
    rows = map(str.split, Path("/proc/net/udp").read_text().splitlines()[1:])
    bound = (row[1].split(":") for row in rows if f"socket:[{row[9]}]" in owned)
    return {(address, int(port, 16)) for address, port in bound}


@pytest.mark.parametrize("settings", [{}, {FILE: SHIPPED}, {ONLY: "1"}])
def test_it_is_heard_without_shared_memory_and_stays_local(robot, tmp_path, monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    guard = Guard(robot, tmp_path).start()
    assert not on_shared_memory(guard)
    addresses, ports = map(set, zip(*sockets(guard.process.pid), strict=True))
    if os.environ.get(ONLY):
        assert addresses - {MULTICAST} == {LOOPBACK}
    if os.environ.get("ROS_DISTRO") != "humble":
        multicast_port = 7400 + 250 * int(os.environ["ROS_DOMAIN_ID"])
        assert multicast_port not in ports


def test_a_users_profile_stands_and_is_named(robot, tmp_path, monkeypatch):
    (tmp_path / "own.xml").write_text("<profiles/>")
    monkeypatch.setenv(FILE, str(tmp_path / "own.xml"))
    guard = Guard(robot, tmp_path).start()
    assert on_shared_memory(guard) and f"Keeping to your {FILE}" in guard.log


@pytest.mark.parametrize(
    "name", [FILE, BUILTIN, "ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER", "FASTDDS_ENVIRONMENT_FILE"]
)
def test_a_users_setting_changes_nothing(monkeypatch, name):
    monkeypatch.setenv(name, "theirs")
    before = dict(os.environ)
    with transport.udp_only() as obstacle:
        assert name in obstacle and os.environ == before


def test_a_profile_in_the_working_folder_changes_nothing(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("DEFAULT_FASTRTPS_PROFILES.xml").touch()
    before = dict(os.environ)
    with transport.udp_only() as obstacle:
        assert "DEFAULT_FASTRTPS_PROFILES.xml" in obstacle and os.environ == before


def test_on_a_network_only_the_transport_changes_and_only_meanwhile(monkeypatch):
    monkeypatch.delenv(ONLY, raising=False)
    monkeypatch.setenv(RANGE, "SUBNET")
    before = dict(os.environ)
    monkeypatch.setenv(FILE, SHIPPED)
    with transport.udp_only() as obstacle:
        assert not obstacle and os.environ == {**before, BUILTIN: "UDPv4"}
    assert os.environ == {**before, FILE: SHIPPED}


def test_without_a_temporary_folder_ros_confines_discovery_itself(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    before = dict(os.environ)
    with transport.udp_only() as obstacle:
        assert "Cannot write" in obstacle and os.environ == before
