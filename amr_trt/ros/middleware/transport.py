"""How frames reach us from a camera whose driver is left as it is, and what to do if they do not.

Over Fast DDS's shared memory a frame waits in its sender's 512 KiB, which we cannot enlarge. Over
UDP it waits in our socket, which we can. So we offer senders only UDP, and still send by shared
memory, since the sockets of our subscribers are small. Discovery is left wholly to ROS.
"""

import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from amr_trt.core.files import shipped_folder
from amr_trt.ros.middleware.dead_ports import close_dead_ports

DEFAULT_MIDDLEWARE = "rmw_fastrtps_cpp"
PROFILE, BUILTIN = "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_BUILTIN_TRANSPORTS"
LOCALHOST_ONLY = "ROS_LOCALHOST_ONLY"
LOOPBACK = "<interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList>"
WANTED_BYTES = 16 * 2**20  # All cameras and depth share one socket.
LEAST_BYTES = 4 * 2**20  # Linux doubles it, and it then holds a 1080p frame.
ENLARGE = (
    f"Run `sudo sysctl -w net.core.rmem_max={WANTED_BYTES}` on the host, and start us again. "
    "`sudo docker/install-host` makes that last."
)

_NEWER_PROFILE, CYCLONE_URI = "FASTDDS_DEFAULT_PROFILES_FILE", "CYCLONEDDS_URI"
# Below this a socket holds no more than the sender's shared memory, and is slower to mend a loss.
_WORTHWHILE_BYTES = 512 * 2**10
_LOCAL_FILE = "DEFAULT_FASTRTPS_PROFILES.xml"  # Fast DDS looks for it in the working folder.
_NOT_IPV4 = re.compile(r"\[|:[^;]*:")  # In a list of servers: TCPv4:[…], or an IPv6 address.
# On localhost ROS adds transports of its own after these. The first to bind a port reads it.
_FAST_DDS = """<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>udp</transport_id><type>UDPv4</type>
      <receiveBufferSize>{size}</receiveBufferSize>{interfaces}
    </transport_descriptor>
    <transport_descriptor><transport_id>shm</transport_id><type>SHM</type></transport_descriptor>
  </transport_descriptors>
  <participant profile_name="frames_over_udp" is_default_profile="true"><rtps>{offer}
    <userTransports><transport_id>udp</transport_id><transport_id>shm</transport_id></userTransports>
    <useBuiltinTransports>false</useBuiltinTransports>
  </rtps></participant>
</profiles>"""
_ONLY_UDP = "<defaultUnicastLocatorList><locator><udpv4/></locator></defaultUnicastLocatorList>"
# With `min`, Cyclone would refuse to start where the kernel gives less.
_CYCLONE = (
    f'<CycloneDDS><Domain><Internal><SocketReceiveBufferSize max="{WANTED_BYTES}B"/>'
    "</Internal></Domain></CycloneDDS>"
)


@dataclass(frozen=True)
class Transport:
    """`obstacle` says what keeps our own settings from Fast DDS, and what to do about that."""

    middleware: str
    buffer_bytes: int
    our_profile: bool = False  # Whether config/fastdds.xml is set.
    obstacle: str = ""

    @classmethod
    def choose(cls, middleware: str) -> "Transport":
        transport = cls(middleware, _granted_bytes())
        if not transport.fast_dds:
            return transport
        theirs = users_setting()
        if not theirs and _NOT_IPV4.search(os.environ.get("ROS_DISCOVERY_SERVER", "")):
            theirs = "ROS_DISCOVERY_SERVER"
        if theirs:
            fix = "Give its transport room for a whole message, or do without it for us."
            return replace(transport, obstacle=f"Your {theirs} decides how messages come. {fix}")
        return replace(transport, our_profile=uses_our_profile())

    @property
    def fast_dds(self) -> bool:
        return "fastrtps" in self.middleware

    @property
    def cyclone(self) -> bool:
        return "cyclonedds" in self.middleware

    @property
    def over_udp(self) -> bool:
        """Whether even a camera on this host sends to the socket that we enlarge."""
        if self.our_profile or self.obstacle:
            return False
        return self.cyclone or (self.fast_dds and self.buffer_bytes >= _WORTHWHILE_BYTES)

    @property
    def shortage(self) -> str:
        """Empty unless the kernel keeps our socket too small."""
        if self.buffer_bytes >= LEAST_BYTES or not (self.fast_dds or self.cyclone):
            return ""
        found = f"net.core.rmem_max is {self.buffer_bytes // 1024} KiB"
        return f"{found}, which is too little for large messages on a busy machine. {ENLARGE}"

    def advice(self, reliable: bool, same_host: bool | None) -> str:
        """For messages that are lost. `same_host` is None where that cannot be told."""
        steps = [self.obstacle]
        if not (self.our_profile and same_host):
            steps.append(self.shortage)
        if self.fast_dds and same_host and not self.obstacle:
            whom = "too, or unset it for us" if self.our_profile else "and for us"
            steps.append(f"Set {PROFILE} to our config/fastdds.xml for the driver {whom}.")
        if same_host is False:
            steps.append("The driver is on another host, so check the network.")
        if reliable:
            steps.append("The driver is reliable, so a longer queue lets it send them again.")
        else:
            steps.append("The driver is best-effort, so publishing as reliable helps.")
        return " ".join(filter(None, steps))


