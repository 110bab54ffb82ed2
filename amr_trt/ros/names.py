"""How cameras and models name their topics and parameters."""

import re

from amr_trt.frames.errors import UserError


def topic_name(*parts: str) -> str:
    """The only camera, or the only model, has no name, and so adds no part."""
    return "/".join(filter(None, parts))


def check_names(names: tuple[str, ...], where: str) -> None:
    for name in names:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
            raise UserError(
                f"{where} has `{name}`, which cannot be part of a topic's name. "
                "Use a letter, and then letters, digits or `_`."
            )
        if names.count(name) > 1:
            raise UserError(f"{where} has `{name}` twice. Give each its own name.")
