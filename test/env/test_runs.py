"""The rules of conftest.py, tried on a small tree of tests that has a copy of it."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from support.checkout import ROOT
from support.isolation import claim_domain, free_port

STARTS_ROS = """
import subprocess, sys, pytest

CODE = "import rclpy; rclpy.init(args=[]); rclpy.shutdown()"

@pytest.fixture(scope="module")
def started(): exec(CODE)

def test_here(): exec(CODE)
def test_in_a_child(): subprocess.check_call([sys.executable, "-c", CODE])
def test_in_a_fixture(started): pass
def test_none(): pass

@pytest.mark.node
def test_marked(): exec(CODE)
"""
ONE_OF_EACH = """
import pytest

@pytest.mark.parametrize("kind", [
    "plain", *(pytest.param(m, marks=getattr(pytest.mark, m)) for m in ("gpu", "node", "slow"))
])
def test_one(kind): pass
"""
TELLS_ITS_PLACE = """
import json, os, pathlib

def test_tell():
    names = "ROS_DOMAIN_ID", "AMR_TRT_CACHE", "AMR_TRT_STATE"
    pathlib.Path(f"{os.getpid()}.json").write_text(json.dumps([os.environ[n] for n in names]))
"""


def run_tests(folder, files, *flags):
    """The names of the tests, by their outcome."""
    for name, text in files.items():
        (folder / "test" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "test" / name).write_text(text)
    for name in "pyproject.toml", "test/conftest.py":
        shutil.copy(ROOT / name, folder / name)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment["PYTHONPATH"] = f"{ROOT}:{ROOT / 'test'}:{os.environ.get('PYTHONPATH', '')}"
    command = sys.executable, "-m", "pytest", "-rA", "--color=no", *flags
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    lines = [line.split() for line in done.stdout.splitlines() if "::" in line]
    return {
        outcome: {words[1].partition("::")[2] for words in lines if words[0] == outcome}
        for outcome in ("PASSED", "FAILED")
    }


@pytest.mark.node
def test_an_unmarked_test_that_starts_ros_fails(tmp_path):
    in_its_folder = "def test_by_folder(): import rclpy; rclpy.init(args=[]); rclpy.shutdown()"
    assert run_tests(tmp_path, {"test_a.py": STARTS_ROS, "ros/test_b.py": in_its_folder}) == {
        "PASSED": {"test_none", "test_marked", "test_by_folder"},
        "FAILED": {"test_here", "test_in_a_child", "test_in_a_fixture"},
    }


def test_a_quick_run_takes_only_unmarked_tests(tmp_path):
    files = {"test_a.py": ONE_OF_EACH, "ros/test_b.py": "def test_by_folder(): pass"}
    assert run_tests(tmp_path, files, "--quick") == {"PASSED": {"test_one[plain]"}, "FAILED": set()}


def test_workers_share_no_domain_cache_or_state(tmp_path):
    run_tests(tmp_path, {"test_a.py": TELLS_ITS_PLACE}, "-n", "2", "--dist", "each")
    first, second = (json.loads(path.read_text()) for path in tmp_path.glob("*.json"))
    assert len({*first, *second, os.environ["ROS_DOMAIN_ID"]}) == 7


def test_a_domain_that_is_held_is_passed_over():
    with ExitStack() as stack:
        assert (
            len({int(os.environ["ROS_DOMAIN_ID"]), claim_domain(stack), claim_domain(stack)}) == 3
        )


def test_no_port_is_given_twice_running():
    assert free_port() != free_port()
