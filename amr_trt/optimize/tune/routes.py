"""Knobs, and the routes that an expression such as `-a=[1|2] -b=x` stands for."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from amr_trt.core.errors import UserError, suggest
from amr_trt.engines.recipe import Recipe
from amr_trt.pipeline.config import MODEL_OPTIONS, PROCESS_OPTIONS

DEFAULT_EXPRESSION = "-optimization_level=[3|4|5] -aux_streams=[0|2]"
MAX_ROUTES = 10_000
_OPTIONS = {**MODEL_OPTIONS, **PROCESS_OPTIONS}
_OURS = (
    *("precision", "fp32_layers", "optimization_level", "strongly_typed"),
    *("workspace_mib", "aux_streams", "sparsity", "dla_core"),
)

Choice = Mapping[str, str]  # A value for each of some knobs, as typed.


@dataclass(frozen=True)
class Knob:
    name: str
    values: str
    default: str
    help: str


@dataclass(frozen=True)
class BuildRoute:
    """`changes` are to the recipe that the flags give. The default route has none."""

    name: str
    changes: dict[str, Any]


DEFAULT = BuildRoute("default", {})


def our_knobs(base: Recipe) -> list[Knob]:
    knobs = []
    for name in _OURS:
        option = _OPTIONS[name]
        values = "[on|off]" if option.kind is bool else f"[{'|'.join(option.choices)}]"
        if option.between:
            values = "{:.0f} to {:.0f}".format(*option.between)
        elif option.many:
            values = "a,b,…"
        knobs.append(Knob(name, values, _typed(getattr(base, name)), option.help))
    return knobs


def tensorrt_knobs(listed: Sequence[Mapping[str, Any]]) -> list[Knob]:
    return [
        Knob(
            knob["option"].lstrip("-"),
            knob.get("allowed_values", "").rpartition("=")[2],
            str(knob.get("default_value", "")),
            knob.get("help", ""),
        )
        for knob in listed
    ]


class KnobSpace:
    """`ask_tensorrt` costs seconds and needs a GPU, so only a knob that is not ours calls it."""

    def __init__(
        self, expression: str, base: Recipe, ask_tensorrt: Callable[[], list[Knob]]
    ) -> None:
        self.values, self._base = _parse(expression), base
        foreign = [name for name in self.values if name not in _OURS]
        self._theirs = {knob.name: knob for knob in ask_tensorrt()} if foreign else {}
        for name in (name for name in foreign if name not in self._theirs):
            lacking = "" if self._theirs else ", and TensorRT here offers no build routes"
            raise UserError(
                f"The knob `-{name}` is unknown{lacking}. {suggest(name, [*_OURS, *self._theirs])}"
            )
        if foreign and base.build_route:
            raise UserError("`--build-route` is set too. Move its knobs into `--routes`.")
        for name, values in self.values.items():
            for value in values:
                self.route({name: value})
        self.fixed = {name: values[0] for name, values in self.values.items() if len(values) == 1}

    def routes(self, search: str) -> list[BuildRoute]:
        """Each once, and the default first."""
        if search == "each":
            choices = [{}, *({k: v} for k, values in self.values.items() for v in values)]
        elif (count := math.prod(map(len, self.values.values()))) > MAX_ROUTES:
            raise UserError(f"`--routes` makes {count} routes. Give fewer, or use `--search each`.")
        else:
            product = itertools.product(*self.values.values())
            choices = [dict(zip(self.values, values, strict=True)) for values in product]
        routes = [DEFAULT, *(self.route({**self.fixed, **choice}) for choice in choices)]
        return list({route.name: route for route in routes}.values())

    def route(self, choice: Choice) -> BuildRoute:
        changes: dict[str, Any] = {}
        words, theirs = [], []
        for name in (name for name in self.values if name in choice):
            if name in _OURS:
                if (value := _value(name, choice[name])) != getattr(self._base, name):
                    changes[name] = value
                    words.append(f"-{name}={_typed(value)}")
            elif _allowed(self._theirs[name], choice[name]) != self._theirs[name].default:
                theirs.append(f"-{name}={choice[name]}")
        if theirs:
            changes["build_route"] = " ".join(theirs)
        return BuildRoute(" ".join(words + theirs), changes) if changes else DEFAULT


def _parse(expression: str) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for term in expression.split() or [""]:
        if not (match := re.fullmatch(r"-?([\w:.][\w:.-]*)=(?:\[([^][]*)\]|([^][|]*))", term)):
            raise UserError(f"`--routes` has `{term}`. Write -knob=value or -knob=[a|b].")
        if match[1] in values:
            raise UserError(f"`--routes` sets `-{match[1]}` twice. List its values once, as [a|b].")
        values[match[1]] = list(dict.fromkeys((match[2] or match[3] or "").split("|")))
    return values


def _value(name: str, text: str) -> Any:
    option = _OPTIONS[name]
    value: object = text
    if option.many:
        value = [part for part in text.split(",") if part]
    elif option.kind is bool:
        value = {"on": True, "true": True, "off": False, "false": False}.get(text, text)
    elif option.kind is int and re.fullmatch(r"-?\d{1,18}", text):
        value = int(text)
    return option.check(value, f"The knob `-{name}`")


def _typed(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return ",".join(value) if isinstance(value, tuple) else str(value)


def _allowed(knob: Knob, value: str) -> str:
    if "|" in knob.values and value not in knob.values.strip("[]").split("|"):
        raise UserError(f"The knob `-{knob.name}` is `{value}`; expected one of {knob.values}.")
    return value
