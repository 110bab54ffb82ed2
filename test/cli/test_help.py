import re
import shlex

import pytest

from amr_trt.cli.main import COMMANDS, Parser, main, module_of
from amr_trt.core.errors import nearest


def shown(capsys, *words):
    assert main(words) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_a_screen_and_help_all_has_every_flag(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    short, whole = shown(capsys, command, "--help"), shown(capsys, command, "--help-all")
    assert short.count("\n") <= 70 and max(map(len, whole.splitlines())) <= 100
    examples = re.findall(rf"^  amr-trt {command}(.*)", short, re.M)
    assert examples and "option_strings" not in whole  # What a bare percent sign prints.
    for example in examples:
        module_of(command).add_arguments(parser := Parser(allow_abbrev=False))
        parser.parse_args(shlex.split(example))
    listed = re.findall(r"^  (--[\w-]+)", whole.replace("[no-]", ""), re.M)
    flags = [action for action in parser._actions[1:] if action.option_strings]
    assert sorted(listed) == sorted(action.option_strings[0] for action in flags)
    assert all(action.help for action in parser._actions)
    assert all(f"  {a.option_strings[0]}" in short for a in flags if a.required)
    assert ("--help-all" in short) == (short != whole)


def test_the_overview_has_every_command(capsys):
    assert re.findall(r"^  (\S+) ", shown(capsys, "--help"), re.M) == list(COMMANDS)


def test_only_a_near_name_is_suggested(capsys):
    known = "fork", "plate", "dog", "truck", "person", "hot", "tag36h11", "cell phone", "--score"
    slips = {"persn": "person", "hto": "hot", "Trucks": "truck", "36h11": "tag36h11"}
    slips |= {"cell_phone": "cell phone", "--scor": "--score", "perosn": "person"}
    assert {word: nearest(word, known) for word in slips} == slips
    others = "forklift", "pallet", "door", "rack", "worker", "phone", "--source", "", "x" * 10**6
    assert not any(nearest(word, known) for word in others)
    assert main(["health", "--colour"]) == 2 and "--help-all" in capsys.readouterr().err
