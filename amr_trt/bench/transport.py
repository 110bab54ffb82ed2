"""Fast DDS with room for a frame.

Its own shared memory holds 512 KiB, so it loses parts of most 1080p frames and sends them again.
That adds more time, and far more noise, than all that the benchmark sets out to compare.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
_PROFILE = """<?xml version="1.0" encoding="UTF-8"?>
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large</transport_id>
      <type>SHM</type>
      <maxMessageSize>8388608</maxMessageSize>
      <segment_size>16777216</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="bench" is_default_profile="true">
    <rtps>
      <userTransports><transport_id>large</transport_id></userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
"""


@contextmanager
def transport(stock: bool) -> Iterator[None]:
    """For this process and its children. A robot's own profile may name peers, so it is unset."""
    before = os.environ.pop(_VARIABLE, None)
    try:
        with NamedTemporaryFile("w", suffix=".xml") as file:
            file.write(_PROFILE)
            file.flush()
            if not stock:
                os.environ[_VARIABLE] = file.name
            yield
    finally:
        os.environ.pop(_VARIABLE, None)
        if before is not None:
            os.environ[_VARIABLE] = before
