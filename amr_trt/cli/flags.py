"""Flags made from the pipeline's option tables, so that they are checked as parameters are."""

import argparse
from typing import Any

from amr_trt.pipeline.config import (
    BUILDER_OPTIONS,
    CAMERA_OPTIONS,
    MODEL_OPTIONS,
    PROCESS_OPTIONS,
    SELECTION_OPTIONS,
    CameraConfig,
    ModelConfig,
    PipelineConfig,
)

ENGINE = ("model", "precision", "optimization_level")
BUILDER = tuple(BUILDER_OPTIONS)
RUNNING = (*ENGINE, "backend", "memory")
_OPTIONS = {**CAMERA_OPTIONS, **MODEL_OPTIONS, **SELECTION_OPTIONS, **PROCESS_OPTIONS}


def add_options(parser: argparse.ArgumentParser, *keys: str, **defaults: Any) -> None:
    for key in (*keys, *defaults):
        option = _OPTIONS[key]
        default = defaults.get(key, option.default)
        kind: dict[str, Any] = {
            "type": option.kind,
            "nargs": "+" if option.many else None,
            "metavar": "|".join(map(str, option.choices)) or key.upper(),
        }
        parser.add_argument(
            _flag(key),
            default=defaults.get(key, argparse.SUPPRESS),
            help=option.help + (f" Default: {default}." if default not in ((), "") else ""),
            **({"action": argparse.BooleanOptionalAction} if option.kind is bool else kind),
        )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON.")


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {key: value for key, value in vars(arguments).items() if key in _OPTIONS}
    return {key: _OPTIONS[key].check(value, f"`{_flag(key)}`") for key, value in given.items()}


def pipeline_config(arguments: argparse.Namespace) -> PipelineConfig:
    given = given_options(arguments)

    def among(*tables: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in given.items() if any(key in t for t in tables)}

    return PipelineConfig(
        (CameraConfig(**among(CAMERA_OPTIONS)),),
        (ModelConfig(**among(MODEL_OPTIONS, SELECTION_OPTIONS)),),
        **among(PROCESS_OPTIONS),
    )


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
