"""The robot's outline on the floor, in the base frame."""

import json

import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.scene.records import Floats

_PADDING_M = 0.02  # Nav2 pads a footprint by a little less.
# No more, or the collision monitor would let the robot creep after a mark that keeps giving way.
_OUTSIDE_M = 0.025
_MOST_CORNERS = 64


class Footprint:
    """`text` is as Nav2 writes one. If it is empty, the robot is round."""

    def __init__(self, text: str, radius_m: float) -> None:
        turns = np.linspace(0, 2 * np.pi, 24, endpoint=False)
        circle = radius_m / np.cos(turns[1] / 2) * np.stack([np.cos(turns), np.sin(turns)], -1)
        self.corners_m: Floats = circle if text.strip() in ("", "[]") else _parsed(text)
        self.reach_m = float(np.hypot(*self.corners_m.T).max())
        self._sides = np.roll(self.corners_m, -1, 0) - self.corners_m
        x, y = self.corners_m.T
        turning = np.sign((x * self._sides[:, 1] - y * self._sides[:, 0]).sum())
        self._lengths_m = np.hypot(*self._sides.T)
        self._normals = turning * self._sides[:, ::-1] * (1, -1) / self._lengths_m[:, None]

    def pushed_out(self, places_m: Floats) -> Floats:
        """Each of those inside goes to just beyond the nearest point of the outline."""
        x, y = places_m.T
        near = np.flatnonzero(x * x + y * y < (self.reach_m + _PADDING_M) ** 2)
        if not len(near):
            return places_m
        offsets = places_m[near, None] - self.corners_m
        shares = ((offsets * self._sides).sum(2) / self._lengths_m**2).clip(0, 1)
        away = offsets - shares[..., None] * self._sides
        apart_m = np.hypot(away[..., 0], away[..., 1])
        each, side = np.arange(len(near)), apart_m.argmin(1)
        # Seen from inside, the outline goes once round.
        angles = np.arctan2(offsets[..., 1], offsets[..., 0])
        turns = (np.roll(angles, -1, 1) - angles + np.pi) % (2 * np.pi) - np.pi
        inside = (np.abs(turns.sum(1)) > np.pi) | (apart_m[each, side] < _PADDING_M)
        moves = _OUTSIDE_M * self._normals[side] - away[each, side]
        pushed_m = places_m.copy()
        pushed_m[near[inside]] += moves[inside]
        return pushed_m


def _parsed(text: str) -> Floats:
    try:
        corners: Floats = np.array(json.loads(text), float)
    except (ValueError, TypeError, RecursionError):
        corners = np.zeros(0)
    if corners.ndim == 2 and corners.shape[1] == 2 and (np.abs(corners) < 20).all():
        corners = corners[(corners != np.roll(corners, 1, 0)).any(1)]  # Some close the outline.
        if 3 <= len(corners) <= _MOST_CORNERS and np.linalg.matrix_rank(corners - corners[0]) == 2:
            return np.array(corners)
    raise UserError(
        f"`footprint` is {text[:60]!r}; expected 3 to {_MOST_CORNERS} corners in metres, as Nav2 "
        "has them, such as '[[0.4, 0.3], [0.4, -0.3], [-0.4, -0.3], [-0.4, 0.3]]'."
    )
