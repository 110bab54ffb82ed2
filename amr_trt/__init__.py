"""Camera frames in, detections out, on TensorRT. `docs/api.md` lists the public names."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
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
    "Columns": "tasks.boxes.head",
    "Family": "model.family",
    "FrameError": "core.errors",
    "GpuFault": "core.errors",
    "Head": "tasks.boxes.head",
    "Perception": "ros.perception",
    "Preprocess": "sensors.camera.input",
    "Slot": "core.backend",
    "Stage": "core.backend",
    "UserError": "core.errors",
    "load": "pipeline.api",
    "read_suite": "replay.suite",
}


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'amr_trt' has no attribute {name!r}")
    if name == "Perception" and not find_spec("rclpy"):
        raise ImportError(
            "amr_trt.Perception needs ROS 2, and rclpy does not import. Install ROS 2 Humble or "
            "Jazzy with vision_msgs and nav2_msgs, and source its setup.bash. `amr_trt.load` runs "
            "a model without ROS."
        )
    return getattr(import_module(f"amr_trt.{_PUBLIC[name]}"), name)
