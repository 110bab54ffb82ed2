"""A benchmark's report as ratios to judge it by, as text, and as a picture."""

import io
from typing import Any

from amr_trt.core.backend import STAGES

Report = dict[str, Any]

PATHS = {
    "floor": "floor: bare engine",
    "slot": "ours: slot to bytes",
    "memory": "ours: memory to bytes",
    "usual": "usual: memory to bytes",
    "topic_hop": "empty hop: topic to topic",
    "topic_ours": "ours: topic to topic",
    "topic_usual": "usual: topic to topic",
    "overlapped": "ours: flat out",
}
SCENE_PATHS = {
    "hop": "scene: empty hop",
    "obstacles": "scene: image to obstacles",
    "detections_3d": "scene: image to 3D boxes",
    "floor_scan": "scene: image to floor scan",
    "floor_grid": "scene: image to floor grid",
}
UPDATE_PHASES = ("quiet", "update", "rollback")
_SHOWN_FRAMES = range(8, 14)  # Past the start, where the pipeline is still filling.
_COLUMNS = {
    "p50 ms": "p50_ms",
    "p99 ms": "p99_ms",
    "max ms": "max_ms",
    "frames/s": "throughput_hz",
    "frames": "frames",
    "drops": "drops",
    "CPU ms": "cpu_ms_per_frame",
    "RSS MiB": "memory_mib",
    "J/frame": "joules_per_frame",
}


def ratios(report: Report) -> dict[str, float]:
    paths, found = report["paths"], {}
    p50 = {name: figures["p50_ms"] for name, figures in paths.items()}
    if "usual" in paths:
        found["slot_p50_over_floor"] = p50["slot"] / p50["floor"]
        found["slot_p99_over_p50"] = paths["slot"]["p99_ms"] / p50["slot"]
        found["usual_over_ours"] = p50["usual"] / p50["memory"]
    if "topic_hop" in paths:
        found["topic_less_hop_over_floor"] = (p50["topic_ours"] - p50["topic_hop"]) / p50["floor"]
    if "overlapped" in paths:
        peak_hz = paths["overlapped"]["throughput_hz"]
        found["throughput_over_floor"] = peak_hz / paths["floor"]["throughput_hz"]
    if flood := report.get("overload"):
        found["overload_rate_over_peak"] = flood["throughput_hz"] / peak_hz
        found["overload_last_over_first"] = (
            flood["last_quarter_p50_ms"] / flood["first_quarter_p50_ms"]
        )
    if pair := report.get("beside"):
        found["shared_p99_over_alone"] = pair["shared"]["p99_ms"] / pair["alone"]["p99_ms"]
        found["other_rate_kept"] = pair["other_shared_hz"] / pair["other_alone_hz"]
    if scene := report.get("scene"):
        ours_ms = scene["obstacles"]["p50_ms"] - scene["hop"]["p50_ms"]
        found["obstacle_less_hop_over_floor"] = ours_ms / p50["floor"]
    return {name: round(value, 3) for name, value in found.items()}


def table(report: Report) -> str:
    rows = {PATHS[name]: report["paths"][name] for name in PATHS if name in report["paths"]}
    if "overload" in report:
        rows["ours: at 10x that rate"] = report["overload"]
    if pair := report.get("beside"):
        rows |= {"high priority: alone": pair["alone"], "high priority: shared": pair["shared"]}
    if many := report.get("cameras"):
        rows[f"{many['cameras']} JPEG cameras, {many['cores']} cores"] = many["healthy"]
        rows["  with a stalled subscriber"] = many["stalled"]
    if scene := report.get("scene"):
        rows |= {title: scene[name] for name, title in SCENE_PATHS.items()}
    lines = [_pairs(report["hardware"]), _pairs(report["settings"]), *report["notes"], ""]
    lines += [] if report["complete"] else ["This run was cut short."]
    lines.append(" " * 28 + "".join(f"{title:>10}" for title in _COLUMNS))
    for name, figures in rows.items():
        lines.append(f"{name:28}" + "".join(_cell(figures[key]) for key in _COLUMNS.values()))
    lines.append("")
    lines += [f"{key}: {_pairs(report[key])}" for key in ("stages_ms", "soak") if key in report]
    if "timeline" in report:
        lines.append(f"timeline: {report['timeline']['overlaps']} overlaps between frames' stages")
    if scene:
        lines.append(f"scene: {scene['floor_model']} for the floor; {scene['hop']['paced_hz']} Hz")
    if pair:
        lines.append(
            "{other}: {other_alone_hz} frames/s alone, {other_shared_hz} shared".format(**pair)
        )
    return "\n".join([*lines, *(f"{name:28}{n:10.2f}" for name, n in report["ratios"].items())])


def gap_table(report: Report) -> str:
    line = "{:9} longest gap {longest_gap_ms:.1f} ms, median {median_gap_ms:.1f} ms, in {took_s} s"
    heading = "{device}, with {runtime}; frames at {rate_hz:g} Hz".format(**report)
    return "\n".join([heading, *(line.format(name, **report[name]) for name in UPDATE_PHASES)])


def plot_png(report: Report) -> bytes:
    from matplotlib.figure import Figure  # It is slow to import, and only `--out` needs it.

    figure = Figure(figsize=(9, 6), layout="constrained")
    bars, timeline = figure.subplots(2, height_ratios=(3, 1))
    names = [name for name in PATHS if name in report["paths"] and name != "overlapped"]
    titles = [PATHS[name] for name in names]
    p50, p99 = ([report["paths"][name][key] for name in names] for key in ("p50_ms", "p99_ms"))
    colours = ["tab:blue" if title.startswith("ours") else "darkgrey" for title in titles]
    bars.bar_label(bars.barh(titles, p50, color=colours), fmt="%.2f", label_type="center")
    bars.scatter(p99, titles, marker="|", s=200, color="black", label="p99")
    bars.invert_yaxis()
    bars.legend()
    title = "{model} {precision}, {size}, on {device}".format(
        **report["hardware"] | report["settings"]
    )
    bars.set_title(title, parse_math=False)
    bars.set_xlabel("latency, p50 in ms")

    for span in report.get("timeline", {}).get("spans", ()):
        if span["frame"] in _SHOWN_FRAMES:
            length, row = span["end_ms"] - span["start_ms"], STAGES.index(span["stage"])
            timeline.barh(row, length, left=span["start_ms"], color=f"C{span['frame'] % 10}")
    timeline.set_yticks(range(len(STAGES)), STAGES)
    timeline.invert_yaxis()
    timeline.set_xlabel("flat out, in ms; a colour for each frame")
    timeline.set_visible("timeline" in report)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return png.getvalue()


def _pairs(values: dict[str, Any]) -> str:
    shown = {k: v[:12] if k.endswith("sha256") else v for k, v in values.items() if v is not None}
    return "; ".join(f"{key} {value}" for key, value in shown.items())


def _cell(value: float | None) -> str:
    if value is None:
        return f"{'-':>10}"
    return f"{value:10.{0 if isinstance(value, int) or value >= 100 else 3}f}"
