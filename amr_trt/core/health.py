"""What the pipeline and the watchdog tell each other."""

from dataclasses import dataclass
from enum import Enum

CAMERA, LIDAR, MODEL = "camera", "lidar", "model"
LOWEST_PRIORITY = -100


class State(Enum):
    """From best to worst."""

    OK = "ok"
    DEGRADED = "degraded"  # Results still come, and something is wrong.
    PAUSED = "paused"  # On purpose: standby, an inactive node, or a rung.
    STARTING = "starting"  # Until its first result.
    BUILDING = "building"
    STALE = "stale"  # No fresh results come.
    FAILED = "failed"


class Fault(Enum):
    NONE = ""
    SILENT = "silent"
    FROZEN = "frozen"
    COVERED = "covered"
    FEATURELESS = "featureless"  # As `covered`, in any other colour than black.
    GARBLED = "garbled"  # The pixels are no picture of the stated encoding.
    BIT_DEPTH = "bit_depth"
    OLD_STAMPS = "old_stamps"
    FUTURE_STAMPS = "future_stamps"
    BACKWARD_STAMPS = "backward_stamps"
    MALFORMED = "malformed"
    BAD_OUTPUT = "bad_output"  # NaN, above all.
    MISSED_DEADLINES = "missed_deadlines"
    NO_RESULTS = "no_results"
    NO_SCENE = "no_scene"  # Results come, and cannot be placed around the robot.
    BAD_CALIBRATION = "bad_calibration"  # No camera that gives these images can have it.
    BAD_POSE = "bad_pose"  # The floor is not where the camera's pose puts it.
    BAD_ODOMETRY = "bad_odometry"  # Two publishers of it disagree.
    BAD_ALIGNMENT = "bad_alignment"  # Depth does not fit its picture.
    BAD_DEPTH = "bad_depth"  # Depth is frozen, loops, or is all holes.
    BAD_SCALE = "bad_scale"  # The floor contradicts the depth's unit or the camera's height.
    NO_VIEW = "no_view"  # A frame gives neither marks nor a ray.
    GPU_ERROR = "gpu_error"
    GPU_HUNG = "gpu_hung"
    CRASHED = "crashed"


@dataclass(frozen=True)
class Problem:
    """Why an input shows nothing to drive on."""

    fault: Fault
    reason: str  # Whole sentences: the cause and the fix.


@dataclass(frozen=True)
class Part:
    """A camera, a lidar or a model. The only one of its kind has an empty `name`."""

    kind: str
    name: str
    state: State
    fault: Fault = Fault.NONE
    reason: str = ""
    required: bool = True  # A model is, if a required camera feeds it and no rung has paused it.
    completed: int = 0  # Results that were published.
    precision: str = ""  # A model's variant that runs now,
    variants: tuple[str, ...] = ()  # and all those that a rung can choose from.
    file: str = ""  # The running variant's, as it was configured or as an update named it,
    sha256: str = ""  # and the hash of its weights.

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}".strip()

    @property
    def working(self) -> bool:
        return self.state in (State.OK, State.DEGRADED)


@dataclass(frozen=True)
class Order:
    """What a rung asks of the pipeline. The defaults ask for nothing."""

    rung: str = ""  # Its name.
    precision: str = ""  # A model that has no such variant runs as it was configured.
    max_rate_hz: float = 0.0  # For each camera; 0 for no cap.
    pause_below: int = LOWEST_PRIORITY  # Models of a lower priority, but never a camera's last.
    hot: bool = False  # No engine is built.


@dataclass(frozen=True)
class Health:
    parts: tuple[Part, ...]
    order: Order = Order()  # The one in force.
    standby: bool = False

    @property
    def seeing(self) -> bool:
        """Whether the robot may drive on the results."""
        has_eyes = any(part.working for part in self.parts if part.kind == CAMERA)
        return has_eyes and all(part.working for part in self.parts if part.required)
