"""`eval`'s figures as a picture. It stands apart so that nothing else loads Matplotlib."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from amr_trt.core.errors import one_line
from amr_trt.replay.accuracy import Curve

_CURVES, _BARS = 8, 24


def accuracy_png(title: str, classes: Mapping[str, Any], curves: Mapping[str, Curve]) -> bytes:
    """Of the classes with the most labels. Masks have no curves."""
    names = sorted(classes, key=lambda name: -classes[name]["labelled"])
    names = [name for name in names if classes[name]["labelled"]][:_BARS]
    shown = {name: f"{one_line(name):.24}" for name in names}
    with rc_context({"text.parse_math": False}):
        size = (12 if curves else 7, max(4.5, 1.2 + 0.27 * len(names)))
        figure = Figure(figsize=size, layout="constrained")
        figure.suptitle(one_line(title))
        *left, bars = figure.subplots(1, 1 + bool(curves), squeeze=False)[0]
        for axes in left:
            lines = []
            for name in names[:_CURVES]:
                lines += axes.plot(100 * curves[name].recall, 100 * curves[name].precision)
                at = classes[name]["recall"], classes[name]["precision"] or 0
                axes.plot(*at, "o", color=lines[-1].get_color(), clip_on=False)
            axes.legend(lines, [*shown.values()][:_CURVES], loc="best", fontsize="small")
            axes.set(xlim=(0, 100), ylim=(0, 102), xlabel="recall, %", ylabel="precision, %")
            axes.set_title("At an IoU of 0.5. A dot marks the threshold.", fontsize="medium")
            axes.grid(alpha=0.3)
        rows = np.arange(len(names))
        for place, key in enumerate(("AP" if curves else "IoU", "precision", "recall"), -1):
            bars.barh(rows + 0.27 * place, [classes[n][key] or 0 for n in names], 0.27, label=key)
        counts = (f" ({classes[name]['labelled']:,})" * bool(curves) for name in names)
        bars.set_yticks(rows, [a + b for a, b in zip(shown.values(), counts, strict=True)])
        bars.set(xlim=(0, 100), ylim=(len(names) - 0.4, -0.6), xlabel="%")
        bars.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
        figure.savefig(png := io.BytesIO(), format="png", dpi=90)
    return png.getvalue()
