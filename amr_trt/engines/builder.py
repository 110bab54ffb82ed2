"""ONNX to a TensorRT plan, in a child process: a build can hold the GIL for minutes, or crash."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from amr_trt.core.child import die_with_parent
from amr_trt.core.errors import UserError
from amr_trt.engines.recipe import Recipe

_PROGRESS_EVERY_S = 10
_HEAT_EVERY_S = 0.25
_BAD_SETTING = 2
_WARNING = "amr_trt warns: "  # Marks our lines among the libraries' own.

log = logging.getLogger(__name__)


def build_recipe(
    name: str, graph: bytes, recipe: Recipe, gpu: str = "", is_hot: Callable[[], bool] = bool
) -> bytes:
    """`gpu` says whose timing cache to use. The build stands still while the board `is_hot`."""
    command = [sys.executable, "-m", __name__, json.dumps(vars(recipe)), gpu]
    path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    pipe = subprocess.PIPE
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
            _attend(name, child, finished, is_hot)
        finally:
            child.kill()
    plan, errors = finished.result()
    lines = errors.decode(errors="replace").strip().splitlines()
    for warning in [line for line in lines if line.startswith(_WARNING)]:
        log.warning("%s: %s", name, warning.removeprefix(_WARNING))
        lines.remove(warning)
    if child.returncode == -signal.SIGKILL:
        raise UserError(
            f"The build of {name} was killed, likely for memory. Free some, or add swap."
        )
    if child.returncode:
        cause = lines[-1] if lines else f"it ended with status {child.returncode}."
        if child.returncode == _BAD_SETTING:
            raise UserError(cause)
        raise UserError(
            f"TensorRT cannot build {name}: {cause} "
            "Export it with opset 17 and standard operators, or try `precision: fp32`."
        )
    return plan


def _attend(
    name: str, child: subprocess.Popen[bytes], finished: Future[Any], is_hot: Callable[[], bool]
) -> None:
    started_s = reported_s = time.monotonic()
    stopped = False
    while wait([finished], _HEAT_EVERY_S).not_done:
        if is_hot() != stopped:
            stopped = not stopped
            child.send_signal(signal.SIGSTOP if stopped else signal.SIGCONT)
            log.info("The build of %s %s.", name, "waits to cool" if stopped else "goes on")
        if not stopped and (now_s := time.monotonic()) - reported_s >= _PROGRESS_EVERY_S:
            log.info("Still building %s: %.0f s.", name, now_s - started_s)
            reported_s = now_s


def _child() -> None:
    die_with_parent()
    plan_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print to stdout, which must carry the plan alone.
    from amr_trt.engines.network import NetworkRefused, build

    def warn(text: str) -> None:
        print(_WARNING + text, file=sys.stderr, flush=True)

    try:
        recipe = Recipe().changed(json.loads(sys.argv[1]))
        plan = build(sys.stdin.buffer.read(), recipe, sys.argv[2], warn)
    except NetworkRefused as error:
        sys.exit(str(error))
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(_BAD_SETTING)
    with plan_pipe:
        plan_pipe.write(plan)


if __name__ == "__main__":
    _child()
