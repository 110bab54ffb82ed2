"""No engine serves until it has answered a few inputs as ONNX Runtime does, in FP32.

TensorRT can build an engine that is wrong and say nothing, above all for a transformer in FP16.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Protocol

import numpy as np

from amr_trt.backends.protocol import Waiting
from amr_trt.core.child import ChildFailed, run_child
from amr_trt.core.errors import UserError
from amr_trt.core.results import Tensor
from amr_trt.core.task import Tensors
from amr_trt.engines.plans import BuildRefused, CachedPlan
from amr_trt.model.description import Model

_TIMEOUT_S = 600

log = logging.getLogger(__name__)


class PlanRunner(Protocol):
    def loaded(self, model: Model, plan: CachedPlan) -> AbstractContextManager[object]: ...

    def answers(
        self, model: Model, plan: CachedPlan, inputs: Sequence[Tensor]
    ) -> list[Tensors]: ...


@contextmanager
def checked_plan(
    gpu: PlanRunner, model: Model, plans: Sequence[CachedPlan], waiting: Waiting = nullcontext
) -> Iterator[CachedPlan]:
    """The first of `plans` that passes, with its engine loaded. The last of them is in FP32."""
    inputs, fault = cache(model.input.examples), ""

    @cache
    def known(exact: CachedPlan | None) -> list[Tensors]:
        try:
            with waiting():
                return cpu_answers(model, inputs())
        except ChildFailed:  # As for a plugin's operator, which only TensorRT has.
            if exact is None:
                raise
            return gpu.answers(model, exact, inputs())

    def check(plan: CachedPlan) -> str:
        if model.engine_path or not plan.recipe.checked:
            return ""
        if (found := plan.stored_mismatch()) is not None:
            return found
        log.info("Checking the %s engine of %s.", plan.key.precision, model.name)
        try:
            expected = known(plans[-1] if len(plans) > 1 else None)
        except (ChildFailed, BuildRefused) as error:
            _warn(plan, f"{model.name} has no known answer to check its engine against. {error}")
            return ""
        found = mismatch(model, expected, gpu.answers(model, plan, inputs()))
        plan.store_mismatch(found)
        return found

    for index, plan in enumerate(plans):
        try:
            # What judges an engine itself must get it, though an earlier start found it wrong.
            if not (found := plan.stored_mismatch() if plan.recipe.checked else ""):
                with gpu.loaded(model, plan):
                    if not (found := check(plan)):
                        plan.rejected = list(plans[:index])
                        if fault:
                            _warn(plan, f"{fault} It runs in {plan.key.precision} instead.")
                        yield plan
                        return
        except BuildRefused as error:
            raise BuildRefused(f"{fault} {error}".strip()) from None
        kind = "tuned" if plan.route else plan.key.precision
        fault = (
            f"The {kind} engine of {model.name} gives wrong answers with {plan.key.tensorrt}: "
            f"{found}. Delete {plan.path} to build and check it again."
        )
    raise UserError(f"{fault} If that fails too, export it again, or use another TensorRT.")


def _warn(plan: CachedPlan, text: str) -> None:
    plan.warning = f"{plan.warning} {text}".strip()
    log.warning("%s", text)


def cpu_answers(model: Model, inputs: Sequence[Tensor]) -> list[Tensors]:
    """In a process of its own, which gives its memory back, and may crash without harm."""
    call = partial(_infer, model.name, model.read_graph(), model.input.name, inputs)
    return run_child(f"the known answer of {model.name}", call, _TIMEOUT_S)


def _infer(name: str, graph: bytes, input_name: str, inputs: Sequence[Tensor]) -> list[Tensors]:
    from amr_trt.backends.cpu.backend import open_session

    os.nice(10)  # During an update, the robot is driving.
    session = open_session(name, graph)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(names, {input_name: x}), strict=True)) for x in inputs]


def mismatch(model: Model, known: Sequence[Tensors], given: Sequence[Tensors]) -> str:
    """How the answers differ by more than rounding explains, or an empty text."""
    pairs = [pair for pair in zip(known, given, strict=True) if _is_finite(pair[0])]
    if not all(_is_finite(outputs) for _, outputs in pairs):
        return "its outputs hold NaN or infinity"
    return model.task.mismatch(pairs, model.quantized)


def _is_finite(outputs: Tensors) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())