_in_use: Transport | None = None


def in_use() -> Transport:
    """Fast DDS reads its profile once in a process, so the first choice stands."""
    from rclpy.utilities import get_rmw_implementation_identifier  # The doctor may have no ROS.

    return _in_use or Transport.choose(get_rmw_implementation_identifier())


@contextmanager
def room_for_frames() -> Iterator[None]:
    """Create a context's first node within it. The environment is as it was afterwards."""
    global _in_use
    transport = in_use()
    close_our_dead_ports()
    with ExitStack() as stack:
        if transport.cyclone:  # What comes later in the list wins, so a user's own size does.
            override(stack, {CYCLONE_URI: f"{_CYCLONE},{os.getenv(CYCLONE_URI, '')}"})
        elif transport.fast_dds and not (_in_use or transport.our_profile or transport.obstacle):
            transport = replace(transport, obstacle=_set_up_fast_dds(stack, transport))
        yield
    _in_use = transport


@contextmanager
def benchmark_transport(stock: bool) -> Iterator[None]:
    """One way for the frames of every node that is compared, in this process and its children.

    It is the large shared memory of our profile, which adds least time and noise. With `stock`,
    there is no profile, and each node takes frames as ours do by default. A robot's own settings
    may name peers, so they go.
    """
    with ExitStack() as stack:
        theirs = dict.fromkeys((BUILTIN, _NEWER_PROFILE, CYCLONE_URI))
        override(stack, {**theirs, PROFILE: None if stock else str(shipped_profile())})
        yield


def benchmark_transport_name(stock: bool) -> str:
    """For the report, so that runs over different transports are not compared."""
    try:
        middleware = in_use().middleware
    except ImportError:  # With no ROS, no part that uses a transport can run.
        middleware = DEFAULT_MIDDLEWARE
    with benchmark_transport(stock):
        chosen = Transport.choose(middleware)
    if chosen.over_udp:
        return f"UDP into {chosen.buffer_bytes // 1024} KiB, on {middleware}"
    return "large shared memory" if chosen.our_profile else f"{middleware}'s own"


def close_our_dead_ports() -> None:
    """Call it before a context's first node. Only our profile gives us leave to edit /dev/shm."""
    if uses_our_profile():
        close_dead_ports()


def _set_up_fast_dds(stack: ExitStack, transport: Transport) -> str:
    """It gives what stood in its way, if anything did."""
    if b"/dev/shm/fastrtps_" in Path("/proc/self/maps").read_bytes():
        return "An earlier node of this process chose shared memory. Create `Perception` first."
    # Humble confines only the transport that it adds itself.
    interfaces = LOOPBACK if os.environ.get(LOCALHOST_ONLY) == "1" else ""
    offer = _ONLY_UDP if transport.over_udp else ""
    xml = _FAST_DDS.format(size=transport.buffer_bytes, interfaces=interfaces, offer=offer)
    return load_profile(stack, xml)


def load_profile(stack: ExitStack, xml: str) -> str:
    """Names it to Fast DDS until the stack closes. It gives the reason if it cannot."""
    try:
        file = stack.enter_context(NamedTemporaryFile(suffix=".xml", buffering=0))  # noqa: SIM115
        file.write(xml.encode())
    except OSError as error:
        return f"Cannot write a temporary DDS profile: {error.strerror}. Set TMPDIR."
    override(stack, {PROFILE: file.name})
    return ""


def users_setting() -> str | None:
    """The name of that with which the user has chosen Fast DDS's transports."""
    if os.environ.get(PROFILE) and not uses_our_profile():
        return PROFILE
    if os.path.exists(_LOCAL_FILE):
        return _LOCAL_FILE
    return next(filter(os.environ.get, (BUILTIN, _NEWER_PROFILE)), None)


def shipped_profile() -> Path:
    return shipped_folder("config") / "fastdds.xml"


def uses_our_profile() -> bool:
    try:
        return Path(os.environ.get(PROFILE, "")).read_bytes() == shipped_profile().read_bytes()
    except OSError:
        return False


def override(stack: ExitStack, variables: Mapping[str, str | None]) -> None:
    """Sets them until the stack closes. None unsets one."""
    stack.callback(_set, {name: os.environ.get(name) for name in variables})
    _set(variables)


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _granted_bytes() -> int:
    """A container may not see the host's `rmem_max`, so ask a socket. It reports twice that."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, WANTED_BYTES)
        return probe.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 2
