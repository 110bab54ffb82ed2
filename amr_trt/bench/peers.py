"""Nodes in other processes. Run as a module, this is one of the nodes that we compare with."""

import json
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from amr_trt.core.process import keep_freed_memory
from amr_trt.pipeline.config import PipelineConfig

Process = subprocess.Popen[bytes]
_OF_THE_PROCESS = ("backend", "memory", "jpeg_decoder", "optimization_level")


def private_namespace() -> str:
    """Also confines discovery to this machine: no robot may act on these detections."""
    for name in ("ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER"):
        os.environ.pop(name, None)
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    return f"/amr_trt_{uuid.uuid4().hex[:8]}"


def settings_of(config: PipelineConfig) -> dict[str, Any]:
    (model,) = config.models
    return {
        **{key: getattr(model, key) for key in ("model", "precision", "score", "iou")},
        **({"prompts": model.prompts} if model.prompts else {}),
        **{key: getattr(config, key) for key in _OF_THE_PROCESS},
    }


def our_nodes(namespace: str, parameters: dict[str, Any], quiet: bool = True) -> list[str]:
    command = ["amr_trt", "run", "--ros-args", "-r", f"__ns:={namespace}"]
    # Their health is not the robot's.
    command += ["-r", f"/diagnostics:={namespace}/diagnostics"]
    # They get no frames while other paths have their turn.
    for key, value in {"timeout_s": 3600.0, **parameters}.items():
        command += ["-p", f"{key}:={json.dumps(value, ensure_ascii=False)}"]
    return [*command, "--log-level", "error" if quiet else "info"]


def baseline(kind: str, namespace: str, settings: Any = None) -> list[str]:
    return [__name__, kind, namespace, json.dumps(settings)]


@contextmanager
def running(module_and_arguments: Sequence[str]) -> Iterator[Process]:
    command = [sys.executable, "-m", *module_and_arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def _serve(kind: str, namespace: str, settings: Any) -> None:
    from amr_trt.bench.usual import UsualDetector
    from amr_trt.pipeline.backends import load_for, open_backend
    from amr_trt.ros.probes import baselines

    keep_freed_memory()  # As our process does, so that no path wins by its allocator.
    if kind == "hop":
        baselines.spin_hop(namespace, ["image"])
    elif kind == "depth_hop":
        baselines.spin_hop(namespace, ["image", "depth"])
    elif kind == "listener":
        baselines.spin_listener(namespace, settings)
    else:
        config = PipelineConfig.stated(settings)
        (wanted,) = config.models
        model = load_for(config, wanted)
        with closing(open_backend(config)) as backend:
            engine = backend.plain_engine(model, wanted.precision)
            detector = UsualDetector(model, engine, model.select(wanted.score, wanted.iou))
            baselines.spin_usual(namespace, detector.on_image)


if __name__ == "__main__":
    _serve(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
