"""Room for frames on their way between processes, and for engines and state on disk."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from amr_trt.core.files import cache_folder, state_folder
from amr_trt.doctor.finding import OK, SKIP, WARN, Finding, failure
from amr_trt.power.sysfs import read_int
from amr_trt.ros.middleware.transport import (
    DEFAULT_MIDDLEWARE,
    ENLARGE,
    LEAST_BYTES,
    PROFILE,
    Transport,
)

_MIB = 2**20
_SOCKET_BYTES = 8 * _MIB  # A 1080p frame.
_SHARED_BYTES = 256 * _MIB  # config/fastdds.xml takes 32 MiB for each process.
_CACHE_BYTES = 1024 * _MIB


def check_system(root: Path) -> Iterator[Finding]:
    transport = Transport.choose(os.environ.get("RMW_IMPLEMENTATION") or DEFAULT_MIDDLEWARE)
    yield _socket_buffers(root, transport)
    yield _shared_memory(root)
    yield _dds_profile(transport)
    yield _cache(cache_folder())
    yield _state(state_folder(), cache_folder())


def _socket_buffers(root: Path, transport: Transport) -> Finding:
    check, folder = "socket buffers", root / "proc/sys/net/core"
    if not (transport.fast_dds or transport.cyclone):
        return Finding(check, SKIP, f"The middleware is {transport.middleware}.")
    most = read_int(folder / "rmem_max") or transport.buffer_bytes
    found, loses = f"rmem_max is {most // 1024} KiB", "so DDS over UDP loses large images"
    if most < LEAST_BYTES:
        return Finding(check, WARN, f"{found}, {loses}.", ENLARGE)
    usual = read_int(folder / "rmem_default")
    if transport.obstacle and usual and usual < LEAST_BYTES:
        found = f"rmem_default is {usual // 1024} KiB, {loses} unless your settings ask for more."
        fix = "Run `sudo docker/install-host` on the host; or until the next boot, "
        fix += f"`sudo sysctl -w net.core.rmem_default={_SOCKET_BYTES}`."
        return Finding(check, WARN, found, fix)
    return Finding(check, OK, f"{found}.")


def _shared_memory(root: Path) -> Finding:
    try:
        free = shutil.disk_usage(root / "dev/shm").free
    except OSError:
        return Finding("shared memory", SKIP, "There is no /dev/shm.")
    found = f"/dev/shm has {free // _MIB} MiB free."
    if free >= _SHARED_BYTES:
        return Finding("shared memory", OK, found)
    fix = "In a container, add `--ipc host`. Else free some with `fastdds shm clean`."
    return Finding("shared memory", WARN, found, fix)


def _dds_profile(transport: Transport) -> Finding:
    check, path = "DDS profile", os.environ.get(PROFILE)
    if transport.over_udp:
        return Finding(check, OK, "None is needed: frames come over UDP, into a large buffer.")
    if not transport.fast_dds:
        return Finding(check, SKIP, f"The middleware is {transport.middleware}.")
    if path and not (os.path.isfile(path) and os.access(path, os.R_OK)):
        found = f"{PROFILE} is {path}, which is no readable file."
        return failure(check, found, "Correct it, or unset it.")
    if transport.our_profile:
        return Finding(check, OK, f"{path}: frames come by shared memory. The camera needs it too.")
    if transport.obstacle:
        return Finding(check, OK, transport.obstacle)
    found = "None, and rmem_max is small, so frames come by Fast DDS's 512 KiB of shared memory."
    return Finding(check, WARN, found, ENLARGE)


def _cache(folder: Path) -> Finding:
    fix = "Make it writable, or set AMR_TRT_CACHE to another folder."
    plans = 0
    try:
        plans = len(list(folder.glob("engines/*.plan")))
        free = _writable_bytes(folder)
    except OSError as error:
        found = f"Cannot write to {folder}: {error.strerror}."
        if plans:  # Enough for a robot that never builds.
            return Finding("cache", WARN, f"{found} Only its {plans} engines can be used.", fix)
        return failure("cache", found, fix)
    found = f"{folder}; engines: {plans}; {free // _MIB} MiB free."
    if free < _CACHE_BYTES:
        return Finding("cache", WARN, found, "Free 1 GiB there, or set AMR_TRT_CACHE.")
    return Finding("cache", OK, found)


def _state(folder: Path, cache: Path) -> Finding:
    fix = "Set AMR_TRT_STATE to a writable folder that lasts, outside the cache."
    try:
        _writable_bytes(folder)
    except OSError as error:
        found = f"Cannot write to {folder}: {error.strerror}."
        return Finding("state", WARN, f"{found} Updates and the watchdog need it.", fix)
    if folder.resolve().is_relative_to(cache.resolve()):
        return Finding("state", WARN, f"{folder} would be cleared with the cache.", fix)
    return Finding("state", OK, str(folder))


def _writable_bytes(folder: Path) -> int:
    """The free space where it is, or would be made. Raises OSError if we may not write there."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    tempfile.TemporaryFile(dir=nearest).close()
    return shutil.disk_usage(nearest).free
