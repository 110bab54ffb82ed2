"""`--help`, which fits on a screen, and `--help-all`, which lists every flag."""

import argparse
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

_INDENT = 26  # Where a flag's meaning starts.


@dataclass(frozen=True)
class Help:
    """What a command's module declares as `HELP`.

    `examples` holds shell lines, each below a comment. `common` gives the flags that `--help` shows
    under each title, with spaces between them.
    """

    examples: str
    common: Mapping[str, str]

    def text(self, parser: argparse.ArgumentParser, everything: bool) -> str:
        return "\n".join(self._lines(parser, everything))

    def _lines(self, parser: argparse.ArgumentParser, everything: bool) -> Iterator[str]:
        width = max(80, min(100, shutil.get_terminal_size().columns))
        positional = [action for action in parser._actions if not action.option_strings]
        needed = [a for a in parser._actions if a.required or a in positional]
        yield " ".join(["usage:", parser.prog, *map(_usage, needed), "[FLAGS]"])
        yield from ("", *textwrap.wrap(parser.description or "", width), "", "Examples:")
        yield textwrap.indent(textwrap.dedent(self.examples).strip(), "  ")
        groups = {"Arguments": positional} | {
            title: [parser._option_string_actions[flag] for flag in flags.split()]
            for title, flags in self.common.items()
        }
        shown = [action for actions in groups.values() for action in actions]
        rest = [a for a in parser._actions if a not in shown and a.dest != "help"]
        for title, actions in (groups | {"Other flags": rest * everything}).items():
            if actions:
                yield from ("", f"{title}:")
            for action in actions:
                yield from _entry(action, width)
        if rest and not everything:
            yield from ("", f"`{parser.prog} --help-all` also lists the other flags ({len(rest)}).")


def _usage(action: argparse.Action) -> str:
    if isinstance(action, argparse.BooleanOptionalAction):
        return f"--[no-]{action.option_strings[0][2:]}"
    choices = "|".join(map(str, action.choices or ()))
    value = str(action.metavar or choices or action.dest.upper())
    forms = {0: "", "?": "[{}]", "*": "[{}...]", "+": "{}...", argparse.REMAINDER: "..."}
    return " ".join(
        [*action.option_strings[:1], forms.get(action.nargs, "{}").format(value)]
    ).strip()


def _entry(action: argparse.Action, width: int) -> Iterator[str]:
    name = f"  {_usage(action)}"
    # As in argparse, a text may quote its action's fields, and so writes a percent sign twice.
    meaning = (action.help or "") % vars(action)
    lines = textwrap.wrap(meaning, width - _INDENT, break_on_hyphens=False)
    beside = lines.pop(0) if lines and len(name) < _INDENT - 1 else ""
    yield f"{name:{_INDENT}}{beside}".rstrip()
    yield from (" " * _INDENT + line for line in lines)
