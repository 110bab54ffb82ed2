"""Timing engines against each other."""

import statistics
import time
from collections.abc import Callable, Sequence

_ROUNDS, _WARM_ROUNDS = 21, 4
_ROUND_S, _LEAST_RUNS = 0.04, 5


def time_in_turns(engines: Sequence[Callable[[], object]]) -> list[list[float]]:
    """For each, every round's median in ms. They take turns, so heat and clocks treat all alike."""
    rounds = [[_round_ms(run) for run in engines] for _ in range(_WARM_ROUNDS + _ROUNDS)]
    return [list(times) for times in zip(*rounds[_WARM_ROUNDS:], strict=True)]


def _round_ms(run: Callable[[], object]) -> float:
    times: list[float] = []
    end = time.perf_counter() + _ROUND_S
    while (started := time.perf_counter()) < end or len(times) < _LEAST_RUNS:
        run()
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)
