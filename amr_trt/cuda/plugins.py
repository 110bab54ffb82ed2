"""A user's plugin libraries, which the builder and the runtime both need."""

import ctypes
from functools import cache
from pathlib import Path

from amr_trt.cuda.versions import has_plugin_entry, trt
from amr_trt.frames.errors import UserError


@cache
def load_plugin(path: Path) -> ctypes.CDLL:
    """A library registers its plugins as it loads, or else lists them when TensorRT asks."""
    try:
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise UserError(
            f"`plugins` names {path}, which does not load: {error}. "
            "Build it for this machine and this TensorRT."
        ) from None
    if has_plugin_entry(library):
        # This also fails for a library that does both. A missing plugin is named when it is needed.
        trt.get_plugin_registry().load_library(str(path))
    return library
