"""Flags made from option tables, so that they are checked as parameters are."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from amr_trt.core.options import AUTO, Option
from amr_trt.pipeline.config import (
    BUILDER_OPTIONS,
    CAMERA_OPTIONS,
    MODEL_OPTIONS,
    PROCESS_OPTIONS,
    SELECTION_OPTIONS,
    PipelineConfig,
)

ENGINE = ("model", "prompts", "precision", "optimization_level")
BUILDER = tuple(BUILDER_OPTIONS)
RUNNING = (*ENGINE, "backend", "memory")
_OPTIONS = {**CAMERA_OPTIONS, **MODEL_OPTIONS, **SELECTION_OPTIONS, **PROCESS_OPTIONS}


def add_options(parser: argparse.ArgumentParser, *keys: str, **defaults: Any) -> None:
    """The pipeline's own. One that is not given stays out of the arguments."""
    add_stated(parser, {key: _OPTIONS[key] for key in keys})
    add_settings(parser, {k: replace(_OPTIONS[k], default=v) for k, v in defaults.items()})


def add_settings(parser: argparse.ArgumentParser, options: Mapping[str, Option]) -> None:
    """From a command's own table."""
    for key, option in options.items():
        _add(parser, key, option, option.default)


def add_stated(parser: argparse.ArgumentParser, options: Mapping[str, Option]) -> None:
    """As `add_settings`, but one that is not given stays out of the arguments."""
    for key, option in options.items():
        _add(parser, key, option, argparse.SUPPRESS)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON.")


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return given_settings(arguments, _OPTIONS)


def given_settings(arguments: argparse.Namespace, options: Mapping[str, Option]) -> dict[str, Any]:
    given = vars(arguments)
    return {k: o.check(given[k], f"`{_flag(k)}`") for k, o in options.items() if k in given}


def pipeline_config(arguments: argparse.Namespace) -> PipelineConfig:
    return PipelineConfig.stated(given_options(arguments))


def _add(parser: argparse.ArgumentParser, key: str, option: Option, default: Any) -> None:
    kind: dict[str, Any] = {
        "type": _or_auto(option.kind) if option.default == AUTO else option.kind,
        "nargs": "+" if option.many else None,
        "metavar": "|".join(map(str, option.choices)) or _value_name(key, option),
    }
    usual = " ".join(map(str, option.default)) if option.many else str(option.default)
    usual = {"True": "on", "False": ""}.get(usual, usual)
    parser.add_argument(
        _flag(key),
        default=default,
        help=(option.help + f" Default: {usual}." * bool(usual)).replace("%", "%%"),
        **({"action": argparse.BooleanOptionalAction} if option.kind is bool else kind),
    )


def _value_name(key: str, option: Option) -> str:
    return "N" if option.kind in (int, float) else key.rpartition("_")[2].upper()


def _or_auto(kind: type) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        return text if text == AUTO else kind(text)

    parse.__name__ = kind.__name__  # argparse names it in an error.
    return parse


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
