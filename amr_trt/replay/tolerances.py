"""How far a run may differ from its golden. The table serves flags and suite files alike."""

from dataclasses import dataclass

from amr_trt.core.options import options_of, setting
from amr_trt.tasks.boxes.comparison import (
    SCORE_SLACK,
)
from amr_trt.tasks.boxes.people import MOST_ONE_WAY


@dataclass(frozen=True)
class Tolerances:
    score_margin: float = setting(
        SCORE_SLACK, "A change this close above the score threshold is flicker.", between=(0, 1)
    )
    min_iou: float = setting(
        0.85, "A box that overlaps its golden one less has moved.", between=(0, 1)
    )
    sure_score: float = setting(
        0.6,
        "One missing object above this score fails. With 1, not even a person does.",
        between=(0, 1),
    )
    max_missing: float = setting(1.0, "Percent of the golden run's objects.", between=(0, 100))
    max_new: float = setting(1.0, "Percent of the golden run's objects.", between=(0, 100))
    max_relabelled: float = setting(2.0, "Percent of the golden run's objects.", between=(0, 100))
    max_moved: float = setting(4.0, "Percent of the golden run's objects.", between=(0, 100))
    max_class_missing: float = setting(
        25.0, "Percent of one class that may be missing or relabelled.", between=(0, 100)
    )
    max_one_way: float = setting(
        MOST_ONE_WAY,
        "Percent of the objects that may flicker one way; 100 for any.",
        between=(0, 100),
    )
    max_score_drift: float = setting(
        0.05, "Of the mean score, overall and in each class.", between=(0, 1)
    )
    max_accuracy_drop: float = setting(
        1.0, "With `labels`: the points by which mAP, or a mask's IoU, may fall.", between=(0, 100)
    )
    max_latency_ms: float = setting(
        0.0, "A budget for the 99th percentile; 0 for none.", between=(0, 1e6)
    )
    max_gap_s: float = setting(
        0.5, "How long CameraInfo, pose or depth may be missing, or not fit.", between=(0, 1e6)
    )
    max_mask_change: float = setting(
        2.0, "Percent of a mask's pixels in one frame.", between=(0, 100)
    )
    max_instance_change: float = setting(
        10.0, "The percent of one object's mask that may change.", between=(0, 100)
    )
    max_keypoint_shift: float = setting(
        5.0, "How far a keypoint may move, in percent of its box's longer side.", between=(0, 100)
    )
    max_depth_change: float = setting(
        5.0, "A depth map's pixel has changed if it is this many percent off.", between=(0, 100)
    )
    max_shift_m: float = setting(
        0.2, "Of a 3D box, or the edge of free space, within 4 m.", between=(0, 100)
    )
    max_velocity_change_mps: float = setting(0.3, "Of a 3D box within 4 m.", between=(0, 100))
    max_speed_rise: float = setting(
        10.0, "Points of percent that the speed limit may be higher.", between=(0, 100)
    )
    max_speed_fall: float = setting(
        35.0, "Points of percent that the speed limit may be lower.", between=(0, 100)
    )
    max_tag_shift_px: float = setting(
        1.0, "Of a tag's corner. Its pose may move 1% and turn 3° for each.", between=(0, 1000)
    )
    max_changed_frames: float = setting(
        5.0, "Percent of frames that may be beyond each of those nine.", between=(0, 100)
    )
    max_id_switches: float = setting(
        10.0, "More ID switches, as a percent of the golden run's tracks.", between=(0, 100)
    )


TOLERANCE_OPTIONS = options_of(Tolerances)
