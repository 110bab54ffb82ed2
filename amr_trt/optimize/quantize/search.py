"""How many layers go to INT8, taking first those that cost the least for their work."""

from collections.abc import Callable, Mapping, Sequence

from amr_trt.optimize.quantize.layers import Layer


def safest_first(layers: Sequence[Layer], damage: Mapping[str, float]) -> list[Layer]:
    return sorted(layers, key=lambda layer: damage[layer.name] / layer.multiply_adds)


def most_that_pass(count: int, passes: Callable[[int], bool]) -> int:
    """By bisection. It is 1 even if that fails, since a model with no INT8 is not a result."""
    if passes(count):
        return count
    good, bad = 1, count
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if passes(middle) else (good, middle)
    return good
