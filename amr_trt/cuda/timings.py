"""The timing cache, which spares a build from timing layers that an earlier one has timed."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from amr_trt.cuda.recipe import Recipe
from amr_trt.cuda.versions import HAS_TIMING_CACHE, VERSION
from amr_trt.frames.files import atomic_write, cache_folder

FORMAT = 1


@contextmanager
def timing_cache(config: Any, recipe: Recipe, gpu: str) -> Iterator[None]:
    """Around a build. One that is damaged or cannot be saved costs only time."""
    if not (gpu and recipe.timing_cache and HAS_TIMING_CACHE):
        yield
        return
    # It holds each layer's best tactic, which is best only among those that were allowed.
    key = [VERSION, gpu, recipe.optimization_level, recipe.workspace_mib, recipe.build_route]
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
    path, stored = cache_folder() / "timings" / f"{name}.cache", b""
    with suppress(OSError):
        header, _, content = path.read_bytes().partition(b"\n")
        stored = content if header == _header(content) else b""
    timings = config.create_timing_cache(stored)
    if timings is None or not config.set_timing_cache(timings, False):
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    yield
    content = bytes(timings.serialize())
    with suppress(OSError), atomic_write(path) as file:
        file.write(_header(content) + b"\n" + content)


def _header(content: bytes) -> bytes:
    return json.dumps({"format": FORMAT, "sha256": hashlib.sha256(content).hexdigest()}).encode()
