"""Fast DDS with room for a frame.

Its own shared memory holds 512 KiB, so it loses parts of most 1080p frames and sends them again.
That adds more time, and far more noise, than all that the benchmark sets out to compare.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

from amr_trt.frames.files import shipped_folder

_NETWORK = "<transport_id>network</transport_id>"
_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"


@contextmanager
def transport(stock: bool) -> Iterator[None]:
    """For this process and its children. A robot's own profile may name peers, so it is unset."""
    profile = (shipped_folder("config") / "fastdds.xml").read_text()
    before = os.environ.pop(_VARIABLE, None)
    try:
        with NamedTemporaryFile("w", suffix=".xml") as file:
            file.write("".join(profile.rsplit(_NETWORK, 1)))  # Nothing leaves this machine.
            file.flush()
            if not stock:
                os.environ[_VARIABLE] = file.name
            yield
    finally:
        os.environ.pop(_VARIABLE, None)
        if before is not None:
            os.environ[_VARIABLE] = before
