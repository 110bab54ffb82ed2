"""Flags made from a command's own table of options."""

import argparse
from collections.abc import Mapping
from typing import Any

from amr_trt.frames.options import Option


def add_settings(parser: argparse.ArgumentParser, options: Mapping[str, Option]) -> None:
    for key, option in options.items():
        parser.add_argument(
            _flag(key),
            type=option.kind,
            default=option.default,
            metavar="|".join(map(str, option.choices)) or key.upper(),
            help=option.help + (f" Default: {option.default}." if option.default != "" else ""),
        )


def given_settings(arguments: argparse.Namespace, options: Mapping[str, Option]) -> dict[str, Any]:
    return {k: o.check(getattr(arguments, k), f"`{_flag(k)}`") for k, o in options.items()}


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
