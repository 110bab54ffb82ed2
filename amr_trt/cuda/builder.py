"""ONNX to a TensorRT plan, in a child process: a build can hold the GIL for minutes, or crash."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from amr_trt.frames.errors import UserError

_PROGRESS_EVERY_S = 10
_PR_SET_PDEATHSIG = 1

log = logging.getLogger(__name__)


def build_plan(name: str, graph: bytes, precision: str, optimization_level: int) -> bytes:
    command = [sys.executable, "-m", __name__, precision, str(optimization_level)]
    path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    pipe, started = subprocess.PIPE, time.monotonic()
    child = subprocess.Popen(
        command,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path)},
    )
    with ThreadPoolExecutor(1) as pool:
        try:
            finished = pool.submit(child.communicate, graph)
            while wait([finished], _PROGRESS_EVERY_S).not_done:
                log.info("Still building %s: %.0f s.", name, time.monotonic() - started)
        finally:
            child.kill()
    plan, errors = finished.result()
    if child.returncode == -signal.SIGKILL:
        raise UserError(
            f"The build of {name} was killed, likely for memory. Free some, or add swap."
        )
    if child.returncode:
        lines = errors.decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"it ended with status {child.returncode}."
        raise UserError(
            f"TensorRT cannot build {name}: {cause} "
            "Export it with opset 17 and standard operators, or try `precision: fp32`."
        )
    return plan


def _build(graph: bytes, precision: str, optimization_level: int) -> bytes:
    from amr_trt.cuda.versions import Logger, prepare_build, trt

    logger = Logger()
    trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    network, config, graph = prepare_build(builder, graph, precision)
    config.builder_optimization_level = optimization_level
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph):
        raise UserError(" ".join(str(parser.get_error(0)).split()))
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise UserError(logger.take_errors())
    return bytes(plan)


def _child() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # No orphan may hold the GPU.
    plan_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print to stdout, which must carry the plan alone.
    try:
        plan = _build(sys.stdin.buffer.read(), sys.argv[1], int(sys.argv[2]))
    except UserError as error:
        sys.exit(str(error))
    with plan_pipe:
        plan_pipe.write(plan)


if __name__ == "__main__":
    _child()
