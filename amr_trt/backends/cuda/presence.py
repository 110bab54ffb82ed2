"""Whether this machine has an NVIDIA GPU, working or not. This loads no GPU library."""

import os
from pathlib import Path

# A discrete GPU, Jetson on L4T 36 and on L4T 35, and WSL.
_DEVICES = ("dev/nvidia[0-9]*", "dev/nvgpu", "dev/nvhost-gpu", "usr/lib/wsl/lib/libcuda.so.1")


def has_gpu(root: Path = Path("/")) -> bool:
    """A Jetson counts even where a container was started without its GPU: that is an error."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    patterns = (*_DEVICES, "etc/nv_tegra_release", "sys/devices/platform/gpu.0")
    return any(any(root.glob(pattern)) for pattern in patterns)
