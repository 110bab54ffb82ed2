"""The manual's lists of names and defaults, held against the code."""

import argparse
import re
import runpy
from contextlib import ExitStack

import pytest
import rclpy
import yaml

import amr_trt
from amr_trt.cli.main import COMMANDS, module_of
from amr_trt.core.backend import STAGES
from amr_trt.ros.middleware.start import private_context
from amr_trt.ros.settings import Settings
from support.checkout import ROOT
from support.manual import PAGES, commands, prose, quoted, rows

# The tables headed `Key` or `Setting`, with a `Default`, on any page.
REFERENCE = [
    (quoted(row.get("Key") or row["Setting"]), row["Default"])
    for page in PAGES
    for row in rows(page)
    if "Default" in row and row.keys() & {"Key", "Setting"}
]


@pytest.fixture(scope="module")
def parameters():
    """All that the real nodes declare."""
    with ExitStack() as stack:
        context = private_context(stack)
        nodes = [rclpy.create_node(name, context=context) for name in STAGES]
        yield {key: o for node in Settings(nodes, str).all for key, o in node.options.items()}
        for node in nodes:
            node.destroy_node()


def flags_of(command):
    module_of(command).add_arguments(parser := argparse.ArgumentParser())
    return {"--help-all", *parser._option_string_actions}


@pytest.mark.node
def test_the_reference_is_what_the_declarations_give():
    """To renew it, run tools/reference.py."""
    assert runpy.run_path(str(ROOT / "tools/reference.py"))["page"]() == prose("reference.md")


@pytest.mark.node
def test_the_parameters_are_those_of_the_nodes(parameters):
    assert {key for keys, _ in REFERENCE for key in keys} == parameters.keys()


@pytest.mark.node
def test_their_defaults_are_true(parameters):
    checked = 0
    for keys, cell in REFERENCE:
        stated = [word.strip("`") for word in cell.split(", ")]
        for key, word in zip(keys, stated * len(keys), strict=False):
            default = parameters[key].default
            if re.fullmatch(r"-?[\d.]+|true|false", word) or (default and f"`{word}`" in cell):
                value = yaml.safe_load(word)
                assert (tuple(value) if isinstance(value, list) else value) == default, key
                checked += 1
    assert checked > 50


def test_the_commands_are_listed():
    listed = {quoted(r["Command"])[0].split()[0] for r in rows("commands.md") if "Command" in r}
    assert listed == COMMANDS.keys()


def test_every_flag_that_a_table_or_a_mention_gives_exists():
    known = {command: flags_of(command) for command in COMMANDS}
    assert any(row.get("Flag") for page in PAGES for row in rows(page))
    for page in PAGES:
        for text in quoted(prose(page)):
            command = text.removeprefix("amr-trt ").split()[0]
            if command in known:
                assert set(re.findall(r"--[\w-]+", text)) <= known[command] | {"--ros-args"}, text
        listed = {q.split()[0] for row in rows(page) for q in quoted(row.get("Flag", ""))}
        assert listed <= set().union(*known.values()), page


def test_the_launch_arguments_that_pages_use_exist():
    declared = {q for r in rows("reference.md") for q in quoted(r.get("Launch argument", ""))}
    launch = "ros2 launch amr_trt perception.launch.py"
    words = [word for page in PAGES for line in commands(page, launch) for word in line]
    assert words and {word.partition(":=")[0] for word in words} <= declared


def test_the_public_names_are_listed_and_load():
    listed = set(re.findall(r"`amr_trt\.(\w+)`", prose("api.md")))
    assert listed == {*amr_trt._PUBLIC, "__version__"}
    assert all(getattr(amr_trt, name) for name in listed)
