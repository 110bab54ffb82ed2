"""What keeps a process of tests apart from robots, from its machine, and from other workers."""

import os
import socket
import tempfile
from contextlib import suppress
from itertools import cycle
from pathlib import Path

# A domain's ports, in UDP and in /dev/shm, follow from its number. Those of these domains lie below
# the ports that Linux hands out.
_DOMAINS = range(20, 100)
_FIRST_PORT, _PORTS_PER_DOMAIN = 7400, 250
_port_offsets = cycle(range(_PORTS_PER_DOMAIN))


def worker_count():
    return int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))


def isolate(stack):
    """Sets the variables of this process and its children. Gives a folder that is its own."""
    # No test's images or detections may reach a robot on the same network.
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    os.environ.pop("ROS_STATIC_PEERS", None)
    os.environ.pop("ROS_DISCOVERY_SERVER", None)
    os.environ["ROS_DOMAIN_ID"] = str(claim_domain(stack))
    os.environ["ROS_PYTHON_CHECK_FIELDS"] = "1"  # Humble always checks the types of fields.

    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="amr_trt_")))
    # Nor may a test read this machine's updates and limits, or leave any.
    os.environ["AMR_TRT_STATE"] = str(folder / "state")
    if worker_count() > 1:  # A single process keeps the machine's cache, for its engines.
        os.environ["AMR_TRT_CACHE"] = str(folder / "cache")
    return folder


def claim_domain(stack):
    """One that no other run of the tests has, until the stack closes or this process dies."""
    claim = stack.enter_context(socket.socket(socket.AF_UNIX))
    first = os.getpid() % len(_DOMAINS)  # The nodes of a run that was just killed may live on.
    for domain in (*_DOMAINS[first:], *_DOMAINS[:first]):
        with suppress(OSError):
            claim.bind(f"\0amr_trt tests, domain {domain}")  # A name with no file.
            return domain
    raise RuntimeError(f"Tests hold all {len(_DOMAINS)} ROS domains. Run fewer workers.")


def free_port():
    """A TCP port among this domain's numbers, so that no other worker takes it before its use."""
    first = _FIRST_PORT + _PORTS_PER_DOMAIN * int(os.environ["ROS_DOMAIN_ID"])
    for _ in range(_PORTS_PER_DOMAIN):
        port = first + next(_port_offsets)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError(f"No port from {first} on is free.")
