"""Camera frames in, detections out, on TensorRT. `docs/api.md` lists the public names."""

import os
import sys
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# These libraries report to their makers unless told not to before they load. Every command and
# every import of ours comes through here first, and child processes inherit the variables.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
# A user's program may have loaded them already.
if _runtime := sys.modules.get("onnxruntime"):
    _runtime.disable_telemetry_events()
if _hub := sys.modules.get("huggingface_hub.constants"):
    vars(_hub)["HF_HUB_DISABLE_TELEMETRY"] = True

# Loaded on first use, so that importing the package needs neither ROS nor NumPy.
_PUBLIC = {
    "Columns": "model.description",
    "Family": "model.family",
    "FrameError": "frames.errors",
    "GpuFault": "frames.errors",
    "Head": "model.description",
    "Perception": "ros.perception",
    "Preprocess": "model.description",
    "Slot": "frames.backend",
    "Stage": "frames.backend",
    "UserError": "frames.errors",
    "read_suite": "replay.suite",
}


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'amr_trt' has no attribute {name!r}")
    return getattr(import_module(f"amr_trt.{_PUBLIC[name]}"), name)
