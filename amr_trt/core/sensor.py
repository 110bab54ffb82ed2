"""What a kind of reading must tell the rooms above, which know no more of it than this."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from amr_trt.core.checks import Checks, Inspector
from amr_trt.core.frame import Frame, Payload
from amr_trt.core.geometry import ROTATIONS
from amr_trt.core.image import Bytes, DeviceImage
from amr_trt.core.kernels import KernelMemory, Kernels
from amr_trt.core.options import AUTO, Auto, setting
from amr_trt.core.results import Tensor

_OUR_OUTPUT = re.compile(
    r"(^|/)(overlay|mask|instances|depth_map|obstacles|clearing|wipe|floor_scan|velocities"
    r"|lidar/filtered)(/compressed\w*|/zstd)?$"
)


def is_our_output(topic: str) -> bool:
    """Some of our results have a sensor's type of message, and must not be taken for one."""
    return bool(_OUR_OUTPUT.search(topic))


@dataclass(frozen=True, kw_only=True)
class RouteSettings:
    """What a camera and a model both have: a share of the GPU, and a watch on their silence."""

    priority: int = setting(
        0, "A higher priority is served first, and paused last.", between=(-100, 100)
    )
    max_rate_hz: float = setting(
        0.0, "The most frames a second to take from each camera, or 0 for all.", between=(0, 1e5)
    )
    deadline_ms: float = setting(
        0.0,
        "Drop a frame whose result is not ready this soon after it came; 0 never does.",
        between=(0, 1e6),
    )
    required: bool = setting(True, "Whether the robot counts as blind without it.")
    timeout_s: float = setting(
        2.0,
        "It is stale after this long with no frame or result. Keep this above its period.",
        between=(0.2, 3600),
    )


@dataclass(frozen=True)
class CameraConfig(RouteSettings):
    name: str = ""
    topic: str = setting(
        "", "The Image or CompressedImage topic. If empty, it is `image`, under the camera's name."
    )
    source: str = setting("", "A camera to open in this process, instead of a topic.")
    frame_id: str = setting(
        "", "The `frame_id` of a `source`'s images. If empty, it is the camera's name."
    )
    width: int = setting(
        0, "The width to ask a `source` for, or 0 to keep its own.", between=(0, 16384)
    )
    height: int = setting(
        0, "The height to ask a `source` for, or 0 to keep its own.", between=(0, 16384)
    )
    fps: float = setting(
        0.0, "The frame rate to ask a `source` for, or 0 to keep its own.", between=(0, 1000)
    )
    publish: bool = setting(True, "Whether a `source` is published on `image` and `camera_info`.")
    rotation: int | Auto = setting(  # noqa: RUF009
        AUTO,
        "Degrees clockwise that turn the image upright. `auto` follows its pose or EXIF tag.",
        ROTATIONS,
    )
    bit_depth: int = setting(
        0, "How many bits a 16-bit encoding uses, or 0 if that is not known.", (0, *range(8, 17))
    )
    models: tuple[str, ...] = setting((), "The models that run on this camera. If empty, all do.")
    frozen_s: float = Checks.frozen_s
    covered_s: float = Checks.covered_s
    max_age_s: float = Checks.max_age_s

    @property
    def turn_deg(self) -> int:
        return 0 if self.rotation == AUTO else self.rotation

    @property
    def exif(self) -> bool:
        """Whether picture files are turned as their EXIF tag says. Even a `rotation` of 0 wins."""
        return self.rotation == AUTO

    @property
    def checks(self) -> Checks:
        return Checks(self.covered_s, self.frozen_s, self.max_age_s)


class ModelInput(ABC):
    """How one model takes a sensor's readings: its float32 input, and the way to fill it."""

    sensor: type["Sensor"]

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.name, self.shape = name, shape

    @abstractmethod
    def fill(self, payload: Any, placement: Any, tensor: Tensor) -> None:
        """On the CPU. This is also the reference for the kernels."""

    def kernels(self, memory: KernelMemory) -> Kernels | None:
        """For one slot on the GPU. With none, `fill` runs on the host, at the cost of a wait."""
        return None

    def placement(self, payload: Any, config: CameraConfig) -> Any:
        """Where readings of this one's shape lie in the input. The task gets it too."""
        return None

    @property
    def geometry(self) -> object:
        """Inputs that are equal in this have the same placements."""
        return self.shape

    def describe(self) -> dict[str, Any]:
        """All that decides the input's values, as `run.json` holds it."""
        return {"input_shape": list(self.shape)}

    def examples(self) -> list[Tensor]:
        """Inputs on which a new engine must give the reference's answer."""
        return [np.random.default_rng(0).random(self.shape, np.float32)]


class Staging:
    """How readings of one shape reach a back end's buffer. It is made once for each shape."""

    read_once = False  # Whether kernels fetch what they need of the payload in one pass.

    def __init__(self, placements: Sequence[Any]) -> None:
        self.placements = placements  # One for each model that takes these readings.

    def fits(self, payload: Any) -> bool:
        return True

    def copy(self, payload: Any, stored: Any) -> None:
        stored.data[:] = payload.data


class JpegDecoder(Protocol):
    """What a back end with a GPU offers to one sensor."""

    name: str  # The library and its version, once it has decoded something.

    def decode(self, data: Bytes) -> DeviceImage | None:
        """BGR or grey. None leaves it to the CPU, which has the last word on a doubtful file."""


class Sensor(ABC):
    """One source of readings. A subclass is a kind of reading."""

    message_types: tuple[str, ...]  # Of ROS, as in `sensor_msgs/msg/Image`.
    readings = "readings"  # What errors call them.
    less_room = "Smaller messages need less room."  # The last advice, where some are lost.
    # Messages of this type may be taken straight into a buffer, as their payload is a view.
    direct_type = ""
    inspector = Inspector

    def __init__(self, config: CameraConfig, jpeg_decoder: JpegDecoder | None = None) -> None:
        self.config, self.jpeg_decoder = config, jpeg_decoder
        self.counts: Counter[str] = Counter()  # Of its own work, for diagnostics.

    @staticmethod
    @abstractmethod
    def read(message: bytes | memoryview, type: str, topic: str, arrived_ns: int) -> Frame:
        """From a message's CDR, or else `FrameError`. The payload may stay compressed."""

    @staticmethod
    @abstractmethod
    def blank() -> Payload:
        """An ordinary reading with nothing in it, to warm a model up with."""

    def prepare(self, frame: Frame) -> None:
        """What the sensor's own thread does for each frame that a model may take.

        A payload that is still compressed after this is decoded when a model starts on it.
        """
        return None

    def staging(self, payload: Any, inputs: Sequence[ModelInput], whole: bool) -> Staging:
        """`whole` says that any of the payload's bytes may be read."""
        return Staging([each.placement(payload, self.config) for each in inputs])
