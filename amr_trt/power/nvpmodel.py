"""Runs `nvpmodel` with a timeout and no way to agree to a reboot, and reads the result back."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from amr_trt.power.mode_socket import SOCKET, ask_host
from amr_trt.power.modes import STATUS, Mode, queried_mode, read_modes, stored_mode

PROGRAM = "usr/sbin/nvpmodel"


class LeverRefused(Exception):
    """A lever did not move. The message says why, and what to do."""


class Nvpmodel:
    """It asks the host's service where there is one, unless it is that service's own."""

    def __init__(self, root: Path, timeout_s: float, is_host: bool = False) -> None:
        self._root, self._timeout_s, self._is_host = root, timeout_s, is_host
        self._program = str(root / PROGRAM)  # Never the PATH's, which is another root's.
        self.modes = read_modes(root)
        self._stored = stored_mode(root)
        self._current = self._query() if self.modes else None

    def current(self) -> Mode | None:
        """It starts a process only after someone has changed the mode."""
        if (stored := stored_mode(self._root)) != self._stored:
            self._stored, self._current = stored, self._query()
        return self._current

    def switch(self, mode: Mode) -> None:
        current = self.current()
        if current is None or current.masks != mode.masks:
            raise LeverRefused(f"The power mode {mode.name} needs a reboot, so it is not used.")
        why_not = self._set(mode)
        self._stored = stored_mode(self._root)
        self._current = self._query()
        if self._current != mode:
            said = f"Cannot set the power mode {mode.name}: "
            raise LeverRefused(said + why_not.removeprefix(said))

    def _set(self, mode: Mode) -> str:
        """What to say if the mode then turns out to be another."""
        is_in_container = not os.path.exists(self._program)
        if not self._is_host and (is_in_container or os.path.exists(self._root / SOCKET)):
            return ask_host(self._root, mode.name, self._timeout_s) or (
                f"{self._root / STATUS} does not show it. Mount that file's folder from the host."
            )
        command = [self._program, "-m", str(mode.id)]
        needs_sudo = os.geteuid() != 0 and self._root == Path("/")
        return explain(self._run(["sudo", "-n", *command] if needs_sudo else command), command)

    def _query(self) -> Mode | None:
        answer = queried_mode(self._run([self._program, "-q"]), self.modes)
        return answer or (None if self._stored is None else self.modes.get(self._stored))

    def _run(self, command: list[str]) -> str:
        try:
            # A file, as a pipe could be held open for ever by a child that we may not kill.
            with tempfile.TemporaryFile() as output:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C must not leave a mode half set.
                )
                try:
                    process.wait(self._timeout_s)
                except subprocess.TimeoutExpired:
                    with suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
                    return f"nvpmodel gave no answer in {self._timeout_s:g} s"
                output.seek(0)
                return output.read(4096).decode(errors="replace")
        except OSError as error:
            return f"{command[0]}: {error.strerror}"


def explain(output: str, command: list[str]) -> str:
    if "Reboot required" in output:
        return "nvpmodel wants a reboot for it. Take it out of `power_modes`."
    lines = [line for line in output.splitlines() if line.strip() and "NVPM WARN" not in line]
    cause = lines[0].strip().rstrip(".!") if lines else "the mode did not change"
    if any(word in output.lower() for word in ("sudo", "permi", "root", "read-only")):
        rule = f"USER ALL=(root) NOPASSWD: {' '.join(command)}"
        return f"{cause}. Grant `{rule}` in sudoers, and the same for the usual mode."
    return f"{cause}. Try `sudo {' '.join(command)}` on the host."
