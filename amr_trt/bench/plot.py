"""A benchmark's report as a picture: each path's latency, and the timeline of the stages."""

import io

from matplotlib.figure import Figure

from amr_trt.bench.table import PATHS, Report
from amr_trt.frames.backend import STAGES

_SHOWN_FRAMES = range(8, 14)  # Past the start, where the pipeline is still filling.


def plot_png(report: Report) -> bytes:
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
