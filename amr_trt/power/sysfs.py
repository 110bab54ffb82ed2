"""A Jetson's clock, power and heat, from small kernel files that may be missing or not answer.

The mode service reads through this too, so it imports only Python's own library.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

DEVFREQ = "sys/class/devfreq"
_GPU_NAMES = ("17000000.gpu", "17000000.ga10b")  # L4T 36's, and 35's.

RAILS = "sys/bus/i2c/drivers/ina3221/1-0040/hwmon"
# The rails that add up to the whole module: on NX and Nano, and on AGX.
_TOTAL_RAILS = (("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))

ZONES = "sys/class/thermal"
_ZONE_TYPE = re.compile(r"(cpu|gpu|cv\d|soc\d|tj)-therm(al)?")  # L4T 36's, and 35's in lower case.
_PLAUSIBLE_MILLI_C = range(-100_000, 200_000)  # L4T 35 gives -256 °C for a zone that is off.


def read_text(path: Path) -> str:
    """Empty where there is no answer. Python's own files raise a TypeError on a zone's EAGAIN."""
    try:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(file, 4096).decode(errors="replace").strip()
        finally:
            os.close(file)
    except OSError:
        return ""


def read_int(path: Path) -> int | None:
    try:
        return int(read_text(path))
    except ValueError:
        return None


class GpuClock:
    """The GPU's load and clock, and the cap on that clock.

    Where there is no such GPU, it has no steps, and every reading is None.
    """

    def __init__(self, root: Path) -> None:
        folders = [root / DEVFREQ / name for name in _GPU_NAMES]
        folder = next(filter(os.path.isdir, folders), folders[0])
        self.cap_file = folder / "max_freq"
        self._clock_file, self._load_file = folder / "cur_freq", folder / "device/load"
        steps = read_text(folder / "available_frequencies").split()
        self.steps_hz = sorted(int(step) for step in steps if step.isdecimal())

    def load_percent(self) -> float | None:
        per_mille = read_int(self._load_file)
        return None if per_mille is None else per_mille / 10

    def hz(self) -> int | None:
        return read_int(self._clock_file)

    def cap_hz(self) -> int | None:
        """The lower of what was asked for, and what the kernel's own throttling allows."""
        return read_int(self.cap_file)

    def step_within(self, hz: float) -> int:
        return max((step for step in self.steps_hz if step <= hz), default=self.steps_hz[0])


class Rails:
    """The power rails, and the count of over-current events."""

    def __init__(self, root: Path = Path("/")) -> None:
        labels = {read_text(path): path for path in (root / RAILS).glob("hwmon*/in[123]_label")}
        self._channels = [
            (path.with_name(f"in{path.name[2]}_input"), path.with_name(f"curr{path.name[2]}_input"))
            for total in _TOTAL_RAILS
            if labels.keys() >= set(total)
            for path in map(labels.__getitem__, total)
        ]
        self._counters = [
            counter
            for name in root.glob("sys/class/hwmon/hwmon*/name")
            if read_text(name) == "soctherm_oc"
            for counter in name.parent.glob("oc*_event_cnt")
        ]

    def watts(self) -> float | None:
        microwatts = 0
        for voltage, current in self._channels:
            millivolts, milliamps = read_int(voltage), read_int(current)
            if millivolts is None or milliamps is None:
                return None
            microwatts += millivolts * milliamps
        return microwatts / 1e6 if self._channels else None

    def over_currents(self) -> int | None:
        """Since the board started."""
        return sum(read_int(path) or 0 for path in self._counters) if self._counters else None


class Zones:
    """The thermal zones, found by type, as their numbers differ from board to board."""

    def __init__(self, root: Path) -> None:
        self.files = {
            match[1]: folder / "temp"
            for folder in sorted((root / ZONES).glob("thermal_zone*"))
            if (match := _ZONE_TYPE.fullmatch(read_text(folder / "type").lower()))
        }
        trips_c = (trip for file in self.files.values() for trip in _throttle_trips_c(file.parent))
        self.throttle_c = min(trips_c, default=None)
        self._owed = self.files.keys() & {"cpu", "tj"}

    def read(self, gpu_idle: bool) -> tuple[dict[str, float], tuple[str, ...]]:
        """The temperatures, and the zones that should have answered and did not."""
        temps_c = {
            name: milli_c / 1000
            for name, file in self.files.items()
            if (milli_c := read_int(file)) is not None and milli_c in _PLAUSIBLE_MILLI_C
        }
        # The vision cores and the GPU switch off when idle, and their zones with them.
        self._owed |= {name for name in temps_c if not name.startswith("cv")}
        silent = self._owed - temps_c.keys() - ({"gpu"} if gpu_idle else set())
        return temps_c, tuple(sorted(silent if temps_c else self.files))


def _throttle_trips_c(zone: Path) -> Iterator[float]:
    for kind in zone.glob("trip_point_*_type"):
        number = kind.name.split("_")[2]
        coolers = {
            read_text(zone / binding.name.partition("_")[0] / "type")
            for binding in zone.glob("cdev*_trip_point")
            if read_text(binding) == number
        }
        milli_c = read_int(zone / f"trip_point_{number}_temp")
        if milli_c and read_text(kind) == "passive" and coolers != {"hot-surface-alert"}:
            yield milli_c / 1000
