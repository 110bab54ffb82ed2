"""Get a grabbed frame out of OpenCV and into a sink's memory."""

import math
from collections.abc import Callable
from typing import Any

import cv2

from amr_trt.frames.errors import FrameError
from amr_trt.frames.frame import Bytes, Frame, Image
from amr_trt.sources.compressed import decode
from amr_trt.sources.pixels import to_image
from amr_trt.sources.sink import Lease, Sink


class Filler:
    """OpenCV writes in place only to an array of the right shape, so expect the last frame's."""

    def __init__(self, sink: Sink[Any]) -> None:
        self._sink = sink
        self._shape: tuple[int, ...] | None = None

    def deliver(self, capture: cv2.VideoCapture, frame_of: Callable[[Image], Frame]) -> None:
        lease: Lease | None = None
        try:
            view = None
            if self._shape:
                size = math.prod(self._shape)
                lease = self._sink.borrow(size)
                view = lease.array[:size].reshape(self._shape)
            image, in_place = self._retrieve(capture, view)
            if lease is not None and lease.array.size < image.data.size:
                small, lease = lease, None
                self._sink.give_back(small)
            if lease is None:
                lease = self._sink.borrow(image.data.size)
            stored = image.stored_in(lease.array)
            if not in_place:
                stored.data[:] = image.data
            frame = frame_of(stored)
            filled, lease = lease, None
            self._sink.offer(frame, filled)
        finally:
            if lease is not None:
                self._sink.give_back(lease)

    def _retrieve(self, capture: cv2.VideoCapture, view: Bytes | None) -> tuple[Image, bool]:
        retrieved, pixels = capture.retrieve(view)
        if not retrieved or pixels is None:
            raise FrameError("a frame could not be decoded. Check the camera and its link.")
        self._shape = None
        if pixels.ndim == 2 and pixels.shape[0] == 1:  # How OpenCV hands over undecoded bytes.
            return decode(pixels.reshape(-1).view("u1")), False
        image = to_image(pixels)
        self._shape = pixels.shape
        return image, pixels is view
