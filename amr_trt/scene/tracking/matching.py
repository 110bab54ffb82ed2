"""Which detection continues which track.

Overlap would not do: at 7 fps a small box need not touch its last place. A pair is rated by how
likely its four sides are under the track's own uncertainty.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from amr_trt.scene.tracking.motion import Floats, corners, sizes

Indices = NDArray[np.intp]

GATE = 11.5  # What a pair is worth before its costs.
TAIL = 4.0  # Student's degrees of freedom: one side may be far off, cut by an edge or an object.
SHAPE_COST = 3.0  # Of a width or height that grows e-fold.
PAN_COST, REACH_COST = 4.5, 3.0  # Of supposing any shift, and the largest.
MAX_PAN_PX_S = 3000.0  # 2 rad/s, at 1080p with a 65 degree lens.
_GUESSES, _VOTERS = 48, 16


def worth(boxes: Floats, doubt: Floats, seen: Floats) -> Floats:
    """Tracks x detections: a log likelihood, above 0 where the two can be one object.

    `boxes` may have leading axes, for several guesses at once.
    """
    side_var = doubt[:, :2] + doubt[:, 2:] / 4
    area = sizes(boxes.reshape(-1, 4)).reshape(*boxes.shape[:-1], 1) * sizes(seen)
    ours, theirs = corners(boxes).swapaxes(-1, -2), corners(seen).T
    misfits = (ours[..., None] - theirs[:, None]) ** 2  # Sides x tracks x detections.
    misfits /= area[..., None, :, :] * (TAIL * side_var.T[[0, 1, 0, 1], :, None])
    misfit = (misfits + 1).prod(-3)
    # However unsure its place, a box keeps its size.
    growth = np.abs(np.log(boxes[..., None, 2:]) - np.log(seen[:, 2:]))
    vague = np.log(side_var.prod(axis=1) / 1e-4)[:, None] / 2
    result: Floats = GATE - (TAIL + 1) / 2 * np.log(misfit) - vague
    result -= SHAPE_COST * (growth[..., 0] + growth[..., 1])
    return result


def assign(values: Floats) -> tuple[Indices, Indices]:
    """The pairs of track and detection with the largest sum, none of them worthless."""
    tracks, detections = linear_sum_assignment(np.maximum(values, 0), maximize=True)
    good = values[tracks, detections] > 0
    return tracks[good], detections[good]


def common_shift(
    boxes: Floats, doubt: Floats, seen: Floats, same_class: NDArray[np.bool_], step_s: float
) -> Floats | None:
    """How far the picture moved, if one shift of all boxes explains the detections much better.

    Each pair of boxes that look alike proposes a shift, and the first few tracks vote.
    """
    boxes, doubt, same_class = boxes[:_VOTERS], doubt[:_VOTERS], same_class[:_VOTERS]
    shifts = seen[:, :2] - boxes[:, None, :2]
    reach = np.hypot(shifts[..., 0], shifts[..., 1]) / (MAX_PAN_PX_S * step_s)
    unlike = np.abs(np.log(seen[:, 2:] / boxes[:, None, 2:])).sum(axis=2)
    possible = same_class & (reach < 1) & (unlike < 0.7)
    if not possible.any():
        return None
    likeliest = np.argsort((unlike + reach)[possible])[:_GUESSES]
    guesses = np.zeros((len(likeliest) + 1, 4))  # The first is that nothing moved.
    guesses[1:, :2] = shifts[possible][likeliest]
    votes = (worth(boxes + guesses[:, None], doubt, seen) * same_class).clip(0).max(axis=2)
    support = votes.sum(axis=1)
    support[1:] -= PAN_COST + REACH_COST * reach[possible][likeliest]
    best = support.argmax()
    return guesses[best, :2] if best else None
