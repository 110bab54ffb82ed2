"""`amr-trt watchdog`. It makes its own flags, as the shared ones import the pipeline."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from amr_trt.cli.console import progress, say
from amr_trt.cli.help import Help
from amr_trt.core.errors import UserError, suggest
from amr_trt.core.files import checked_root
from amr_trt.core.options import Option
from amr_trt.core.output import check_file, default_file, write_file
from amr_trt.power.config import Config, load_config
from amr_trt.power.sim.loop import NANO, SCENARIOS, guarded, unguarded
from amr_trt.power.sim.module import Module

_AIR = Option(float, None, between=(-40, 100))
_OF_SIMULATING = ("nvpmodel", "mode", "air", "out", "overwrite", "json")

HELP = Help(
    examples="""
    # Watch the nodes in the namespace /robot.
    amr-trt watchdog --ros-args -r __ns:=/robot
    # See what it would do on a hot day, with no board.
    amr-trt watchdog --simulate --air 40
    """,
    common={
        "On a robot": "--config --dry-run --ros-args",
        "Simulation": "--simulate --nvpmodel --mode --air --out --overwrite --json",
    },
)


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
    add("--nvpmodel", type=Path, metavar="CONF", help="Simulate the modes of this nvpmodel.conf.")
    add("--mode", metavar="NAME", help="The power mode to simulate from. Default: the file's own.")
    add("--air", type=float, metavar="C", help="The air's temperature in every scenario, in °C.")
    add("--out", type=Path, metavar="PNG", help="The simulation's plot. Default: watchdog.png.")
    add("--overwrite", action="store_true", help="Replace a plot that is there.")
    add("--json", action="store_true", help="Print the simulation's figures as JSON.")
    add("--ros-args", nargs=argparse.REMAINDER, default=[], help="Remappings and parameters.")


def execute(arguments: argparse.Namespace) -> int:
    simulating = arguments.simulate is not None
    for key in ("root", "dry_run", "ros_args") if simulating else _OF_SIMULATING:
        if (given := getattr(arguments, key)) or isinstance(given, float):
            word = "with" if simulating else "without"
            raise UserError(f"`--{key.replace('_', '-')}` does nothing {word} `--simulate`.")
    config = load_config(arguments.config and arguments.config.expanduser())
    if simulating:
        return _simulate(arguments, config)
    root = checked_root(arguments.root)
    from amr_trt.ros.watchdog.run import run

    run(config, root, arguments.dry_run, ["--ros-args", *arguments.ros_args])
    return 0


def _simulate(arguments: argparse.Namespace, config: Config) -> int:
    from amr_trt.power.sim.plot import plot_png

    names = arguments.simulate or list(SCENARIOS)
    out = arguments.out or default_file("watchdog.png", arguments.overwrite)
    for name in set(names) - SCENARIOS.keys():
        raise UserError(f"Unknown scenario `{name}`. {suggest(name, SCENARIOS)}")
    if out.suffix.lower() != ".png":
        raise UserError(f"`--out` is {out}; expected a name that ends in .png.")
    check_file(out, arguments.overwrite)
    module = Module.read(arguments.nvpmodel.expanduser()) if arguments.nvpmodel else NANO
    if arguments.mode is not None:
        module = module.started_in(arguments.mode)
    worlds = {name: SCENARIOS[name] for name in names}
    if arguments.air is not None:
        air_c = _AIR.check(arguments.air, "`--air`")
        worlds = {name: world.in_air(air_c) for name, world in worlds.items()}
    runs = {
        name: (guarded(world, config, module=module), unguarded(world, module))
        for name, world in progress(worlds.items(), len(worlds), "Simulating")
    }
    write_file(out, plot_png(runs, [rung.name for rung in config.rungs]), arguments.overwrite)
    figures = {n: {"with": a.summary(), "without": b.summary()} for n, (a, b) in runs.items()}
    if arguments.json:
        print(json.dumps(figures, indent=2))
    else:
        _print_table(figures)
        say(
            f"The plot is {out}. The board starts in {module.start.name}. "
            "It is a model, with assumed constants."
        )
    if throttled := [name for name, both in figures.items() if both["with"]["throttled_s"]]:
        say(
            f"amr-trt: the board throttles in {', '.join(throttled)}. Start in a lower power mode, "
            "allow `power_modes`, give up more on the last rung, or cool it better.",
            file=sys.stderr,
        )
    return 1 if throttled else 0


def _print_table(figures: dict[str, dict[str, Any]]) -> None:
    print(f"{'':15}peak °C  without  lowest fps  moves  retreats  back at full speed")
    for name, both in figures.items():
        ours = both["with"]
        back = "never" if ours["recovery_s"] is None else f"after {ours['recovery_s']} s"
        print(
            f"{name:15}{ours['peak_c']:7}{both['without']['peak_c']:9}{ours['lowest_rate_hz']:12}"
            f"{ours['moves']:7}{ours['retreats']:10}  {back}"
        )
