"""What may be shown of an address: its scheme, host and port.

Cameras and servers take secrets in the login, the path and the query, under any name. So nothing
here looks for secrets. It lists what is known to be harmless, and all the rest becomes `***`.
"""

import os
import re

HIDDEN = "***"

_SCHEME = r"[A-Za-z][A-Za-z0-9+]+://?"  # pathlib makes one slash of two.
_IP = r"(?:\d{1,3}(?:\.\d{1,3}){3}|\[[0-9A-Fa-f:.]+\])"
_PORT = r"(?::\d{1,5})?"
# A model's public name, and the pattern that our own advice gives.
_PUBLIC = re.compile(r"hf://[\w.-]+/[\w.-]+@[\w.-]+/[\w./-]+|\w+://HOST(:\d+)?/PATH")
# What a path has not, and an address or a pipeline without its scheme has.
_NO_PATH = re.compile(r"[:@?=]|\w//|^\s*[\w-]+(\.[\w-]+)+/")

_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|\S)+"""
_ELEMENT = re.compile(r"[\w-]+|(video|image)/[\w-]+(\(memory:\w+\))?(,\w+=[\w()/]+)*,?")
_SETTING = re.compile(
    r"(device|format|framerate|height|width|is-live|latency|num-buffers|pattern|protocols|port"
    r"|sensor-id|flip-method|drop|max-buffers|sync)=[\w()/.-]+,?"
)
_IN_TEXT = re.compile(
    rf"""(?P<quote>['"`])(?P<quoted>(?:[\w.]+:=)?{_SCHEME}(?:\\.|[^\\\n])*?)"""
    r"(?=(?P=quote)(?:[\s.,:;)\]]|$))"
    rf"|gst:/+\S+(?: +(?:! +\S+|[\w-]+={_WORD}))*"
    rf"|(?<![A-Za-z0-9+]){_SCHEME}(?:[^\s/:]+:[^\s/]*(?: [^\s/:]+){{1,3}}@)?\S+"
)
# A word that has a login or a query, and has lost its scheme.
_BARE = re.compile(r"(?<!\S)(?!\S*:/)(?:[^\s:]*:\S*@|[^\s?]*\?\w+=)\S*")


def redact(address: str) -> str:
    """For one whole value, such as a camera's `source`. A file's path stays as it is."""
    if not (match := re.fullmatch(rf"(\s*{_SCHEME})(.*)", address, re.DOTALL)):
        return HIDDEN if _NO_PATH.search(address) and not os.path.exists(address) else address
    scheme, rest = match.groups()
    if not rest or _PUBLIC.fullmatch(address):
        return address
    if scheme.lower().startswith("gst:"):
        return scheme + _pipeline(rest)
    # People paste passwords that hold @, / or ?. If an @ follows one of the last two, what stands
    # where a host would may be part of a secret, unless it is an IP address.
    name = _IP if re.search(r"[/?#].*@", rest, re.DOTALL) else rf"(?:{_IP}|[\w.-]+)"
    if not (host := re.search(rf"(?:^|@)({name}{_PORT})(?=[/?#]|\Z)", rest)):
        return scheme + HIDDEN
    return address if rest.rstrip("/") == host[1] else f"{scheme}{host[1]}/{HIDDEN}"


def redact_text(text: str) -> str:
    """For a message, which may quote an address that was given in any place."""
    return _BARE.sub(lambda word: redact(word[0]), _IN_TEXT.sub(_in_text, text))


def _in_text(match: re.Match[str]) -> str:
    if match["quote"]:
        key, address = re.split(rf"(?={_SCHEME})", match["quoted"], maxsplit=1)
        return match["quote"] + key + redact(address)
    address = match[0].rstrip(".,:;)]'\"`")
    return redact(address) + match[0][len(address) :]


def _pipeline(text: str) -> str:
    """GStreamer's elements, caps and a few usual settings."""
    shown: list[str] = []
    for word in re.findall(_WORD, text):
        key, _, value = word.partition("=")
        first = not shown or shown[-1] == "!"
        if word == "!" or _SETTING.fullmatch(word) or (first and _ELEMENT.fullmatch(word)):
            shown.append(word)
        elif key in ("location", "uri") and re.match(_SCHEME, value := value.strip("\\'\"")):
            shown.append(f"{key}={redact(value)}")
        else:
            shown.append(f"{key}={HIDDEN}" if value and re.fullmatch("[a-z-]+", key) else HIDDEN)
    return " ".join(shown) if HIDDEN in "".join(shown) else text
