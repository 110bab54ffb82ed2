"""The self-test's request and the names of its parts, for processes that load nothing compiled."""

from pathlib import Path
from typing import NamedTuple

READINGS, LEVERS = "sensor readings", "levers"
BUILDS, JPEG = "TensorRT builds", "GPU JPEG"
AGREEMENT, MAPPED, BENCHMARK = "GPU against CPU", "mapped memory", "benchmark"


class SelfTest(NamedTuple):
    """None is the nodes' default."""

    model: str | None = None
    precision: str | None = None
    optimization_level: int | None = None
    images: Path | None = None
    prompts: tuple[str, ...] = ()
