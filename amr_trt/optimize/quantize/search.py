"""How many layers go to INT8, taking first those that cost the least for their work."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from amr_trt.optimize.quantize.layers import Layer


def safest_first(layers: Sequence[Layer], damage: Mapping[str, float]) -> list[Layer]:
    return sorted(layers, key=lambda layer: damage[layer.name] / layer.multiply_adds)


def how_many(damages: Sequence[float], passes: Callable[[int], bool]) -> int:
    """At least 1, even if that fails, since a model with no INT8 is not a result.

    Trials are noisy, so bisection ends on a count that passed by luck, next to one that failed.
    The answer therefore does at most half the damage of that failure.
    """
    good, bad = 1, len(damages)
    if passes(bad):
        return bad
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if passes(middle) else (good, middle)
    allowed = sum(damages[:bad]) / 2
    return max(sum(total <= allowed for total in accumulate(damages[:good])), 1)
