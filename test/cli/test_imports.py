"""What a command loads before it does anything. Some run often, or where little is installed."""

import subprocess
import sys

import pytest


def foreign_packages(*modules):
    """Those that the modules load, apart from ours and Python's own."""
    code = f"""
import sys
before = set(sys.modules)
import {", ".join(modules)}
print(*{{name.partition(".")[0] for name in sys.modules.keys() - before}})
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    return set(loaded) - sys.stdlib_module_names - {"amr_trt"}


def test_power_needs_only_pythons_own_library():
    assert not foreign_packages("amr_trt.cli.main", "amr_trt.cli.power")


@pytest.mark.parametrize("command", ["doctor", "health", "watchdog"])
def test_some_commands_start_with_no_compiled_library(command):
    loaded = foreign_packages("amr_trt.cli.main", f"amr_trt.cli.{command}")
    assert {name for name in loaded if "cython" not in name} <= {"filelock", "yaml"}


@pytest.mark.parametrize("node", ["amr_trt.ros.probes.listener", "amr_trt.ros.watchdog.run"])
def test_the_health_check_and_the_watchdog_load_nothing_of_the_pipeline(node):
    pytest.importorskip("rclpy")
    heavy = {"cv2", "onnx", "onnxruntime", "scipy", "matplotlib", "prometheus_client", "tqdm"}
    assert not foreign_packages(node) & heavy
