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
        SCORE_SLACK,
        "A box that comes or goes this close above the score threshold is only flicker.",
        between=(0, 1),
    )
    min_iou: float = setting(
        0.85, "A box has moved if its IoU with its golden one is below this.", between=(0, 1)
    )
    sure_score: float = setting(
        0.6,
        "A single missing object with a score above this fails the run. With 1, only a labelled "
        "person does.",
        between=(0, 1),
    )
    max_missing: float = setting(
        1.0, "The percent of the golden run's objects that may be missing.", between=(0, 100)
    )
    max_new: float = setting(
        1.0, "How many objects may be new, in percent of the golden run's.", between=(0, 100)
    )
    max_relabelled: float = setting(
        2.0,
        "The percent of the golden run's objects that may have another label.",
        between=(0, 100),
    )
    max_moved: float = setting(
        4.0, "The percent of the golden run's objects that may have moved.", between=(0, 100)
    )
    max_class_missing: float = setting(
        25.0,
        "The percent of one class that may be missing or relabelled. With 100, a class may vanish.",
        between=(0, 100),
    )
    max_one_way: float = setting(
        MOST_ONE_WAY,
        "The percent of the objects that may flicker one way, or 100 for any.",
        between=(0, 100),
    )
    max_score_drift: float = setting(
        0.05,
        "How far scores may change on average, and how far one class's mean may drift.",
        between=(0, 1),
    )
    max_accuracy_drop: float = setting(
        1.0, "With `labels`: the points by which mAP, or a mask's IoU, may fall.", between=(0, 100)
    )
    max_latency_ms: float = setting(
        0.0,
        "A budget for the 99th percentile of latency, or 0 for none. It needs no golden run.",
        between=(0, 1e6),
    )
    max_gap_s: float = setting(
        0.5,
        "How long a camera's CameraInfo, pose or depth may be missing, or not fit.",
        between=(0, 1e6),
    )
    max_mask_change: float = setting(
        2.0,
        "The percent of a mask's pixels that may have another label in one frame.",
        between=(0, 100),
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
        0.2, "How far a 3D box or an obstacle may move, within 4 m of the camera.", between=(0, 100)
    )
    max_velocity_change_mps: float = setting(
        0.3, "How far a velocity may differ, within 4 m of the camera.", between=(0, 100)
    )
    max_speed_rise: float = setting(
        10.0, "The percentage points by which the speed limit may be higher.", between=(0, 100)
    )
    max_speed_fall: float = setting(
        35.0, "The percentage points by which the speed limit may be lower.", between=(0, 100)
    )
    max_tag_shift_px: float = setting(
        1.0,
        "How far a tag's corner may move. For each pixel, its pose may move 1% and turn 3°.",
        between=(0, 1000),
    )
    max_changed_frames: float = setting(
        5.0,
        "The percent of frames that may be beyond one tolerance for masks, the scene or tags, or "
        "100 for any.",
        between=(0, 100),
    )
    max_id_switches: float = setting(
        10.0,
        "How many more ID switches there may be, in percent of the golden run's tracks.",
        between=(0, 100),
    )


TOLERANCE_OPTIONS = options_of(Tolerances)
