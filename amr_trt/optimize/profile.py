"""`amr-trt profile`: where an engine's time goes, and in what precision."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from amr_trt.core.image import Image
from amr_trt.core.sensor import CameraConfig
from amr_trt.engines.choice import exact_plan
from amr_trt.engines.layers import EngineLayer
from amr_trt.optimize.timing import time_in_turns
from amr_trt.pipeline.backends import load_for, open_gpu
from amr_trt.pipeline.config import PipelineConfig

_RUNS = 50

Report = dict[str, Any]


def profile(config: PipelineConfig, details: bool) -> Report:
    """Only a plan that was built with `details` tells its precisions, so that is another plan."""
    (settings,) = config.models
    model = load_for(config, settings)
    picture = model.picture
    pixels = np.random.default_rng(0).integers(0, 256, (*picture.size[::-1], 3), np.uint8)
    noise = Image.from_array(pixels)
    with closing(open_gpu(config)) as backend:
        from amr_trt.backends.cuda.stopwatch import GpuStopwatch  # It loads CUDA.

        chosen = plan = backend.plan(model, settings.precision)
        if details and not model.engine_path and settings.dla_core < 0:
            plan = exact_plan(model, replace(chosen.recipe, layer_details=True), backend.target)
        engine = backend.engine(model, plan)
        with closing(backend.runner(model, plan, 0, {})) as runner:
            (rounds,) = time_in_turns([GpuStopwatch(backend.device, runner.slots).run_engine])
        plain = backend.plain(model, plan)
        picture.fill(noise, picture.placement(noise, CameraConfig()), plain.input)
        runs = plain.time_layers(_RUNS)
        with backend.device.current():
            layers = engine.layers()
    return {
        "format_version": 1,
        "model": model.name,
        "plan": str(plan.path),
        **plan.key.facts(),
        "route": chosen.route,
        "engine_ms": statistics.median(rounds),
        "fell_back": engine.fell_back,
        **summarise(layers, runs),
    }


def summarise(layers: Sequence[EngineLayer], runs: Sequence[Sequence[tuple[str, float]]]) -> Report:
    """The inspector and the profiler share only names, which need not be unique."""
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(runs))
    for index, run in enumerate(runs):
        for name, ms in run:
            times[name][index] += ms
    namesakes = Counter(layer.name for layer in layers)
    rows: list[Report] = [
        {
            **asdict(layer),
            "reformat": layer.is_reformat,
            "ms": statistics.median(times.get(layer.name, [0.0])) / (namesakes[layer.name] or 1),
        }
        for layer in (*layers, *(EngineLayer(name) for name in times if name not in namesakes))
    ]
    groups = defaultdict(list)
    for row in rows:
        groups["reformat" if row["reformat"] else row["precision"] or "unknown"].append(row)
    totals = {
        name: {
            "layers": len(group),
            **{k: sum(r[k] for r in group) for k in ("ms", "multiply_adds")},
        }
        for name, group in groups.items()
    }
    return {"layers": rows, "totals": totals}


def table(report: Report) -> str:
    total_ms = sum(row["ms"] for row in report["layers"])
    work = sum(row["multiply_adds"] for row in report["layers"])
    lines = [f"{'ms':>7}  {'share':>6}  {'precision':10}  layer"]
    for row in report["layers"]:
        precision = ">".join(dict.fromkeys((row["precision"], row["output_precision"]))) or "?"
        what = row["name"]
        if row["reformat"]:
            what = f"reformat: {what}"
        elif len(row["nodes"]) > 1:
            what = f"fused: {' + '.join(row['nodes'])}"
        what = what if len(what) <= 120 else f"{what[:119]}…"
        lines.append(
            f"{row['ms']:7.4f}  {row['ms'] / (total_ms or 1):6.1%}  {precision:10}  {what}"
        )
    lines.append("")
    for name, group in sorted(report["totals"].items()):
        share = f", {group['multiply_adds'] / work:.1%} of convolutions' work" if work else ""
        lines.append(f"{name}: {group['layers']} layers, {group['ms']:.3f} ms{share}")
    lines.append(
        f"The whole engine takes {report['engine_ms']:.3f} ms. Timed one by one, its layers add up "
        f"to {total_ms:.3f} ms."
    )
    return "\n".join(lines)
