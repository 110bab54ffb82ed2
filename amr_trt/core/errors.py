"""A user's mistake, a bad frame and a GPU fault are not bugs, so none of them shows a traceback."""

import re
from collections.abc import Iterable

from amr_trt.core.redaction import redact_text

# Control codes, line breaks, marks that reverse the text, and a file name's bytes outside UTF-8.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_WORD = 200


class UserError(Exception):
    """Bad input or environment. The message says what was found and what to do. Exit code 2."""

    def __init__(self, message: object) -> None:
        # Users give addresses in any place, and messages quote what was given.
        super().__init__(redact_text(str(message)))


class FrameError(UserError):
    """One frame cannot give a result. The next one may."""


class GpuFault(Exception):
    """CUDA or TensorRT failed at run time, and only a new process recovers. Exit code 3."""


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word of which `word` could be a slip of the keys, or most of it."""
    typed, near = word.lower().lstrip("-"), {}
    if len(typed) > _LONGEST_WORD:  # The work grows with the square of the length.
        return None
    for choice in known:
        meant = choice.lower().lstrip("-")
        allowed = max(1, min(len(typed), len(meant)) // 4)
        if typed in meant and len(typed) > 0.6 * len(meant):
            near[choice] = len(meant) - len(typed)
        elif abs(len(typed) - len(meant)) <= allowed and (edits := _edits(typed, meant)) <= allowed:
            near[choice] = edits
    return min(near, key=near.__getitem__, default=None)


def _edits(a: str, b: str) -> int:
    """How many letters must be added, dropped, changed or swapped with their neighbour."""
    rows = [list(range(len(b) + 1))]
    for i, x in enumerate(a):
        above, row = rows[-1], [i + 1]
        for j, y in enumerate(b):
            row.append(min(above[j + 1] + 1, row[j] + 1, above[j] + (x != y)))
            if i and j and (a[i - 1], x) == (y, b[j - 1]):
                row[-1] = min(row[-1], rows[-2][j - 1] + 1)
        rows = [above, row]
    return rows[-1][-1]


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown key": the nearest known word, or else the choices."""
    choices = list(known)
    if near := nearest(word, choices):
        return f"Did you mean `{near}`?"
    more = ", …" if len(choices) > 20 else ""
    return f"Choose from: {', '.join(choices[:20])}{more}."


def causes(*texts: str) -> str:
    """A diagnostic's text: the first cause, and then each other one after "Also"."""
    return " Also: ".join(dict.fromkeys(filter(None, texts)))


def printable(text: str) -> str:
    """A file's name need not be UTF-8, and ROS, Prometheus and MCAP take nothing else."""
    return text.encode(errors="replace").decode()


def one_line(text: str) -> str:
    """For a console or a log, where a name in `text` must add no line and no escape code."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1].replace(r"\udc", r"\x"), text)
