"""The board, its JetPack, its sensors, and who may use its devices. All of it is only read."""

import grp
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from amr_trt.doctor.finding import OK, SKIP, WARN, Finding, failure
from amr_trt.power.mode_socket import SOCKET
from amr_trt.power.sensors import Jetson, find_sensors, l4t_release
from amr_trt.power.sysfs import GpuClock, read_text

_MODEL_FILES = ("proc/device-tree/model", "sys/firmware/devicetree/base/model")
_JETPACKS = {36: "6", 39: "7.2"}  # By L4T's first number. 38 has no Orin.
_GPU_DEVICES = ("nvmap", "nvhost-ctrl-gpu", "nvgpu/igpu0/ctrl", "nvidiactl", "nvidia[0-9]*")
_HOST_FIX = "Run `sudo docker/install-host` on the host, and join the group amr-trt-power."
_NEAR_THROTTLING_C = 10


def is_jetson(root: Path) -> bool:
    return bool(l4t_release(root)) or "Jetson" in _model(root) or Jetson(root).present


def check_board(root: Path) -> Iterator[Finding]:
    jetson = is_jetson(root)
    name = _model(root) or ("A Jetson" if jetson else "Not a Jetson")
    yield Finding("board", OK, f"{name}; {platform.machine()}, {os.cpu_count()} cores.")
    if jetson:
        yield _jetpack(l4t_release(root))
    yield _sensors(root, jetson)
    yield _devices("GPU devices", root, _GPU_DEVICES, fatal=True)
    yield _devices("camera devices", root, ("video[0-9]*",), fatal=False)
    if jetson:
        yield _levers(root)


def _model(root: Path) -> str:
    return next(filter(None, (read_text(root / file).strip("\0") for file in _MODEL_FILES)), "")


def _jetpack(release: str) -> Finding:
    if not release:
        fix = "In a container, add `--runtime nvidia`, or mount that file."
        return Finding("JetPack", WARN, "/etc/nv_tegra_release names no release.", fix)
    major, fix = int(release.partition(".")[0]), "Flash JetPack 6, or 7.2 or later."
    if major in _JETPACKS:
        return Finding("JetPack", OK, f"JetPack {_JETPACKS[major]}, L4T {release}.")
    if major < min(_JETPACKS):
        return failure("JetPack", f"L4T {release} is older than JetPack 6.", fix)
    fix = "Run `amr-trt doctor --self-test` before relying on it."
    return Finding("JetPack", WARN, f"L4T {release} is neither JetPack 6 nor 7.2.", fix)


def _sensors(root: Path, jetson: bool) -> Finding:
    sensors, fix = find_sensors(root), "In a container, mount /sys and give its place as `--root`."
    if not sensors and not jetson:
        return Finding("sensors", SKIP, "None, so the watchdog cannot act on heat.")
    if not sensors or not (sample := sensors.read()).temps_c:
        return failure("sensors", "No thermal zone answers, so heat would go unseen.", fix)
    hottest_c = max(sample.temps_c.values())
    found = f"{hottest_c:.0f} °C" + (f", {sample.watts:.1f} W" if sample.watts else "")
    found += f", power mode {sample.power_mode}." if sample.power_mode else "."
    if sample.silent:
        found += f" No answer from {', '.join(sample.silent)}."
        return Finding("sensors", WARN, found, "Look for thermal errors in `sudo dmesg`.")
    if sensors.throttle_c and hottest_c > sensors.throttle_c - _NEAR_THROTTLING_C:
        found += f" The board throttles at {sensors.throttle_c:.0f} °C."
        return Finding("sensors", WARN, found, "Check the fan and the air's way to it.")
    if sample.over_currents:
        found += f" {sample.over_currents} over-current events have throttled it since boot."
        return Finding("sensors", WARN, found, "Choose a lower power mode with `nvpmodel`.")
    return Finding("sensors", OK, found)


def _devices(check: str, root: Path, patterns: tuple[str, ...], fatal: bool) -> Finding:
    devices = sorted(path for pattern in patterns for path in (root / "dev").glob(pattern))
    if not (devices := [path for path in devices if os.path.exists(path)]):
        return Finding(check, SKIP, "None.")
    if not (shut := [path for path in devices if not os.access(path, os.R_OK | os.W_OK)]):
        return Finding(check, OK, f"This user may open all {len(devices)}.")
    found = f"This user may not open {', '.join(map(str, shut))}."
    groups = ",".join(sorted({_group(path) for path in shut if path.stat().st_gid}))
    fix = (
        f"Run `sudo usermod -aG {groups} $USER`, and log in again; in a container, use `group_add`."
        if groups
        else "They belong to root's group. Give them to the group video with a udev rule."
    )
    return failure(check, found, fix) if fatal else Finding(check, WARN, found, fix)


def _group(path: Path) -> str:
    number = path.stat().st_gid
    try:
        return grp.getgrgid(number).gr_name
    except KeyError:  # A container need not know the host's groups.
        return str(number)


def _levers(root: Path) -> Finding:
    check, clock, service = "power settings", GpuClock(root), root / SOCKET
    if not clock.steps_hz:
        found = f"{clock.cap_file.parent} lists no clocks, so the watchdog cannot cap the GPU's."
        return Finding(check, WARN, found, "In a container, mount that folder for the watchdog.")
    for path in clock.cap_file, service:
        if os.path.exists(path) and not os.access(path, os.W_OK):
            found = f"A watchdog that this user runs here may not write {path}."
            return Finding(check, WARN, found, _HOST_FIX)
    return Finding(check, OK, "This user may cap the GPU's clock.")
