"""Writes docs/reference.md from the settings' declarations. Run it through `./dev run python`."""

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import rclpy

from amr_trt.core.backend import STAGES
from amr_trt.core.options import Option, options_of, read_yaml
from amr_trt.power.config import Config, Rung
from amr_trt.ros.middleware.start import private_context
from amr_trt.ros.settings import Settings

ROOT = Path(__file__).parents[1]
_HEAD = """# Reference

This page lists every setting with its default. [Configuration](configuration.md) shows how to set
them, and `amr-trt COMMAND --help-all` lists a command's flags. `tools/reference.py` writes this
page from the code.

A key that is marked *live* can change while frames flow. One that is marked *fixed* keeps its value
until the process ends. The others are read when the nodes configure.
"""


def page() -> str:
    parts = [_HEAD, _table("Launch arguments", "Launch argument", _launch_arguments())]
    with ExitStack() as stack:
        context = private_context(stack)
        nodes = [rclpy.create_node(name, context=context) for name in STAGES]
        for node, own in zip(nodes, Settings(nodes, str).all, strict=True):
            stack.callback(node.destroy_node)
            fixed = [key for key in own.options if node.describe_parameter(key).read_only]
            parts.append(_table(f"The {node.get_name()} node", "Key", _rows(own.options, fixed)))
    defaults = read_yaml(ROOT / "config/watchdog.yaml")
    parts.append(_table("The watchdog's file", "Name", _rows(options_of(Config), (), defaults)))
    parts.append(_table("A rung of the watchdog", "Name", _rows(options_of(Rung), ())))
    return "\n".join(parts)


def _launch_arguments() -> Iterable[tuple[str, ...]]:
    """The launch file is only parsed, since importing it needs `launch`."""
    source = ast.parse((ROOT / "launch/perception.launch.py").read_text())
    (table,) = (node for node in source.body if ast.unparse(node).startswith("ARGUMENTS = "))
    assert isinstance(table, ast.Assign) and isinstance(table.value, ast.Dict)
    for key, value in zip(table.value.keys, table.value.values, strict=True):
        assert key and isinstance(value, ast.Tuple)
        default, meaning = (getattr(item, "value", "config/perception.yaml") for item in value.elts)
        yield ast.literal_eval(key), _shown(default), meaning


def _rows(
    options: Mapping[str, Option], fixed: Iterable[str], defaults: Mapping[str, object] = {}
) -> Iterable[tuple[str, ...]]:
    for key, option in options.items():
        words = [option.help[:1].upper() + option.help[1:]]
        if option.choices:
            words.append(f"One of {', '.join(f'`{choice}`' for choice in option.choices)}.")
        if option.between:
            words.append("From {:,.10g} to {:,.10g}.".format(*option.between))
        words += ["*Live.*"] * option.live + ["*Fixed.*"] * (key in fixed)
        yield key, _shown(defaults.get(key, option.default)), " ".join(words)


def _shown(default: object) -> str:
    return "" if default in (None, "", (), []) else f"`{json.dumps(default)}`".replace('"', "")


def _table(title: str, heading: str, rows: Iterable[tuple[str, ...]]) -> str:
    lines = [f"## {title}", "", f"| {heading} | Default | Meaning |", "|---|---|---|"]
    lines += [f"| `{key}` | {default} | {meaning} |" for key, default, meaning in rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/reference.md").write_text(page())
