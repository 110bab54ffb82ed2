"""Whether a grid of brightness shows any shapes.

A blocked lens still gives noise, and light that falls off smoothly. A screen that says "no signal"
still has its caption. So those three are taken away, and what is left is measured.
"""

from functools import lru_cache

import cv2
import numpy as np

from amr_trt.sensors.camera.garbling import Levels

# Smooth light is a polynomial with so many terms along each axis, and leaves at most this share of
# its deviation over. The stiff one keeps more of a dim scene, and the supple one follows glare.
_SHADINGS = ((5, 0.2), (8, 0.03))
# The deviation, in levels, that rounding and compression leave. Without noise they leave bands.
_STEPS, _STEPS_PER_LEVEL, _BANDS, _NOISELESS = 0.35, 0.005, 0.8, 0.25
_BY_CHANCE = 3.5  # The covariance that noise may have, in its variance over the grid's side.
_TEXTURE, _TEXTURE_PER_GRAIN = 3.5, 1.4
_STROKE, _INK = 10.0, 30.0  # Levels from a caption's background: at its faintest, and its clearest.
_LINE_SHARE, _CAPTION_SHARE = 0.105, 0.3  # Of the height: one small line, and all lines together.


def has_shapes(grid: Levels, grain: float) -> bool:
    """`grain` is the mean difference between adjacent pixels of the picture."""
    grid, (rows, columns) = _without_captions(grid, grain), grid.shape
    steps = _BANDS if grain < _NOISELESS else _STEPS
    for terms, left_over in _SHADINGS:
        shading = _smoother(rows, terms) @ grid @ _smoother(columns, terms)
        rest = grid - shading
        variance = _mean_product(rest, rest)
        # Diagonal neighbours share the scene, and not the noise of a pixel, a row or a column.
        shared = _mean_product(rest[1:, 1:], rest[:-1, :-1]) / 2
        shared += _mean_product(rest[1:, :-1], rest[:-1, 1:]) / 2
        mean, deviation = (value.item() for value in cv2.meanStdDev(shading))
        smooth = steps**2 + (_STEPS_PER_LEVEL * mean) ** 2 + (left_over * deviation) ** 2
        if shared > smooth + _BY_CHANCE * variance / rest.size**0.5:
            return True
    # Tiles or a mesh can be too fine for the grid to follow, and yet too coarse for noise.
    return variance > max(_TEXTURE, _TEXTURE_PER_GRAIN * grain) ** 2


def _mean_product(one: Levels, other: Levels) -> float:
    return float(np.vdot(one, other)) / one.size


@lru_cache(maxsize=16)
def _smoother(length: int, terms: int) -> Levels:
    """The symmetric matrix that fits a polynomial to so many samples."""
    basis = np.linalg.qr(np.vander(np.linspace(-1, 1, length), min(terms, length // 3)))[0]
    return np.asarray(basis @ basis.T, np.float32)


def _without_captions(grid: Levels, grain: float) -> Levels:
    """If all strokes lie in a few lines, those are filled in from above and below.

    An edge across the picture, as between floor and wall, has no one background, and stays.
    """
    stroke, height = max(_STROKE, 4 * grain), len(grid)
    across = np.count_nonzero(np.abs(grid[:, 1:] - grid[:, :-1]) > stroke, axis=1)
    busy = np.flatnonzero(across)
    if not 0 < len(busy) <= _CAPTION_SHARE * height:
        return grid
    # A camera writes small lines on its picture. Larger words come on a screen of one colour.
    grid, is_screen = grid.copy(), grid[across == 0].std() < 1 + grain
    for rows in np.split(busy, np.flatnonzero(np.diff(busy) > 3) + 1):
        first, end = max(rows[0] - 1, 0), min(rows[-1] + 2, height)  # With its faint fringe.
        lines = grid[first:end]
        above, below = grid[first - 1 if first else end], grid[end if end < height else first - 1]
        # Letters change from row to row, where a solid thing does not.
        down = np.count_nonzero(np.abs(grid[rows[1:]] - grid[rows[:-1]]) > stroke)
        words = is_screen and 4 * down > across[first:end].sum()
        lettered = words or len(lines) - 2 <= _LINE_SHARE * height
        ink = np.abs(lines - above).max()
        # The background shows between letters. It does not through a strip of floor.
        lettered &= bool((np.abs(grid[rows] - above) < stroke).mean() > 0.25)
        if lettered and ink > max(_INK, 3 * np.abs(below - above).mean()):
            shares = np.arange(1, len(lines) + 1, dtype=np.float32)[:, None] / (len(lines) + 1)
            lines[:] = above + (below - above) * shares
    return grid
