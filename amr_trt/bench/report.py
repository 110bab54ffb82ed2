"""A benchmark's report as ratios to judge it by, as text, and as a picture."""

import io
from typing import Any

from amr_trt.core.backend import STAGES

Report = dict[str, Any]

PARTS = ("process", "overload", "memory", "topics", "jpeg", "scene", "lidar")
PATHS = {
    "floor": "bare engine",
    "slot": "ours: slot to bytes",
    "memory": "ours: memory to bytes",
    "usual": "usual: memory to bytes",
    "slot_mapped": "ours: slot, mapped",
    "slot_copy": "ours: slot, copy",
    "topic_hop": "empty hop: topic to topic",
    "topic_ours": "ours: topic to topic",
    "topic_usual": "usual: topic to topic",
    "jpeg_cpu": "ours: JPEG topic, on CPU",
    "jpeg_gpu": "ours: JPEG topic, on GPU",
    "floor_flat_out": "bare engine: flat out",
    "overlapped": "ours: flat out",
    "float_engine": "float engine: flat out",
    "int8_engine": "INT8 engine: flat out",
}
SCENE_PATHS = {
    "hop": "scene: empty hop with depth",
    "obstacles": "scene: to obstacles",
    "detections_3d": "scene: to 3D boxes",
    "floor_scan": "scene: to floor scan",
    "floor_grid": "scene: to floor grid",
}
_LIDAR_PATHS = {
    "ours": "lidar: bytes to obstacles",
    "tenfold": "lidar: 10x the points",
    "patchwork": "Patchwork++: ground alone",
    "camera_alone": "camera: alone",
    "camera_beside": "camera: beside the lidar",
}
# Each is one figure of one path, over the same of another.
_QUOTIENTS = {
    "slot_p50_over_floor": ("p50_ms", "slot", "floor"),
    "usual_over_ours": ("p50_ms", "usual", "memory"),
    "mapped_over_copy": ("p50_ms", "slot_mapped", "slot_copy"),
    "jpeg_latency_cpu_over_gpu": ("p50_ms", "jpeg_cpu", "jpeg_gpu"),
    "jpeg_cpu_time_cpu_over_gpu": ("cpu_ms_per_frame", "jpeg_cpu", "jpeg_gpu"),
    "throughput_over_floor": ("throughput_hz", "overlapped", "floor_flat_out"),
    "int8_time_over_float": ("p50_ms", "int8_engine", "float_engine"),
    "int8_joules_over_float": ("joules_per_frame", "int8_engine", "float_engine"),
}
_LIDAR_QUOTIENTS = {
    "patchwork_over_lidar": ("p50_ms", "patchwork", "ours"),
    "lidar_tenfold_over_once": ("p50_ms", "tenfold", "ours"),
    "camera_p99_with_lidar": ("p99_ms", "camera_beside", "camera_alone"),
}
_AT_MOST = {
    "slot_p50_over_floor": 1.3,
    "slot_p99_over_p50": 1.3,
    "topic_less_hop_over_floor": 2.5,
    "obstacle_less_hop_over_floor": 6,
    "shared_p99_over_alone": 2,
    "int8_time_over_float": 0.92,
    "int8_joules_over_float": 0.75,
    "lidar_tenfold_over_once": 11,
    "camera_p99_with_lidar": 1.5,
}
_OTHER_TASKS = {"slot_p50_over_floor": 1.5}  # They have more to bring back and pack.
_AT_LEAST = {
    "usual_over_ours": 3,
    "jpeg_latency_cpu_over_gpu": 3,
    "jpeg_cpu_time_cpu_over_gpu": 3,
    "throughput_over_floor": 0.95,
    "overload_rate_over_peak": 0.9,
    "other_rate_kept": 0.5,
    "patchwork_over_lidar": 5,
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
    for timed, quotients in ((paths, _QUOTIENTS), (report.get("lidar", {}), _LIDAR_QUOTIENTS)):
        for name, (key, over, under) in quotients.items():
            if all(timed.get(side, {}).get(key) for side in (over, under)):
                found[name] = timed[over][key] / timed[under][key]
    if "slot" in paths:
        found["slot_p99_over_p50"] = paths["slot"]["p99_ms"] / p50["slot"]
    if "topic_hop" in paths:
        found["topic_less_hop_over_floor"] = (p50["topic_ours"] - p50["topic_hop"]) / p50["floor"]
    if flood := report.get("overload"):
        peak_hz = paths["overlapped"]["throughput_hz"]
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
        rows |= {title: scene[name] for name, title in SCENE_PATHS.items() if name in scene}
    if lidar := report.get("lidar"):
        rows |= {title: lidar[name] for name, title in _LIDAR_PATHS.items() if name in lidar}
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
        lines.append(f"scene: {scene['size']}; floor model {scene['floor_model'] or 'none'}")
    if lidar:
        peer = "" if "patchwork" in lidar else "; install pypatchworkpp to compare with it"
        lines.append(f"lidar: {lidar['points']} points, {lidar['obstacles']} obstacles{peer}")
    if pair:
        lines.append(
            "{other}: {other_alone_hz} frames/s alone, {other_shared_hz} shared".format(**pair)
        )
    on_gpu = report["hardware"]["backend"] != "cpu"
    at_most = _AT_MOST | (_OTHER_TASKS if report["settings"].get("messages") else {})
    for name, ratio in report["ratios"].items():
        title = name.replace("over_floor", "over_bare")  # The stored keys keep their names.
        lines.append(f"{title:28}{ratio:10.2f}{_verdict(name, ratio, at_most) if on_gpu else ''}")
    return "\n".join(lines)


def gap_table(report: Report) -> str:
    line = "{:9} longest gap {longest_gap_ms:.1f} ms, median {median_gap_ms:.1f} ms, in {took_s} s"
    heading = "{device}, with {runtime}; frames at {rate_hz:g} Hz".format(**report)
    return "\n".join([heading, *(line.format(name, **report[name]) for name in UPDATE_PHASES)])


def plot_png(report: Report) -> bytes:
    from matplotlib.figure import Figure  # It is slow to import, and only `--out` needs it.

    figure = Figure(figsize=(9, 6), layout="constrained")
    bars, timeline = figure.subplots(2, height_ratios=(3, 1))
    names = [name for name in PATHS if report["paths"].get(name, {}).get("paced_hz")]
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


def _verdict(name: str, ratio: float, at_most: dict[str, float]) -> str:
    if name in at_most:
        return f"   target at most {at_most[name]}" + ": missed" * (ratio > at_most[name])
    if name in _AT_LEAST:
        return f"   target at least {_AT_LEAST[name]}" + ": missed" * (ratio < _AT_LEAST[name])
    return ""


def _pairs(values: dict[str, Any]) -> str:
    shown = {k: v[:12] if k.endswith("sha256") else v for k, v in values.items() if v is not None}
    return "; ".join(f"{key} {value}" for key, value in shown.items())


def _cell(value: float | None) -> str:
    if value is None:
        return f"{'-':>10}"
    return f"{value:10.{0 if isinstance(value, int) or value >= 100 else 3}f}"
