"""The host's service on a fake board, and a watchdog that sees that board as a container does."""

import os
import socket
import stat
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from amr_trt.cli.main import main
from amr_trt.power.levers import Levers
from amr_trt.power.mode_socket import SOCKET, ask_host, read_line
from amr_trt.power.nvpmodel import PROGRAM, LeverRefused, Nvpmodel
from amr_trt.power.sensors import Jetson
from amr_trt.power.sim.tree import MODES, Tree
from support.checkout import ROOT


@pytest.fixture
def tree(tmp_path_factory):
    """A socket's path must be short."""
    return Tree(tmp_path_factory.mktemp("host"), (*MODES, (3, "7W", 4, 252, 408_000_000)))


@pytest.fixture
def container(tree, tmp_path_factory):
    root = tmp_path_factory.mktemp("box")
    for name in "sys", "etc", "var", "run":
        (root / name).symlink_to(tree.root / name)
    return root


@pytest.fixture
def serve(tree):
    def start(*modes):
        # Without site-packages, as the host has none of our libraries.
        command = [sys.executable, "-S", "-m", "amr_trt", "power", "--root", tree.root, "--allow"]
        process = subprocess.Popen([*command, *modes], cwd=ROOT, stderr=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        assert any("Listening" in line for line in process.stderr)
        return process

    with ExitStack() as stack:
        yield start


def mode(tree):
    return Jetson(tree.root).read().power_mode


def test_a_container_walks_the_ladder_through_the_host(tree, container, serve, config):
    service = serve("MAXN_SUPER", "25W", "15W")
    assert stat.S_IMODE((tree.root / SOCKET).stat().st_mode) == 0o660
    levers = Levers(container, replace(config, power_modes=("15W", "25W")), container / "record")
    seen = []
    for rung in 3, 4, 0:
        levers.apply(rung, 0)
        seen.append(mode(tree))
    assert seen == ["25W", "15W", "MAXN_SUPER"] and not any(levers.problems.values())
    service.terminate()
    assert service.wait(30) == 0 and not (tree.root / SOCKET).exists()


def test_only_a_whole_allowed_name_reaches_nvpmodel(tree, serve):
    serve("25W", "7W")
    for line in b"15W\n", b"1\n", b"25W --force\n", b"25W", b"\xff\x00\n", b"\n", b"25W" * 400:
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(tree.root / SOCKET))
            client.sendall(line)
            client.shutdown(socket.SHUT_WR)
            assert "allows only: 25W, 7W" in read_line(client)
    assert "needs a reboot" in ask_host(tree.root, "7W", 30)
    assert not (tree.root / "var/calls").exists()
    assert ask_host(tree.root, "25W", 30) == "" and mode(tree) == "25W"


def test_a_silent_client_does_not_block_the_watchdog(tree, serve):
    serve("25W")
    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(str(tree.root / SOCKET))
        assert ask_host(tree.root, "25W", 30) == ""


def test_the_watchdog_says_why_the_host_did_not_switch(tree, container, serve):
    nvpmodel = Nvpmodel(container, 30)

    def refusal(number):
        with pytest.raises(LeverRefused) as refused:
            nvpmodel.switch(nvpmodel.modes[number])
        return str(refused.value)

    assert "does not answer" in refusal(1)
    serve("25W")
    assert "allows only: 25W" in refusal(0)
    tree.write(PROGRAM, "#!/bin/sh\necho NVPM ERROR: bad clock")
    assert refusal(1).startswith("Cannot set the power mode 25W: NVPM ERROR: bad clock.")


def test_a_stop_lets_a_switch_finish(tree, serve):
    script = (tree.root / PROGRAM).read_text()
    tree.write(PROGRAM, script.replace("var/calls\n", "var/calls; sleep 0.5\n"))
    service = serve("25W")
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(tree.root / SOCKET))
        client.sendall(b"25W\n")
        while not os.path.exists(tree.root / "var/calls"):
            time.sleep(0.01)
        service.terminate()
        assert read_line(client) == "ok"
    assert service.wait(30) == 0 and mode(tree) == "25W"


def test_one_service_at_a_time_and_a_new_one_after_a_kill(tree, serve, capsys):
    first = serve("25W")
    assert main(["power", "--root", str(tree.root)]) == 2
    assert "Another service" in capsys.readouterr().err
    assert ask_host(tree.root, "25W", 30) == ""
    first.kill()
    first.wait()
    serve("15W")
    assert ask_host(tree.root, "15W", 30) == "" and mode(tree) == "15W"


def test_a_misspelt_mode_or_another_machine_is_refused(tree, tmp_path, capsys):
    assert main(["power", "--root", str(tree.root), "--allow", "25w"]) == 2
    assert "Did you mean `25W`?" in capsys.readouterr().err
    assert main(["power", "--root", str(tmp_path)]) == 2
    assert "Jetson's host" in capsys.readouterr().err
