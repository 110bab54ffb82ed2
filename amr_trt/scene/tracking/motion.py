"""A constant-velocity Kalman filter for many boxes at once, in real time steps.

Centre x, centre y, width and height are filtered apart, so each covariance is three numbers.
Noise is counted in box sizes, so that it suits any resolution and any distance.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Standard deviations, for centre x, centre y, width and height.
JITTER = np.array([0.09, 0.09, 0.15, 0.15])  # Of a detection, in sizes.
FIRST_SPEED = np.array([2.0, 1.0, 0.3, 0.3])  # Of a new track, in sizes a second.
WANDER = np.array([0.55, 0.28, 0.15, 0.15])  # Of the speed, after one second.
# More of that, as a share of the speed: by perspective, fast boxes change pace.
_SWERVES = np.array([0.4, 0.4, 0, 0])

STILL = np.eye(3)  # The homography of a camera that has not moved.

_TO_CENTRED = np.kron([[0.5, -1], [0.5, 1]], np.eye(2))
_TO_CORNERS = np.linalg.inv(_TO_CENTRED)
# The middles of the sides. The hull of the corners would grow with every small roll.
_SIDES = np.array([[-0.5, 0], [0, -0.5], [0.5, 0], [0, 0.5]])


def centred(corners: Floats) -> Floats:
    boxes = corners @ _TO_CENTRED
    np.maximum(boxes[:, 2:], 1.0, out=boxes[:, 2:])
    return boxes


def corners(boxes: Floats) -> Floats:
    return boxes @ _TO_CORNERS


def sizes(boxes: Floats) -> Floats:
    return np.sqrt(boxes[:, 2] * boxes[:, 3])


@dataclass(frozen=True)
class Motion:
    """`state` is 5 x N x 4: box, velocity, and the variances of box, both, and velocity."""

    state: Floats

    @classmethod
    def starting(cls, boxes: Floats, velocity: Floats) -> "Motion":
        state = np.zeros((5, len(boxes), 4))
        state[0], state[1, :, :2], state[2], state[4] = boxes, velocity, JITTER**2, FIRST_SPEED**2
        return cls(state)

    @property
    def boxes(self) -> Floats:
        boxes: Floats = self.state[0]
        return boxes

    @property
    def velocities(self) -> Floats:
        """Of the centres, in pixels a second."""
        return self.state[1, :, :2]

    @property
    def doubt(self) -> Floats:
        """The variance of a detection around each box, in sizes squared."""
        doubt: Floats = self.state[2] + JITTER**2
        return doubt

    def after(self, step_s: float, camera: Floats | None) -> "Motion":
        state = self.state.copy()
        box, velocity, box_var, both_var, velocity_var = state
        wander = (WANDER**2 + (_SWERVES * velocity / sizes(box)[:, None]) ** 2) * step_s
        box += velocity * step_s
        box_var += step_s * (2 * both_var + step_s * (velocity_var + wander / 3))
        both_var += step_s * (velocity_var + wander / 2)
        velocity_var += wander
        np.maximum(box[:, 2:], 1.0, out=box[:, 2:])
        if camera is not None and camera is not STILL:
            box[:] = _warped(box, camera)
        return Motion(state)

    def shift(self, pixels: Floats, step_s: float) -> None:
        """The whole picture moved, and will probably go on so."""
        self.state[0, :, :2] += pixels
        self.state[1, :, :2] += pixels / step_s

    def correct(self, which: NDArray[np.intp], seen: Floats) -> None:
        state = self.state[:, which]
        box, velocity, box_var, both_var, velocity_var = state
        doubt, error = box_var + JITTER**2, seen - box
        box_gain, velocity_gain = box_var / doubt, both_var / doubt
        box += box_gain * error
        velocity += velocity_gain * error
        velocity_var -= velocity_gain * both_var
        state[2:4] *= 1 - box_gain
        self.state[:, which] = state


def _warped(boxes: Floats, homography: Floats) -> Floats:
    points = boxes[:, None, :2] + boxes[:, None, 2:] * _SIDES
    moved = points @ homography[:, :2].T + homography[:, 2]
    moved = moved[..., :2] / np.maximum(moved[..., 2:], 1e-3)  # What is behind goes far off.
    moved = np.minimum(np.maximum(moved, -1e6), 1e6)
    return centred(np.concatenate([moved.min(axis=1), moved.max(axis=1)], 1))
