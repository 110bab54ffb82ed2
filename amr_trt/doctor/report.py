"""The file for a bug report, which strangers will read."""

import os
import platform
import pwd
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from amr_trt import __version__
from amr_trt.core.errors import printable
from amr_trt.core.files import cache_folder, shipped_folder, state_folder
from amr_trt.core.redaction import HIDDEN, redact_text
from amr_trt.doctor.finding import Finding
from amr_trt.doctor.parts import SelfTest
from amr_trt.ros.middleware.transport import CYCLONE_URI, PROFILE

FORMAT_VERSION = 1
# Only these: any other may hold a secret, or name a machine.
_VARIABLES = (
    *("ROS_DISTRO", "ROS_DOMAIN_ID", "ROS_LOCALHOST_ONLY", "ROS_AUTOMATIC_DISCOVERY_RANGE"),
    *("RMW_IMPLEMENTATION", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
)
_PATH_VARIABLES = (PROFILE, CYCLONE_URI, "VIRTUAL_ENV", "TMPDIR")
_PACKAGES = re.compile(r"cuda|tensorrt|nvtx|numpy|opencv|onnx|protobuf|rclpy|cv.bridge", re.I)
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|(^|_)(KEY|PASS)($|_)", re.I)
_SHORTEST_SECRET = 6  # A switch's value, such as 1 or false, would blot out ordinary text.
# Paths that are the same on every machine. Any other, and any topic or node, may name a customer.
_COMMON = re.compile(
    r"/(sys|proc|usr/lib|opt/ros|opt/amr_trt|run/amr-trt|var/lib/nvpmodel)(/.*)?"
    r"|/dev(?!/v4l/)(/.*)?|/etc/nv[\w.]+|/(cache|state|clock|diagnostics|tf|tf_static)"
)
_WORD_END = r"""[^\s'"`,;()]*[^\s'"`,;().:]"""
_IDENTIFIER = "|".join(
    (
        rf"[A-Za-z][\w+]+://?{_WORD_END}",  # An address.
        rf"(?<![\w/.*-])(?:~|\.\.?)?/{_WORD_END}",  # A path, a topic or a node.
        r"(?<!tensorrt )(?<!tensorrt_rtx )(?<!TensorRT )(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)",
        r"(?:GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*",
    )
)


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
    return _each_text(value, _without_secrets)


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _without_secrets(text: str) -> str:
    for name, secret in os.environ.items():
        if _SECRET_NAME.search(name) and len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    text = redact_text(text)
    if (home := os.path.expanduser("~")) != "/":
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?=/)", "~", text)
    return printable(text)


def anonymous(
    report: dict[str, Any], root: Path, topics: Sequence[str], test: SelfTest | None
) -> dict[str, Any]:
    """With a number, such as <1>, for each name of a person, machine, file, topic or model."""
    names = {_without_secrets(name) for name in _own_names(report, root, topics, test)}
    names = {name for name in names if name.strip("/.~") and not _COMMON.fullmatch(name)}
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    # Known names come first, since only they can be followed past a space.
    pattern = re.compile(rf"(?<![\w-])(?:{known})(?:[/.]{_WORD_END})?(?![\w-])|{_IDENTIFIER}")
    numbers: dict[str, int] = {}

    def hidden(match: re.Match[str]) -> str:
        if _COMMON.fullmatch(found := match[0]):
            return found
        return f"<{numbers.setdefault(found, len(numbers) + 1)}>"

    def hide(value: Any) -> Any:
        return _each_text(value, lambda text: pattern.sub(hidden, text))

    checks = [c | {"found": hide(c["found"]), "fix": hide(c["fix"])} for c in report["checks"]]
    others = {key: hide(report[key]) for key in ("benchmark", "system", "environment")}
    return report | {"checks": checks, **others}


def _own_names(
    report: dict[str, Any], root: Path, topics: Sequence[str], test: SelfTest | None
) -> Iterable[str]:
    yield from (platform.node(), platform.node().partition(".")[0], *topics)
    with suppress(KeyError):  # A container need not know its user.
        yield from {pwd.getpwuid(os.getuid()).pw_name} - {"root"}
    yield from map(str, (root, cache_folder(), state_folder()))
    yield from (os.environ.get(name, "") for name in _PATH_VARIABLES)
    yield from test.prompts if test else ()
    given = [test.images] if test and test.images else []
    if test and test.model and not os.path.isfile(shipped_folder("models") / f"{test.model}.yaml"):
        given.append(Path(test.model))
        yield test.model
        yield (report["benchmark"] or {}).get("settings", {}).get("model", "")
    for path in given:
        whole = Path(os.path.abspath(os.path.expanduser(path)))
        yield from map(str, (path, whole, whole.parent, whole.name, whole.stem))
        if whole.stem == "model":  # It is then called after its folder.
            yield whole.parent.name
