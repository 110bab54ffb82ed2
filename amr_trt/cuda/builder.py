"""ONNX to a TensorRT plan, in a child process: a build can hold the GIL for minutes, or crash."""

import ctypes
import json
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from amr_trt.cuda.recipe import Recipe
from amr_trt.frames.errors import UserError

_PROGRESS_EVERY_S = 10
_PR_SET_PDEATHSIG = 1
_BAD_SETTING = 2

log = logging.getLogger(__name__)


def build_recipe(name: str, graph: bytes, recipe: Recipe, gpu: str = "") -> bytes:
    """`gpu` says whose timing cache to use."""
    command = [sys.executable, "-m", __name__, json.dumps(vars(recipe)), gpu]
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
        if child.returncode == _BAD_SETTING:
            raise UserError(cause)
        raise UserError(
            f"TensorRT cannot build {name}: {cause} "
            "Export it with opset 17 and standard operators, or try `precision: fp32`."
        )
    return plan


def die_with_parent() -> None:
    """No orphan may hold the GPU."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _child() -> None:
    die_with_parent()
    plan_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print to stdout, which must carry the plan alone.
    from amr_trt.cuda.network import Refused, build

    try:
        recipe = Recipe().changed(json.loads(sys.argv[1]))
        plan = build(sys.stdin.buffer.read(), recipe, sys.argv[2])
    except Refused as error:
        sys.exit(str(error))
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(_BAD_SETTING)
    with plan_pipe:
        plan_pipe.write(plan)


if __name__ == "__main__":
    _child()
