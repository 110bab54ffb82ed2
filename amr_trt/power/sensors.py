"""All that can be read of the machine, in one sample."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from amr_trt.power.modes import read_modes, stored_mode
from amr_trt.power.nvml import Nvml
from amr_trt.power.sysfs import GpuClock, Rails, Zones, read_text


@dataclass(frozen=True)
class BoardSample:
    """None is what this machine does not measure, or did not this time."""

    temps_c: dict[str, float] = field(default_factory=dict)
    silent: tuple[str, ...] = ()  # Sensors that owe an answer.
    watts: float | None = None
    over_currents: int | None = None
    gpu_load_percent: float | None = None
    gpu_hz: float | None = None
    gpu_cap_hz: int | None = None
    power_mode: str | None = None


def l4t_release(root: Path) -> str:
    """Such as 36.4.3; empty where there is none."""
    found = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", read_text(root / "etc/nv_tegra_release"))
    return f"{found[1]}.{found[2]}" if found else ""


class Jetson:
    has_levers = True

    def __init__(self, root: Path) -> None:
        self._root, self._modes = root, read_modes(root)
        self._zones, self._rails, self._clock = Zones(root), Rails(root), GpuClock(root)
        self.present, self.throttle_c = bool(self._zones.files), self._zones.throttle_c
        self.name = f"Jetson, L4T {release}" if (release := l4t_release(root)) else "Jetson"

    def read(self) -> BoardSample:
        load_percent, mode = self._clock.load_percent(), stored_mode(self._root)
        return BoardSample(
            *self._zones.read(gpu_idle=load_percent == 0),
            self._rails.watts(),
            self._rails.over_currents(),
            load_percent,
            self._clock.hz(),
            self._clock.cap_hz(),
            self._modes[mode].name if mode in self._modes else None,
        )


class Desktop:
    name, throttle_c, has_levers = "NVML", None, False

    def __init__(self) -> None:
        self._nvml = nvml = Nvml()
        self._owed = [index for index, temp_c in enumerate(nvml.temps_c()) if temp_c is not None]
        self.present = bool(self._owed)

    def read(self) -> BoardSample:
        """The power, load and clock are the hottest GPU's."""
        nvml = self._nvml
        temps_c = {i: temp_c for i, temp_c in enumerate(nvml.temps_c()) if temp_c is not None}
        hottest = max(temps_c, key=temps_c.__getitem__, default=0)
        return BoardSample(
            {f"gpu{index}": temp_c for index, temp_c in temps_c.items()},
            tuple(f"gpu{index}" for index in self._owed if index not in temps_c),
            nvml.watts(hottest),
            gpu_load_percent=nvml.load_percent(hottest),
            gpu_hz=nvml.hz(hottest),
        )


def find_sensors(root: Path) -> Jetson | Desktop | None:
    if (jetson := Jetson(root)).present:
        return jetson
    # NVML knows only this machine's GPUs, which a stand-in root may not have.
    shares_gpus = root == Path("/") or (root / "dev/nvidiactl").exists()
    return desktop if shares_gpus and (desktop := Desktop()).present else None
