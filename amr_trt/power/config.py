"""The watchdog's file: the ladder, and how to move on it. A user's keys replace ours."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from amr_trt.core.errors import UserError
from amr_trt.core.files import shipped_folder
from amr_trt.core.options import (
    Option,
    check_section,
    options_of,
    read_yaml,
    required_setting,
    setting,
)

VERSION = 1
_PERCENT = (1, 100)  # To Nav2, a limit of 0 is no limit.


@dataclass(frozen=True)
class Rung:
    """One rung of the ladder. The defaults give nothing up."""

    name: str = required_setting("a word for the rung, such as `warm`.")
    above_c: float = required_setting(
        "the temperature at which the rung is taken.", between=(0, 150)
    )
    battery_below_percent: float = setting(
        0.0, "The rung is also taken when the battery falls below this.", between=(0, 90)
    )
    precision: str = setting(
        "", "With `int8`, each model that has an INT8 variant runs it.", ("fp32", "fp16", "int8")
    )
    max_rate_hz: float = setting(
        0.0, "The most frames a second from each camera, or 0 for no limit.", between=(0, 1000)
    )
    pause_below_priority: int = setting(
        -100, "Models of a lower `priority` pause, but never a camera's last.", between=(-100, 100)
    )
    gpu_clock_percent: float = setting(
        100.0, "The GPU's clock limit, as a share of its original limit.", between=_PERCENT
    )
    modes_down: int = setting(
        0, "How many of `power_modes` to go down from the original mode.", between=(0, 100)
    )
    speed_percent: float = setting(100.0, "The robot's speed limit.", between=_PERCENT)


@dataclass(frozen=True)
class Config:
    """Its defaults are in config/watchdog.yaml."""

    rungs: tuple[Rung, ...]
    power_modes: tuple[str, ...] = required_setting("The `nvpmodel` modes that it may use.")
    power_budget_w: float = required_setting(
        "The most power that the whole module may draw, or 0 for no limit.", (0, 10_000)
    )
    emergency_c: float = required_setting(
        "One reading of this temperature takes the lowest rung at once.", (1, 150)
    )
    hysteresis_c: float = required_setting(
        "How far the board must cool below a rung's temperature to leave it.", (1, 30)
    )
    filter_s: float = required_setting(
        "The time constant by which temperature and power are smoothed.", (0.01, 60)
    )
    lookahead_s: float = required_setting("How far ahead a rise in heat is projected.", (0, 120))
    down_dwell_s: float = required_setting("The least time between two steps down.", (0, 600))
    up_dwell_s: float = required_setting(
        "How long there must be room to spare before a step up.", (0, 3600)
    )
    sensor_timeout_s: float = required_setting(
        "A sensor that is silent for this long takes the lowest rung.", (0.5, 60)
    )
    pipeline_timeout_s: float = required_setting(
        "A pipeline that is silent for this long counts as blind.", (0.3, 60)
    )
    nvpmodel_timeout_s: float = required_setting("The limit on each call of `nvpmodel`.", (0.1, 60))
    blind_speed_percent: float = required_setting(
        "The speed limit while the robot cannot see.", _PERCENT
    )
    degraded_speed_percent: float = required_setting(
        "The speed limit while a required part has a fault, but still gives results.", _PERCENT
    )
    speed_sources: tuple[str, ...] = required_setting("The topics of other speed limits.")
    periodic_sources: tuple[str, ...] = required_setting(
        "Those of them that repeat their limit. A start waits to hear each."
    )
    max_speed_mps: float = required_setting(
        "The controller's top speed. It is needed only for a source's absolute limits.", (0, 100)
    )


_RUNG = options_of(Rung)
_FILE = {"rungs": Option(dict, None, many=True), **options_of(Config)}


def load_config(path: Path | None = None) -> Config:
    shipped = shipped_folder("config") / "watchdog.yaml"
    given, file = read_yaml(path or shipped), str(path or shipped)
    if type(given.get("version")) is not int or given["version"] != VERSION:
        raise UserError(
            f"{file}: expected `version: {VERSION}`, and found {given.get('version', 'none')!r}. "
            "Follow config/watchdog.yaml, which is not a ROS parameter file."
        )
    names_periodic = "periodic_sources" in given
    given = read_yaml(shipped) | given
    del given["version"]
    values = check_section(given, _FILE, file)
    config = Config(_rungs(values.pop("rungs"), file), **values)
    _check_order(config, file)
    for topic in config.periodic_sources if names_periodic else ():
        if topic not in config.speed_sources:
            raise UserError(
                f"{file}: `periodic_sources` has {topic!r}, which `speed_sources` lacks. List it "
                "in both, or set `periodic_sources: []`."
            )
    return config


def _rungs(sections: tuple[dict[str, Any], ...], file: str) -> tuple[Rung, ...]:
    """A rung keeps what the one above it gave up, unless it says otherwise."""
    if len(sections) < 2:
        raise UserError(f"{file}: `rungs` needs two at least: full speed, and one to step down to.")
    for key in sections[0].keys() & {"above_c", "battery_below_percent"}:
        raise UserError(f"{file}: the first rung is the usual one, so it takes no `{key}`.")
    rungs, kept = [], {"above_c": 0.0}
    for number, section in enumerate(sections):
        rungs.append(Rung(**check_section(kept | section, _RUNG, file, f"rungs[{number}].")))
        own = ("name", "above_c", "battery_below_percent")
        kept = {key: value for key, value in (kept | section).items() if key not in own}
    return tuple(rungs)


def _check_order(config: Config, file: str) -> None:
    names = [rung.name for rung in config.rungs]
    for name in names:
        if not name or names.count(name) > 1:
            raise UserError(f"{file}: a rung is named `{name}`. Give each a name of its own.")
    for upper, lower in pairwise(config.rungs):
        rises = {
            "above_c": lower.above_c <= upper.above_c,
            "max_rate_hz": 0 < upper.max_rate_hz < (lower.max_rate_hz or float("inf")),
            "pause_below_priority": lower.pause_below_priority < upper.pause_below_priority,
            "gpu_clock_percent": lower.gpu_clock_percent > upper.gpu_clock_percent,
            "modes_down": lower.modes_down < upper.modes_down,
            "speed_percent": lower.speed_percent > upper.speed_percent,
        }
        for key in filter(rises.get, rises):
            raise UserError(
                f"{file}: `{key}` goes from {getattr(upper, key):g} in `{upper.name}` to "
                f"{getattr(lower, key):g} in `{lower.name}`. List the rungs from cool and fast to "
                "hot and slow."
            )
    if config.rungs[-1].above_c > config.emergency_c:
        raise UserError(f"{file}: `{names[-1]}` starts above `emergency_c`. Lower its `above_c`.")
