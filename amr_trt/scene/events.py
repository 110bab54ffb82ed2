"""What goes into the perceiver, and what comes out of it."""

from collections.abc import Callable
from dataclasses import dataclass

from amr_trt.core.results import Result
from amr_trt.scene.depth import Depth
from amr_trt.scene.lens import CameraInfo
from amr_trt.scene.records import Ints, Outputs
from amr_trt.sensors.camera.checks import Glance


@dataclass(slots=True)
class Sighting:
    """A model's result, with all that is needed of its frame, whose pixels may be gone.

    `at_s` is when the frame came, by the perceiver's clock. If `reused_ns` is set, no model ran:
    the tracks of an inference of that age are to stand in.
    """

    result: Result
    at_s: float
    classes: frozenset[int] | None = None  # Those that the model was asked for.
    glance: Glance | None = None
    repeated_s: float | None = None  # For how long the camera has sent only earlier frames.
    age_s: float = 0.0  # From its stamp to its arrival, which a replay does not know.
    reused_ns: int | None = None


@dataclass(slots=True)
class DepthImage:
    """Or, as text, why a message on the depth topic was none."""

    camera: str
    depth: Depth | str


@dataclass(slots=True)
class Calibration:
    camera: str
    info: CameraInfo


@dataclass(slots=True)
class Tracked:
    """A frame's boxes with their IDs. `age_ns` is 0 unless they are predicted."""

    result: Result
    ids: Ints
    age_ns: int


Event = Sighting | DepthImage | Calibration
Output = Tracked | Outputs
Observer = Callable[[Output], None]
