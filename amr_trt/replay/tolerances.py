"""How far a run may differ from its golden. The table serves flags and suite files alike."""

from dataclasses import dataclass

from amr_trt.frames.options import Option
from amr_trt.scene.losses import MOST_ONE_WAY, SCORE_SLACK


@dataclass(frozen=True)
class Tolerances:
    score_margin: float = SCORE_SLACK
    min_iou: float = 0.85
    sure_score: float = 0.6
    max_missing: float = 1.0
    max_new: float = 1.0
    max_relabelled: float = 2.0
    max_moved: float = 4.0
    max_class_missing: float = 25.0
    max_one_way: float = MOST_ONE_WAY
    max_score_drift: float = 0.05
    max_latency_ms: float = 0.0
    max_gap_s: float = 0.5
    max_mask_change: float = 2.0
    max_shift_m: float = 0.2
    max_velocity_change_mps: float = 0.3
    max_speed_rise: float = 10.0
    max_speed_fall: float = 35.0
    max_changed_frames: float = 5.0
    max_id_switches: float = 10.0


_MEANINGS = {
    "score_margin": (1, "A change this close above the score threshold is flicker."),
    "min_iou": (1, "A box that overlaps its golden one less has moved."),
    "sure_score": (1, "One missing object above this score fails. With 1, not even a person does."),
    "max_missing": (100, "Percent of the golden run's objects."),
    "max_new": (100, "Percent of the golden run's objects."),
    "max_relabelled": (100, "Percent of the golden run's objects."),
    "max_moved": (100, "Percent of the golden run's objects."),
    "max_class_missing": (100, "Percent of one class that may be missing or relabelled."),
    "max_one_way": (100, "Percent of the objects that may flicker one way; 100 for any."),
    "max_score_drift": (1, "Of the mean score, overall and in each class."),
    "max_latency_ms": (1e6, "A budget for the 99th percentile; 0 for none."),
    "max_gap_s": (1e6, "How long CameraInfo, pose or depth may be missing, or not fit."),
    "max_mask_change": (100, "Percent of a mask's pixels in one frame."),
    "max_shift_m": (100, "Of a 3D box, or the edge of free space, within 4 m."),
    "max_velocity_change_mps": (100, "Of a 3D box within 4 m."),
    "max_speed_rise": (100, "Points of percent that the speed limit may be higher."),
    "max_speed_fall": (100, "Points of percent that the speed limit may be lower."),
    "max_changed_frames": (100, "Percent of frames that may be beyond each of those five."),
    "max_id_switches": (100, "More ID switches, as a percent of the golden run's tracks."),
}
TOLERANCE_OPTIONS = {
    key: Option(float, getattr(Tolerances, key), meaning, between=(0, most))
    for key, (most, meaning) in _MEANINGS.items()
}
