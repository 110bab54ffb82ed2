"""The file for a bug report, which strangers will read."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import distributions
from typing import Any

from amr_trt import __version__
from amr_trt.core.errors import printable
from amr_trt.core.redaction import HIDDEN, redact_text
from amr_trt.doctor.finding import Finding

FORMAT_VERSION = 1
# Only these: any other may hold a secret, or name a machine.
_VARIABLES = (
    *("ROS_DISTRO", "ROS_DOMAIN_ID", "ROS_LOCALHOST_ONLY", "ROS_AUTOMATIC_DISCOVERY_RANGE"),
    *("RMW_IMPLEMENTATION", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
)
_PACKAGES = re.compile(r"cuda|tensorrt|nvtx|numpy|opencv|onnx|protobuf|rclpy|cv.bridge", re.I)
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|(^|_)(KEY|PASS)($|_)", re.I)
_SHORTEST_SECRET = 6  # A switch's value, such as 1 or false, would blot out ordinary text.


def make_report(findings: Sequence[Finding], benchmark: dict[str, Any]) -> dict[str, Any]:
    packages: dict[str, str] = {}
    for package in distributions():
        with suppress(KeyError, TypeError):  # One that was half removed has no name.
            if _PACKAGES.search(name := package.metadata["Name"]):
                packages.setdefault(name, package.version)
    report = {
        "format_version": FORMAT_VERSION,
        "amr_trt": __version__,
        "exit_code": max(finding.exit_code for finding in findings),
        "checks": [asdict(finding) for finding in findings],
        "benchmark": benchmark or None,
        "system": platform.platform(),
        "packages": dict(sorted(packages.items())),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    return {key: without_secrets(value) for key, value in report.items()}


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if _SECRET_NAME.search(name) and len(secret) >= _SHORTEST_SECRET:
            value = value.replace(secret, HIDDEN)
    value = redact_text(value)
    if (home := os.path.expanduser("~")) != "/":
        value = re.sub(rf"(?<![\w/]){re.escape(home)}(?=/)", "~", value)
    return printable(value)
