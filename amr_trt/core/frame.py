"""One reading of a sensor, with the header that came with it."""

import time
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.core.image import Bytes, DeviceImage, DevicePixels, Image


class Payload(Protocol):
    """What a sensor read, such as an `Image`."""

    @property
    def data(self) -> Bytes:
        """All its bytes, flat."""

    def stored_in(self, memory: Bytes) -> "Payload":
        """The same description, over the start of other memory. Nothing is copied."""

    def decoded(self) -> "Payload":
        """Itself, unless it is compressed. Damage raises `FrameError`."""

    def to_bgr(self) -> Bytes:
        """A picture of it, for overlays and reports."""


@dataclass(slots=True)
class Frame:
    """`arrived_ns` is on the monotonic clock, since the clock behind `stamp_ns` can jump."""

    payload: Payload
    stamp_ns: int = 0
    frame_id: str = "camera"
    source: str = ""
    arrived_ns: int = field(default_factory=time.monotonic_ns)
    compressed: Payload | None = None  # As it came, if its sensor has decoded it.

    @property
    def image(self) -> Image:
        """For work that only pictures allow."""
        if not isinstance(image := self.decode(), Image):
            raise UserError(f"{self.source} holds no pictures, and this needs a camera's.")
        return image

    @property
    def on_gpu(self) -> DevicePixels | None:
        """The memory of a payload that was decoded there, and so needs no buffer."""
        payload = self.payload
        return (
            payload.pixels if isinstance(payload, DeviceImage) and payload.pixels.address else None
        )

    def decode(self) -> Payload:
        self.payload = self.payload.decoded()
        return self.payload

    def hollow(self) -> "Frame":
        """Its header and its payload's description, without the bytes."""
        return replace(self, payload=self.payload.stored_in(np.empty(0, np.uint8)))

    def kept(self) -> "Frame":
        """One that outlasts the buffer which its payload may lie in."""
        if isinstance(self.payload, DeviceImage) or not (data := self.payload.data).flags.writeable:
            return self
        data = data.copy()
        data.flags.writeable = False
        return replace(self, payload=self.payload.stored_in(data))
