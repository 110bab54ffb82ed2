"""Each scenario's temperature, rung and frame rate, with the watchdog and without.

It stands apart so that a running watchdog does not load Matplotlib.
"""

import io
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from amr_trt.power.sim.loop import BEGIN_S, END_S, LENGTH_S, STEP_S, THROTTLE_C, Trace


def plot_png(runs: Mapping[str, tuple[Trace, Trace]], rungs: Sequence[str]) -> bytes:
    figure = Figure(figsize=(2 + 2.2 * len(runs), 5.5), layout="constrained")
    grid = figure.subplots(3, len(runs), sharex=True, sharey="row", squeeze=False)
    minutes = [now_s / 60 for now_s in range(0, LENGTH_S, STEP_S)]
    for (name, (guarded, unguarded)), (heat, ladder, rate) in zip(
        runs.items(), grid.T, strict=True
    ):
        for trace, label, colour in (unguarded, "without", "darkgrey"), (guarded, "with", "C0"):
            heat.plot(minutes, trace.temps_c, color=colour, label=f"{label} the watchdog")
            ladder.plot(minutes, trace.rungs, color=colour)
            rate.plot(minutes, trace.rates_hz, color=colour)
        heat.axhline(THROTTLE_C, color="tab:red", linestyle=":", label="throttling")
        heat.set_title(name)
        rate.set_xlabel("minutes")
        for axes in heat, ladder, rate:
            axes.axvspan(BEGIN_S / 60, END_S / 60, color="tab:orange", alpha=0.08, linewidth=0)
    heat, ladder, rate = grid[:, 0]
    heat.set_ylabel("°C")
    ladder.set_yticks(range(len(rungs)), rungs, parse_math=False)
    ladder.set_ylim(len(rungs) - 0.5, -0.5)
    rate.set_ylabel("frames a second")
    rate.set_ylim(bottom=0)
    figure.legend(*heat.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=80)
    return png.getvalue()
