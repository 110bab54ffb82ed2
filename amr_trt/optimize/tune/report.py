"""A tuning's outcome: a row for each route, and the table for people."""

from amr_trt.optimize.tune import judge
from amr_trt.optimize.tune.journal import Record
from amr_trt.optimize.tune.routes import BuildRoute


def route_row(route: BuildRoute, record: Record | None) -> Record:
    record = record or {"verdict": "not tried"}
    return {
        "route": route.name,
        "verdict": record["verdict"],
        "latency_ms": judge.median(record["rounds_ms"]) if "rounds_ms" in record else None,
        "mismatch_percent": record.get("mismatch_percent"),
        "reason": record.get("reason", ""),
    }


def table(report: Record) -> str:
    lines = [f"{'ms':>8}  {'mismatch':>8}  {'verdict':10}  route"]
    for row in report["routes"]:
        figures = " " * 18
        if row["latency_ms"] is not None:
            figures = f"{row['latency_ms']:8.3f}  {row['mismatch_percent']:7.1f}%"
        lines.append(f"{figures}  {row['verdict']:10}  {row['route']}  {row['reason']}".rstrip())
    lines += ["", _verdict(report)]
    if not report["complete"]:
        lines.append("The budget ran out. `--continue` tries the rest.")
    return "\n".join(lines)


def _verdict(report: Record) -> str:
    default = f"{report['default_ms']:.3f} ms"
    noise = f"the noise is {report['noise_ms']:.3f} ms"
    if report["winner"] is None:
        return (
            f"No route is within {report['max_mismatch_percent']:g}% of FP32, not even the "
            "default. Find the layers to blame with `amr-trt compare`, and set `fp32_layers`."
        )
    if report["winner"] == "default":
        return f"The default stays, at {default}: no accurate route is clearly faster, and {noise}."
    faulty = "" if report["routes"][0]["verdict"] == "accurate" else "inaccurate "
    return (
        f"Winner: {report['winner']}\n{report['winner_ms']:.3f} ms beside the {faulty}default's "
        f"{default} ({report['default_ms'] / report['winner_ms']:.2f}x); {noise}. "
        "The nodes use it from their next start."
    )
