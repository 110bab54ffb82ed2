"""The sections of ROS parameter files, read without ROS, which ignores one that fits no node."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from amr_trt.core.backend import STAGES
from amr_trt.core.errors import UserError, nearest, suggest
from amr_trt.core.options import read_yaml

_MARKER = "ros__parameters"

log = logging.getLogger(__name__)


class ParamsFiles:
    def __init__(self, ros_args: Sequence[str]) -> None:
        paths = [Path(value) for flag, value in pairwise(ros_args) if flag == "--params-file"]
        self._addressed = [
            value.partition(":=")[0].rpartition(":")[0]
            for flag, value in pairwise(ros_args)
            if flag in ("-p", "--param")
        ]
        self._sections = {path: dict(_sections(read_yaml(path), path)) for path in paths}

    def origin(self, key: str) -> str:
        """Where a user should look for a key."""
        for path, sections in reversed(self._sections.items()):
            if any(key in keys for keys in sections.values()):
                return str(path)
        return "Parameters"

    def values(self, node: str) -> dict[str, Any]:
        """Those for the node of that full name. A later section wins."""
        sections = (item for each in self._sections.values() for item in each.items())
        return {k: v for name, keys in sections if _matches(name, node) for k, v in keys.items()}

    def check_sections(self, nodes: Sequence[str]) -> None:
        """`nodes` are full names. A file may also hold sections for the rest of the robot."""
        short = {node.rpartition("/")[2]: node for node in nodes}
        for name in set(self._addressed).difference(short, nodes, [""], [n[1:] for n in nodes]):
            raise UserError(f"`-p {name}:…` is for no node of ours. {suggest(name, short)}")
        # A renamed node leaves its old section behind.
        short = {**dict(zip(STAGES, nodes, strict=True)), **short}
        for path, sections in self._sections.items():
            served = {n for n in nodes for s in sections if _matches(s, n) and s != "/**"}
            strays = [s for s in sections if not any(_matches(s, node) for node in nodes)]
            for section in strays:
                name = section.rpartition("/")[2]
                near = nearest(name, short)
                if near and not (name in short and short[name] in served):
                    meant = short[near].rpartition("/")[2]
                    raise UserError(
                        f"{path}: the section `{section[1:]}` does not match {short[near]}, so "
                        f"ROS would ignore it. Did you mean `/**/{meant}`?"
                    )
                if near:
                    log.warning("%s: skipping `%s`, as another robot's.", path, section[1:])
            if len(strays) == len(sections):
                raise UserError(
                    f"{path}: no section is for our nodes. Name one `/**/{next(iter(short))}`, "
                    f"or after another of: {', '.join(short)}."
                )


def check_names(names: tuple[str, ...], where: str) -> None:
    for name in names:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
            raise UserError(
                f"{where} has `{name}`, which cannot be part of a topic's name. "
                "Use a letter, and then letters, digits or `_`."
            )
        if names.count(name) > 1:
            raise UserError(f"{where} has `{name}` twice. Give each its own name.")


def _sections(
    tree: dict[Any, Any], path: Path, name: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in tree.items():
        if key == _MARKER and name:
            if not isinstance(value, dict):
                raise UserError(f"{path}: `{_MARKER}` of `{name[1:]}` has no keys. Remove it.")
            yield name, dict(_values(value))
        elif isinstance(value, dict):
            yield from _sections(value, path, f"{name}/{str(key).strip('/')}")
        else:
            parent = name.rpartition("/")[2]
            near = suggest(parent, [_MARKER]) if nearest(parent, [_MARKER]) else ""
            raise UserError(
                f"{path}: `{key}` is under `{name[1:] or '/'}`, not a node's `{_MARKER}`. "
                + (near or "Follow config/perception.yaml.")
            )


def _values(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _values(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _matches(section: str, node: str) -> bool:
    wildcards = {"**": r"(/\w+)*", "*": r"/\w+"}
    pattern = "".join(wildcards.get(p, "/" + re.escape(p)) for p in section.split("/")[1:])
    return re.fullmatch(pattern, node) is not None
