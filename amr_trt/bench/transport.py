"""The way that the benchmark's frames take, which is the same for every node that it compares.

It is the large shared memory of our profile, which adds least time and noise. With `stock`, there
is no profile, and each node takes frames as ours do by default.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from amr_trt.ros.transport import BUILTIN, PROFILE, Transport, in_use, override, shipped_profile


@contextmanager
def transport(stock: bool) -> Iterator[None]:
    """For this process and its children. A robot's own settings may name peers, so they go."""
    with ExitStack() as stack:
        theirs = dict.fromkeys((BUILTIN, "FASTDDS_DEFAULT_PROFILES_FILE", "CYCLONEDDS_URI"))
        override(stack, {**theirs, PROFILE: None if stock else str(shipped_profile())})
        yield


def transport_name(stock: bool) -> str:
    """For the report, so that runs over different transports are not compared."""
    try:
        middleware = in_use().middleware
    except ImportError:  # With no ROS, no part that uses a transport can run.
        middleware = "rmw_fastrtps_cpp"
    with transport(stock):
        chosen = Transport.choose(middleware)
    if chosen.over_udp:
        return f"UDP into {chosen.buffer_bytes // 1024} KiB, on {middleware}"
    return "large shared memory" if chosen.our_profile else f"{middleware}'s own"
