"""What every kind of bag holds."""

import struct
from dataclasses import dataclass
from functools import cache
from typing import Any

from amr_trt.core.errors import FrameError
from amr_trt.sources.bags.damage import ZSTD_MAGIC, inflate_bytes

_SAME_BYTES = {"tf/msg/tfMessage": "tf2_msgs/msg/TFMessage"}  # From before tf2.


@dataclass(frozen=True)
class Topic:
    """`type` is as ROS 2 writes it. We can read the encodings `cdr` and `ros1`."""

    name: str
    type: str
    encoding: str = "cdr"

    @classmethod
    def of(cls, name: str, type: str, encoding: str) -> "Topic":
        type = type.replace("/", "/msg/") if type.count("/") == 1 else type
        return cls(name, _SAME_BYTES.get(type, type), encoding)


@dataclass(frozen=True, slots=True)
class Message:
    """`logged_ns` is when the recorder received it, which is not its header's stamp."""

    topic: Topic
    logged_ns: int
    stored: bytes

    def cdr(self) -> bytes:
        """As ROS 2 sends it. Only a message that is wanted pays for this, or fails in it."""
        if self.topic.encoding == "ros1":
            return _from_ros1(self.stored, self.topic.type)
        if not self.stored.startswith(ZSTD_MAGIC):
            return self.stored
        data, whole = inflate_bytes("zstd", self.stored)
        if not whole:
            raise FrameError("the message cannot be decompressed. Copy the bag again.")
        return data


def fields_of(message: Message) -> Any:
    """A standard message as an object with ROS's fields, with no ROS installed."""
    from rosbags.serde import SerdeError  # It is slow to import.

    type = message.topic.type
    try:
        return standard_types().deserialize_cdr(message.cdr(), type)
    except (AssertionError, LookupError, SerdeError, ValueError, struct.error):
        raise FrameError(f"a message is not a whole {type}. Copy the bag again.") from None


@cache
def standard_types() -> Any:
    """A `rosbags` type store. The messages that we use are the same from Humble on."""
    from rosbags.typesys import Stores, get_typestore  # It is slow to import.

    return get_typestore(Stores.ROS2_HUMBLE)


def _from_ros1(data: bytes, type: str) -> bytes:
    from rosbags.serde import SerdeError

    try:
        return bytes(standard_types().ros1_to_cdr(data, type))
    except (AssertionError, LookupError, SerdeError, ValueError, struct.error):
        raise FrameError(f"the message is not a whole {type}. Copy the bag again.") from None
