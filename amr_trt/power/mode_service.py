"""Sets an allowed power mode for whoever may open its socket, and does nothing else.

It runs as root on a host that may have none of our libraries, so it imports none.
"""

import fcntl
import logging
import os
import select
import socket
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from amr_trt.core.errors import UserError, suggest
from amr_trt.power.mode_socket import DONE, SOCKET, read_line, write_line
from amr_trt.power.modes import CONF
from amr_trt.power.nvpmodel import LeverRefused, Nvpmodel

_NVPMODEL_TIMEOUT_S = 10.0
_CLIENT_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


class ModeService:
    def __init__(self, root: Path, allowed: Collection[str]) -> None:
        self._path = root / SOCKET
        self._nvpmodel = Nvpmodel(root, _NVPMODEL_TIMEOUT_S, is_host=True)
        modes = {mode.name: mode for mode in self._nvpmodel.modes.values()}
        if not modes:
            raise UserError(f"{root / CONF} names no power mode. Run this on a Jetson's host.")
        for name in sorted(set(allowed) - modes.keys()):
            raise UserError(f"This board has no power mode `{name}`. {suggest(name, modes)}")
        self._allowed = {name: modes[name] for name in allowed}
        if allowed and (usual := self._nvpmodel.current()) and usual.name not in allowed:
            log.warning("%s is not allowed, so the watchdog cannot return to it.", usual.name)

    def serve(self, stopping: Callable[[], object]) -> None:
        """One request at a time, as two nvpmodels at once would mix their modes."""
        with self._listening() as server:
            log.info("Listening on %s for: %s.", self._path, ", ".join(self._allowed) or "no mode")
            while not stopping():
                if select.select([server], [], [], 0.5)[0]:
                    with suppress(OSError), server.accept()[0] as client:
                        client.settimeout(_CLIENT_TIMEOUT_S)
                        write_line(client, self._answer(read_line(client)))

    def _answer(self, name: str) -> str:
        if name not in self._allowed:
            log.warning("Refused %r.", name[:40])
            return (
                f"The host allows only: {', '.join(self._allowed) or 'no mode'}. "
                "Name each mode to `sudo docker/install-host`, the usual one too."
            )
        try:
            if self._nvpmodel.current() != self._allowed[name]:
                self._nvpmodel.switch(self._allowed[name])
        except LeverRefused as error:
            log.warning("%s", error)
            return str(error)
        log.info("The power mode is %s.", name)
        return DONE

    @contextmanager
    def _listening(self) -> Iterator[socket.socket]:
        path = self._path
        with ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                folder = os.open(path.parent, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink(missing_ok=True)  # Left by one that was killed.
                server = stack.enter_context(socket.socket(socket.AF_UNIX))
                server.bind(str(path))
                stack.callback(path.unlink, missing_ok=True)
                path.chmod(0o660)  # Before `listen`, so nobody else has ever connected.
                server.listen()
            except BlockingIOError:
                raise UserError(f"Another service listens on {path}. Stop it first.") from None
            except OSError as error:
                raise UserError(
                    f"Cannot listen on {path}: {error.strerror or error}. Run this as root."
                ) from None
            yield server
