"""A camera as a sensor: its messages, and their way into a buffer."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from amr_trt.core.encodings import BAYER, TWO_PLANES
from amr_trt.core.frame import Frame
from amr_trt.core.geometry import Placement
from amr_trt.core.image import DeviceImage, Image
from amr_trt.core.sensor import ModelInput, Sensor, Staging
from amr_trt.sensors.camera.checks import PictureInspector
from amr_trt.sensors.camera.compressed import CompressedPicture, decode
from amr_trt.sensors.camera.messages import COMPRESSED_IMAGE, IMAGE, unpack_compressed, unpack_image

ON_GPU, ON_CPU = "jpeg_on_gpu", "jpeg_on_cpu"  # Among a camera's `counts`.


class CameraSensor(Sensor):
    message_types = (IMAGE, COMPRESSED_IMAGE)
    readings = "images in colour or grey"
    less_room = "Smaller or compressed frames need less room."
    direct_type = IMAGE
    inspector = PictureInspector

    @staticmethod
    def read(message: bytes | memoryview, type: str, topic: str, arrived_ns: int) -> Frame:
        unpack = unpack_image if type == IMAGE else unpack_compressed
        return unpack(message, topic, arrived_ns)

    @staticmethod
    def blank() -> Image:
        return Image.from_array(np.full((480, 640, 3), 128, np.uint8))

    def prepare(self, frame: Frame) -> None:
        """Decoding here overlaps with the model's work on the last frame."""
        if isinstance(came := frame.payload, CompressedPicture):
            frame.payload = decode(came.data, came.format, self.jpeg_decoder)
            frame.compressed = came
            if came.is_jpeg:
                on_gpu = isinstance(frame.payload, DeviceImage)
                self.counts.update({ON_GPU: int(on_gpu), ON_CPU: int(not on_gpu)})
        frame.image.bit_depth = self.config.bit_depth

    def staging(self, payload: Image, inputs: Sequence[ModelInput], whole: bool) -> Staging:
        placements = [each.placement(payload, self.config) for each in inputs]
        return _PictureStaging(payload, placements, whole)


class _PictureStaging(Staging):
    """Shrinking 1080p to 416 reads 43% of the rows, so only those are copied."""

    def __init__(self, image: Image, placements: Sequence[Placement], whole: bool) -> None:
        super().__init__(placements)
        self._shape = image.width, image.height, image.layout
        self.read_once, self._rows = not whole, None
        if not whole and image.layout not in BAYER | TWO_PLANES:  # These read other rows too.
            rows = np.logical_or.reduce([placement.sampled_rows() for placement in placements])
            self._rows = rows if rows.mean() < 0.75 else None

    def fits(self, payload: Image) -> bool:
        return self._shape == (payload.width, payload.height, payload.layout)

    def copy(self, payload: Image, stored: Image) -> None:
        if self._rows is None:
            super().copy(payload, stored)
        else:
            row = _row_type(payload.step)
            np.copyto(stored.data.view(row), payload.data.view(row), where=self._rows)


@lru_cache(maxsize=16)
def _row_type(step: int) -> np.dtype[np.void]:
    return np.dtype((np.void, step))
