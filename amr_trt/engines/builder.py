"""ONNX to a TensorRT plan, in a child process: a build can hold the GIL for minutes, or crash."""

import signal
from collections.abc import Callable
from functools import partial

from amr_trt.core.child import ChildFailed, ChildWording, run_child, warn_parent
from amr_trt.core.errors import UserError
from amr_trt.engines.recipe import Recipe

_WORDING = ChildWording(
    progress="Still building %s: %.0f s.",
    pause="The build of %s waits to cool.",
    resume="The build of %s goes on.",
)


def build_recipe(
    name: str, graph: bytes, recipe: Recipe, gpu: str = "", is_hot: Callable[[], bool] = bool
) -> bytes:
    """`gpu` says whose timing cache to use. The build stands still while the board `is_hot`."""
    try:
        call = partial(_plan_or_bad_setting, graph, recipe, gpu)
        answer = run_child(name, call, is_hot=is_hot, wording=_WORDING)
    except ChildFailed as failure:
        if failure.status == -signal.SIGKILL:
            raise UserError(
                f"The build of {name} was killed, likely for memory. Free some, or add swap."
            ) from None
        cause = failure.last_line or f"it ended with status {failure.status}."
        raise UserError(
            f"TensorRT cannot build {name}: {cause} "
            "Export it with opset 17 and standard operators, or try `precision: fp32`."
        ) from None
    if isinstance(answer, UserError):
        raise answer
    return answer


def _plan_or_bad_setting(graph: bytes, recipe: Recipe, gpu: str) -> bytes | UserError:
    """In the child. A wrong setting is an answer, so that it is not blamed on the graph."""
    from amr_trt.engines.network import NetworkRefused, build  # This loads TensorRT.

    try:
        return build(graph, recipe, gpu, warn_parent)
    except NetworkRefused as error:
        raise UserError(error) from None
    except UserError as error:
        return error
