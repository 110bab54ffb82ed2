"""Keeps the watchdog off Fast DDS's shared memory.

Each port there has a lock that its senders and its reader share. A process that is stopped while it
has one holds up every sender for 1 s at a time, which no setting shortens. UDP shares no lock.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from amr_trt.ros.middleware.transport import (
    BUILTIN,
    LOCALHOST_ONLY,
    LOOPBACK,
    PROFILE,
    close_our_dead_ports,
    in_use,
    load_profile,
    override,
    users_setting,
)

_RANGE = "ROS_AUTOMATIC_DISCOVERY_RANGE"
_PEERS = ("ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER", "FASTDDS_ENVIRONMENT_FILE")

_PROFILE = """<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors><transport_descriptor>
    <transport_id>udp</transport_id><type>UDPv4</type>
    <maxInitialPeersRange>32</maxInitialPeersRange>{interfaces}
  </transport_descriptor></transport_descriptors>
  <participant profile_name="watchdog" is_default_profile="true"><rtps>{discovery}
    <userTransports><transport_id>udp</transport_id></userTransports>
    <useBuiltinTransports>false</useBuiltinTransports>
  </rtps></participant>
</profiles>"""
_NO_MULTICAST = """<builtin>
  <metatrafficUnicastLocatorList><locator/></metatrafficUnicastLocatorList>
  <initialPeersList><locator><udpv4><address>127.0.0.1</address></udpv4></locator></initialPeersList>
</builtin>"""


@contextmanager
def udp_only() -> Iterator[str]:
    """Start ROS and create the first node within it. It gives what stood in its way, if any."""
    humble = os.environ.get("ROS_DISTRO") == "humble"
    loopback = os.environ.get(LOCALHOST_ONLY) == "1"
    local = loopback or (not humble and os.environ.get(_RANGE) == "LOCALHOST")
    obstacle = ""
    with ExitStack() as stack:
        if not in_use().fast_dds:
            pass
        elif theirs := users_setting() or next(filter(os.environ.get, _PEERS * local), None):
            obstacle = f"Keeping to your {theirs}."
        elif not local:
            override(stack, {PROFILE: None, BUILTIN: "UDPv4"})  # Ours only makes room for frames.
        else:
            obstacle = _confine(stack, LOOPBACK * loopback, "" if humble else _NO_MULTICAST)
        close_our_dead_ports()
        yield obstacle


def _confine(stack: ExitStack, interfaces: str, discovery: str) -> str:
    """On localhost, ROS adds shared memory to any profile. So ours confines discovery instead."""
    obstacle = load_profile(stack, _PROFILE.format(interfaces=interfaces, discovery=discovery))
    if not obstacle:
        # Should it not load, NONE leaves no transport, rather than one to the whole network.
        override(stack, {BUILTIN: "NONE", _RANGE: "SYSTEM_DEFAULT", LOCALHOST_ONLY: None})
    return obstacle
