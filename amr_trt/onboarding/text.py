"""YAML with comments, which PyYAML cannot write. Names from a bag or a model stay text."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from amr_trt.core.errors import one_line

_WIDTH = 100
NOT_NAMES = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")  # To YAML.


class Commented:
    """`to_do` has each question that the text asks."""

    def __init__(self) -> None:
        self.to_do: list[str] = []
        self._lines: list[str] = []
        self._indent = ""

    def encoded(self) -> bytes:
        return "".join(one_line(line) + "\n" for line in self._lines).encode()

    def comment(self, text: str) -> None:
        start = f"{self._indent}# "
        self._lines += textwrap.wrap(text, _WIDTH, initial_indent=start, subsequent_indent=start)

    def keys(self, **values: object) -> None:
        self._lines += (self._indent + line for line in _lines(values))

    def suggest(self, **values: object) -> None:
        """Keys that count once the user has removed their `# `."""
        self._lines += (f"{self._indent}# {line}" for line in _lines(values))

    def ask(self, question: str, **examples: object) -> None:
        self.to_do.append(question)
        self.comment(f"TO DO: {question}")
        self.suggest(**examples)

    @contextmanager
    def section(self, *names: str) -> Iterator[None]:
        outer = self._indent
        self._lines += [""] * (not outer)
        for name in names:
            self._lines.append(f"{self._indent}{name}:")
            self._indent += "  "
        yield
        self._indent = outer


def _lines(values: Mapping[str, object]) -> Iterator[str]:
    for key, value in values.items():
        name = key if re.fullmatch(r"[a-z]\w*", key, re.A) and key not in NOT_NAMES else _flow(key)
        if isinstance(value, dict):
            yield from (f"{name}:", *(f"  {line}" for line in _lines(value)))
        else:
            yield f"{name}: {_flow(value)}"


def _flow(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
