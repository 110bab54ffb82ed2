"""How far a node reaches. As a program, it runs one in a network that holds nothing else."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

PEER = "10.9.0.2"
_ISOLATED = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec"]
_NETWORK = f"""
mount -t tmpfs none /dev/shm
ip link add robot type veth peer name cable
for name in lo robot cable; do ip link set $name up; done
ip address add 10.9.0.1/24 dev robot
ip route add default dev robot
ip neighbour add {PEER} lladdr 02:00:00:00:00:02 dev robot
exec "$@"
"""
_SETTINGS = ("ROS_AUTOMATIC_DISCOVERY_RANGE", "ROS_LOCALHOST_ONLY")
_IPV4, _UDP = 0x800, 17


def reaches(*runs):
    """For each kind of node and its environment, what it sends to, joins and listens on."""
    command = [*_ISOLATED, _NETWORK, "sh"]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("needs leave to make a network namespace with a veth pair")
    stock = {name: value for name, value in os.environ.items() if name not in _SETTINGS}
    processes = [
        subprocess.Popen(
            [*command, sys.executable, __file__, kind],
            env={**stock, **settings},
            stdout=subprocess.PIPE,
        )
        for kind, settings in runs
    ]
    return [json.loads(process.communicate()[0].splitlines()[-1]) for process in processes]


def _measure(kind):
    import rclpy

    from amr_trt.ros.middleware.transport import room_for_frames
    from amr_trt.ros.middleware.watchdog_transport import udp_only

    cable = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
    cable.bind(("cable", _IPV4))
    cable.setblocking(False)
    with {"plain": nullcontext, "pipeline": room_for_frames, "watchdog": udp_only}[kind]():
        rclpy.init(args=[])
        node = rclpy.create_node("reach")
    time.sleep(0.5)
    sends = set()
    with suppress(BlockingIOError):
        while packet := cable.recv(20):
            if packet[9] == _UDP:
                sends.add(socket.inet_ntoa(packet[16:20]))
    groups = subprocess.check_output(["ip", "-4", "maddress", "show", "dev", "robot"], text=True)
    bound = [
        row.split()[1].split(":") for row in Path("/proc/net/udp").read_text().splitlines()[1:]
    ]
    first_port = 7400 + 250 * int(os.environ["ROS_DOMAIN_ID"])
    listens = {
        socket.inet_ntoa(bytes.fromhex(address)[::-1])
        for address, port in bound
        if 0 <= int(port, 16) - first_port < 250
    }
    node.destroy_node()
    return {"sends": sorted(sends), "joins": "239.255" in groups, "listens": sorted(listens)}


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
