"""The first layers that diverge, overflow or give NaN, and those that add the most error."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.cpu.preprocess import preprocess
from amr_trt.frames.frame import Frame
from amr_trt.frames.geometry import place
from amr_trt.model.description import Model
from amr_trt.optimize.compare.alone import own_errors
from amr_trt.optimize.compare.probes import Graph, Probe
from amr_trt.pipeline.backends import open_backend
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.replay.progress import Progress

Floats = NDArray[np.float32]
Side = tuple[PipelineConfig, Model]

DIVERGED = 0.1
FP16_MAX = 65504.0
_WORTH_BLAME = 0.05
_LISTED = 5


@dataclass
class _Tally:
    signal: float = 0.0
    noise: float = 0.0
    peak: float = 0.0
    nan: bool = False
    infinite: bool = False

    def add(self, before: Floats, after: Floats) -> None:
        finite = np.isfinite(before) & np.isfinite(after)
        self.nan |= bool(np.isnan(before).any() or np.isnan(after).any())
        # An infinity on both sides is meant, as in an attention mask.
        self.infinite |= bool(((np.isinf(before) | np.isinf(after)) & (before != after)).any())
        if finite.any():
            first, second = before[finite].astype(np.float64), after[finite].astype(np.float64)
            self.signal += float(np.square(first).sum())
            self.noise += float(np.square(second - first).sum())
            self.peak = max(self.peak, float(np.abs(first).max()), float(np.abs(second).max()))

    @property
    def error(self) -> float:
        return math.sqrt(self.noise / max(self.signal, 1e-12))


def compare_layers(
    reference: Side, candidate: Side, frames: Sequence[Frame], progress: Progress
) -> dict[str, Any]:
    """Tensors are paired by name and shape."""
    sides = reference, candidate
    if any(model.engine_path for _, model in sides):
        return {"skipped": "A built engine does not show its layers. Give its ONNX file."}
    graphs = [Graph(model) for _, model in sides]
    known = {name: probe.shape for name, probe in graphs[0].probes.items()}
    probes = {name: p for name, p in graphs[1].probes.items() if known.get(name) == p.shape}
    if not probes:
        return {"skipped": "The two graphs have no tensor of the same name and shape."}
    tallies = {name: _Tally() for name in probes}
    inputs = []
    with ExitStack() as stack:
        engines = []
        for (config, _), graph in zip(sides, graphs, strict=True):
            backend = stack.enter_context(closing(open_backend(config)))
            engines.append(backend.plain_engine(graph.exposing(probes), config.models[0].precision))
        for frame in progress(frames, len(frames), "Comparing layers"):
            size = frame.image.width, frame.image.height
            for (config, model), engine in zip(sides, engines, strict=True):
                resize, rotation = model.preprocess.resize, config.cameras[0].rotation
                placement = place(size, model.input_size, resize, rotation)
                frame.image.bit_depth = config.cameras[0].bit_depth
                preprocess(frame.image, placement, model.preprocess, engine.input)
            inputs.append(engines[0].input.copy())
            before, after = (engine.run() for engine in engines)
            for name, probe in probes.items():
                tallies[name].add(before[probe.output], after[probe.output])
    newly_int8 = [name for name, p in probes.items() if p.int8 and not graphs[0].probes[name].int8]
    own = own_errors(reference[1], candidate[1], newly_int8, inputs)
    return {"frames": len(frames), **_findings(probes, tallies, graphs[1].feeders(probes), own)}


def _findings(
    probes: Mapping[str, Probe],
    tallies: Mapping[str, _Tally],
    feeders: Mapping[str, set[str]],
    own: Mapping[str, float],
) -> dict[str, Any]:
    """A fault is listed where it starts, not in each layer that inherits it."""
    rows, nan, overflow = [], [], []
    worst: dict[str, float] = {}
    for name, probe in probes.items():
        tally, inputs = tallies[name], [tallies[feeder] for feeder in feeders[name]]
        # Against all that came before, as an error dips and returns from one layer to the next.
        inherited = max((worst[feeder] for feeder in feeders[name]), default=0)
        worst[name] = max(inherited, tally.error)
        row: dict[str, Any] = {
            "layer": probe.layer,
            "operator": probe.operator,
            "int8": probe.int8,
            "error": round(tally.error, 5),
            "own_error": round(own.get(name, worst[name] - inherited), 5),
            "peak": float(f"{tally.peak:.5g}"),
        }
        rows.append(row)
        if tally.nan and not any(t.nan for t in inputs):
            nan.append(row)
        if _overflows(tally) and not any(_overflows(t) or t.nan for t in inputs):
            overflow.append(row)
    # Where some layers are INT8, the others only pass on or magnify what those did.
    suspects = [row for name, row in zip(probes, rows, strict=True) if name in own] or rows
    suspects = sorted(suspects, key=lambda row: -row["own_error"])[:_LISTED]
    return {
        "first_nan": nan[:_LISTED],
        "first_overflow": overflow[:_LISTED],
        "first_diverged": [row for row in rows if row["error"] > DIVERGED][:_LISTED],
        "to_blame": [row for row in suspects if row["own_error"] > _WORTH_BLAME],
        "all": rows,
    }


def _overflows(tally: _Tally) -> bool:
    return tally.infinite or tally.peak > FP16_MAX
