"""The move of a state file from the cache, where earlier releases kept it, to the state folder."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from amr_trt.frames.files import atomic_write, cache_folder, state_folder, sync_folder

log = logging.getLogger(__name__)


def migrated(path: Path) -> Path:
    """The file to use: `path`, unless its earlier copy cannot be moved there.

    Call it before each first read. A kill at any step leaves a whole copy, and the next call goes
    on from there. Of two copies, the one in the state folder is the later.
    """
    if not path.is_relative_to(state_folder()):
        return path
    old = cache_folder() / path.relative_to(state_folder())
    moved = path.with_name(f".{path.name}.moved")
    if not os.path.isfile(old) or os.path.lexists(moved) or old.resolve() == path.resolve():
        return path
    if not os.path.lexists(path):
        try:
            with atomic_write(path) as file:
                file.write(old.read_bytes())
        except OSError as error:
            if os.path.lexists(path):  # Another process was quicker.
                return path
            log.warning(
                "Cannot move %s to %s: %s. It stays in use, so do not clear the cache. Set "
                "AMR_TRT_STATE to a writable folder.",
                *(old, path.parent, error.strerror),
            )
            return old
        for folder in path.parents:  # Each may be new, and must outlast a power cut.
            sync_folder(folder)
        log.info("Moved %s to %s.", old, path)
    try:
        old.unlink(missing_ok=True)
        sync_folder(old.parent)
    except OSError:
        # No file is a state too, so a copy in a read-only cache must not come back.
        with suppress(OSError), atomic_write(moved):
            pass
        sync_folder(path.parent)
    return path
