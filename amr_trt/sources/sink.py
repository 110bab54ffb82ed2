"""Where a camera puts its frames. Calls come from the camera's threads, one at a time."""

from typing import Protocol, TypeVar

from amr_trt.frames.frame import Bytes, Frame


class Lease(Protocol):
    @property
    def array(self) -> Bytes:
        """Flat, and at least the size asked for."""


LeaseT = TypeVar("LeaseT", bound=Lease)


class Sink(Protocol[LeaseT]):
    """`Camera.stop` waits for a call in progress, so none of these may block for long."""

    def borrow(self, size: int) -> LeaseT:
        """Memory for one frame. It comes back through exactly one of the next two."""

    def give_back(self, lease: LeaseT) -> None:
        """It was not filled."""

    def offer(self, frame: Frame, lease: LeaseT) -> None:
        """`frame.image.data` starts at `lease.array[0]`. Ownership passes to the sink."""

    def problem(self, message: str) -> None:
        """The source is lost or will not open, or a frame is bad. This repeats while it lasts."""
