"""The order in which layers go to INT8: in connected runs, since each boundary costs a reformat."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from amr_trt.optimize.quantize.layers import QuantizableLayer

Doubles = NDArray[np.float64]

_BOUNDARY_COST = 0.75  # Of the median layer's multiply-adds.


def boundaries(layers: Sequence[QuantizableLayer], int8: Collection[str]) -> int:
    """The pairs of layers of which one feeds the other, and only one is INT8."""
    return sum((layer.name in int8) != (name in int8) for layer in layers for name in layer.fed_by)


def safest_runs(
    layers: Sequence[QuantizableLayer], damage: Mapping[str, float]
) -> list[list[QuantizableLayer]]:
    """Every layer, in runs. Each gains the most for its damage, given those before it.

    The gain is the multiply-adds, less a cost for each new boundary. So a small layer between two
    INT8 ones is worth taking, and one that would stand alone is not.
    """
    number = {layer.name: index for index, layer in enumerate(layers)}
    work = np.array([layer.multiply_adds for layer in layers], np.float64)
    harm = np.array([damage[layer.name] for layer in layers]) + 1e-12
    links = np.zeros((len(layers), len(layers)))
    for index, layer in enumerate(layers):
        for name in layer.fed_by:
            links[index, number[name]] = links[number[name], index] = 1
    links *= _BOUNDARY_COST * np.median(work)
    gains, runs = work - links.sum(axis=1), []
    left: NDArray[np.intp] = np.arange(len(layers))
    while len(left):
        run = left[_best_run(gains[left], harm[left], links[np.ix_(left, left)])]
        gains += 2 * links[run].sum(axis=0)  # A boundary that a neighbour would have made, it ends.
        left = np.setdiff1d(left, run)
        runs.append([layers[index] for index in run])
    return runs


def _best_run(gains: Doubles, harm: Doubles, links: Doubles) -> NDArray[np.bool_]:
    """A run grows from every layer at once, a row for each, by the neighbour that suits it best."""
    inside, shared = np.eye(len(gains), dtype=bool), links.copy()
    gain, damage = gains.copy(), harm.copy()
    best: NDArray[np.bool_] = inside[0]
    most = -np.inf
    while len(gain):
        if (ratios := gain / damage).max() > most:
            best, most = inside[ratios.argmax()].copy(), ratios.max()
        grown = gain[:, None] + gains + 2 * shared
        # While a run loses, more damage would make its ratio look better.
        merit = np.where(grown > 0, grown / (damage[:, None] + harm), grown * harm)
        merit[inside | (shared == 0)] = -np.inf
        rows = np.flatnonzero(merit.max(axis=1) > -np.inf)
        added = merit[rows].argmax(axis=1)
        gain, damage = grown[rows, added], damage[rows] + harm[added]
        inside, shared = inside[rows], shared[rows] + links[added]
        inside[np.arange(len(rows)), added] = True
    return best
