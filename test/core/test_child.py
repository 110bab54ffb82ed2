"""The one runner of child processes, with real children."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from amr_trt.core.child import ChildFailed, ChildTimedOut, run_child
from amr_trt.core.errors import UserError
from support.children import note_pid_and_wait, until, warn_and_crash


def state(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status()
    return psutil.STATUS_ZOMBIE


def test_a_warning_survives_a_crash_and_does_not_pass_for_its_reason(caplog):
    with pytest.raises(ChildFailed, match="It crashed: Killed") as failure:
        run_child("it", warn_and_crash)
    assert (failure.value.status, failure.value.last_line) == (-signal.SIGKILL, "The reason.")
    assert caplog.messages == ["it: Mind this."]


def test_time_paused_is_no_timeout(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    hours, real = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + 3600 * len(hours))

    def is_hot():
        if not (tmp_path / "pid").exists() or (tmp_path / "go").exists():
            return False
        if len(hours) == 2:
            (tmp_path / "go").touch()
            return False
        if state(int((tmp_path / "pid").read_text())) == psutil.STATUS_STOPPED:
            hours.append(1)
        return True

    assert run_child("it", partial(note_pid_and_wait, tmp_path), 600, is_hot) == "done"
    assert {"Pausing it until the board cools.", "Going on with it."} <= set(caplog.messages)


def test_time_running_is():
    with pytest.raises(ChildTimedOut):
        run_child("it", partial(time.sleep, 600), 0.5)


@pytest.mark.parametrize("nested", [False, True])
def test_a_paused_child_dies_with_its_parent(tmp_path, nested):
    call = f"partial(pause_a_child_for_good, Path({str(tmp_path)!r}))"
    program = "from pathlib import Path; from support.children import *; " + (
        f"run_child('it', {call})" if nested else f"{call}()"
    )
    path = os.pathsep.join(sys.path)
    environment = {**os.environ, "PYTHONPATH": path}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as parent:
        try:
            until((tmp_path / "pid").exists)
            pid = int((tmp_path / "pid").read_text())
            until(lambda: state(pid) == psutil.STATUS_STOPPED)
        finally:
            parent.kill()
    until(lambda: state(pid) == psutil.STATUS_ZOMBIE)


def test_a_temporary_folder_that_takes_no_files_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(UserError, match="Set TMPDIR"):
        run_child("it", os.getpid)
