"""`amr-trt watchdog`. It makes its own flags, as the shared ones import the pipeline."""

import argparse
import json
from pathlib import Path

from amr_trt.cli.console import progress, say
from amr_trt.core.errors import UserError, suggest
from amr_trt.core.files import checked_root
from amr_trt.core.output import check_file, default_file, write_file
from amr_trt.power.config import Config, load_config
from amr_trt.power.sim.loop import SCENARIOS, guarded, unguarded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=Path, metavar="YAML", help="Your changes to config/watchdog.yaml.")
    add("--root", type=Path, metavar="DIR", help="Stands in for /, in a container or a test.")
    add("--dry-run", action="store_true", help="Never change the power mode or the GPU's clock.")
    add(
        "--simulate",
        nargs="*",
        metavar="SCENARIO",
        help=f"Run against a model of a board instead. Default: all of {', '.join(SCENARIOS)}.",
    )
    add("--out", type=Path, metavar="PNG", help="The simulation's plot. Default: watchdog.png.")
    add("--overwrite", action="store_true", help="Replace a plot that is there.")
    add("--json", action="store_true", help="Print the simulation's figures as JSON.")
    add("--ros-args", nargs=argparse.REMAINDER, default=[], help="Remappings and parameters.")


def execute(arguments: argparse.Namespace) -> int:
    simulating = arguments.simulate is not None
    for key in ("root", "dry_run", "ros_args") if simulating else ("out", "overwrite", "json"):
        if getattr(arguments, key):
            word = "with" if simulating else "without"
            raise UserError(f"`--{key.replace('_', '-')}` does nothing {word} `--simulate`.")
    config = load_config(arguments.config and arguments.config.expanduser())
    if simulating:
        _simulate(arguments, config)
        return 0
    root = checked_root(arguments.root)
    from amr_trt.ros.watchdog.run import run

    run(config, root, arguments.dry_run, ["--ros-args", *arguments.ros_args])
    return 0


def _simulate(arguments: argparse.Namespace, config: Config) -> None:
    from amr_trt.power.sim.plot import plot_png

    names = arguments.simulate or list(SCENARIOS)
    out = arguments.out or default_file("watchdog.png", arguments.overwrite)
    for name in set(names) - SCENARIOS.keys():
        raise UserError(f"Unknown scenario `{name}`. {suggest(name, SCENARIOS)}")
    if out.suffix.lower() != ".png":
        raise UserError(f"`--out` is {out}; expected a name that ends in .png.")
    check_file(out, arguments.overwrite)
    runs = {
        name: (guarded(SCENARIOS[name], config), unguarded(SCENARIOS[name]))
        for name in progress(names, len(names), "Simulating")
    }
    write_file(out, plot_png(runs, [rung.name for rung in config.rungs]), arguments.overwrite)
    figures = {n: {"with": a.summary(), "without": b.summary()} for n, (a, b) in runs.items()}
    if arguments.json:
        print(json.dumps(figures, indent=2))
        return
    print(f"{'':15}peak °C  without  lowest fps  moves  retreats  back at full speed")
    for name, both in figures.items():
        ours = both["with"]
        back = "never" if ours["recovery_s"] is None else f"after {ours['recovery_s']} s"
        print(
            f"{name:15}{ours['peak_c']:7}{both['without']['peak_c']:9}{ours['lowest_rate_hz']:12}"
            f"{ours['moves']:7}{ours['retreats']:10}  {back}"
        )
    say(f"The plot is {out}. The board is a model, with assumed constants.")
