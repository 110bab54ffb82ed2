"""Energy, where it can be read: a Jetson's power rails, or a discrete GPU's counter."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from time import monotonic

_RAILS = "sys/bus/i2c/drivers/ina3221/1-0040/hwmon"
# The rails that add up to the whole module: on NX and Nano, and on AGX.
_TOTALS = (("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))
_SAMPLE_S = 0.25


def board_watts(root: Path = Path("/")) -> float | None:
    rails = {}
    try:
        for label in (root / _RAILS).glob("hwmon*/in[123]_label"):
            channel = label.name[2]
            millivolts = int(label.with_name(f"in{channel}_input").read_text())
            milliamps = int(label.with_name(f"curr{channel}_input").read_text())
            rails[label.read_text().strip()] = millivolts * milliamps / 1e6
    except (OSError, ValueError):
        return None
    return next((sum(map(rails.__getitem__, t)) for t in _TOTALS if rails.keys() >= set(t)), None)


def _gpu_joules() -> float | None:
    try:
        import pynvml

        pynvml.nvmlInit()
        if pynvml.nvmlDeviceGetCount() != 1:
            return None  # NVML numbers them otherwise than CUDA.
        return (
            float(pynvml.nvmlDeviceGetTotalEnergyConsumption(pynvml.nvmlDeviceGetHandleByIndex(0)))
            / 1e3
        )
    except Exception:  # No library, no driver, or no counter.
        return None


@contextmanager
def energy() -> Iterator[Callable[[], float | None]]:
    """Gives a function for the joules so far, idle draw included."""
    first_watts, started = board_watts(), monotonic()
    if first_watts is None:
        first = _gpu_joules()
        yield lambda: None if first is None else (_gpu_joules() or first) - first
        return
    watts, done = [first_watts], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_S):
            watts.append(board_watts() or watts[-1])

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield lambda: fmean(watts) * (monotonic() - started)
    finally:
        done.set()
