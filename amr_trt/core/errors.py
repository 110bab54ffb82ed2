"""A user's mistake, a bad frame and a GPU fault are not bugs, so none of them shows a traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from amr_trt.core.redaction import redact_text

# Control codes, line breaks, marks that reverse the text, and a file name's bytes outside UTF-8.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """Bad input or environment. The message says what was found and what to do. Exit code 2."""

    def __init__(self, message: object) -> None:
        # Users give addresses in any place, and messages quote what was given.
        super().__init__(redact_text(str(message)))


class FrameError(UserError):
    """One frame cannot give a result. The next one may."""


class GpuFault(Exception):
    """CUDA or TensorRT failed at run time, and only a new process recovers. Exit code 3."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown key": the nearest known word, or else the choices."""
    choices = list(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.6)
    if nearest:
        return f"Did you mean `{by_lower_case[nearest[0]]}`?"
    more = ", …" if len(choices) > 20 else ""
    return f"Choose from: {', '.join(choices[:20])}{more}."


def printable(text: str) -> str:
    """A file's name need not be UTF-8, and ROS, Prometheus and MCAP take nothing else."""
    return text.encode(errors="replace").decode()


def one_line(text: str) -> str:
    """For a console or a log, where a name in `text` must add no line and no escape code."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1].replace(r"\udc", r"\x"), text)
