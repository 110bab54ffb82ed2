"""No engine serves until it has answered a few pictures as ONNX Runtime does, in FP32.

TensorRT can build an engine that is wrong and say nothing, above all for a transformer in FP16.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.cpu.postprocess import Floats, decode
from amr_trt.cpu.preprocess import preprocess
from amr_trt.cuda.plans import BuildRefused, CachedPlan
from amr_trt.frames.colour import to_bgr
from amr_trt.frames.errors import UserError
from amr_trt.frames.frame import Bytes, Image
from amr_trt.frames.geometry import place
from amr_trt.model.description import Head, MaskHead, Model
from amr_trt.pipeline.child import ChildFailed, run_child
from amr_trt.sources.files import read_image

if TYPE_CHECKING:
    from amr_trt.cuda.backend import GpuBackend

Outputs = dict[str, Floats]
# Surrounds the wait for the CPU's answer, which is no hang of the GPU.
Waiting = Callable[[], AbstractContextManager[object]]

_PICTURE_SIZE = 1280, 720
_TIMEOUT_S = 600
_SURE = 0.3  # The score from which a candidate must be on both sides.
_MOST_SURE, _BEST = 300, 20  # How many sure candidates, and how many of the best, are compared.


class _Slack(NamedTuple):
    """What rounding explains."""

    score: float
    log_score: float  # For weak candidates, all of whose scores are near 0.
    strays: float  # The share of sure candidates that may lack a twin.
    mask_error: float  # Of a mask's scores, as a share of their spread.


# TensorRT fuses INT8 layers, and so rounds elsewhere than ONNX Runtime does.
_FLOAT_SLACK, _INT8_SLACK = _Slack(0.1, 0.35, 0.1, 0.1), _Slack(0.2, 1.0, 0.25, 0.3)

log = logging.getLogger(__name__)


@contextmanager
def checked_plan(
    gpu: "GpuBackend", model: Model, plans: Sequence[CachedPlan], waiting: Waiting = nullcontext
) -> Iterator[CachedPlan]:
    """The first of `plans` that passes, with its engine loaded. The last of them is in FP32."""
    inputs, fault = cache(partial(network_inputs, model)), ""

    @cache
    def known(exact: CachedPlan | None) -> list[Outputs]:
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
            if not (found := plan.stored_mismatch()):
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


def portraits(size: tuple[int, int]) -> list[Bytes]:
    """Seven people in eight places, from a photograph in the public domain that Matplotlib has.

    Unlike scikit-image, that is on every robot.
    """
    from matplotlib import get_data_path

    if not (path := Path(get_data_path(), "sample_data/grace_hopper.jpg")).exists():
        raise UserError(f"Matplotlib's photograph is missing from {path}. Install it again.")
    portrait = to_bgr(read_image(path))
    framed = np.pad(portrait, ((60, 60), (60, 60), (0, 0)), constant_values=200)
    pictures = []
    for gap in range(8):
        tiles = [np.full_like(framed, 200) if place == gap else framed for place in range(8)]
        sheet = np.vstack([np.hstack(tiles[:4]), np.hstack(tiles[4:])[:, ::-1]])
        pictures.append(cast(Bytes, cv2.resize(sheet, size)))
    return pictures


def network_inputs(model: Model) -> list[Floats]:
    """People at two sizes, and in dim and glaring light, where FP16 is likeliest to overflow."""
    sheets, (width, height) = portraits(_PICTURE_SIZE), _PICTURE_SIZE
    near = sheets[7][: height // 2, : width // 2]
    inputs = []
    for picture in (sheets[0], near, sheets[2] // 3, cv2.add(sheets[5], sheets[5])):
        image = Image.from_array(cast(Bytes, picture))
        size = image.width, image.height
        inputs.append(np.empty(model.tensors[model.input_name], np.float32))
        placement = place(size, model.input_size, model.preprocess.resize, 0)
        preprocess(image, placement, model.preprocess, inputs[-1])
    return inputs


def cpu_answers(model: Model, inputs: Sequence[Floats]) -> list[Outputs]:
    """In a process of its own, which gives its memory back, and may crash without harm."""
    call = partial(_infer, model.name, model.read_graph(), model.input_name, inputs)
    return run_child(f"the known answer of {model.name}", call, _TIMEOUT_S)


def _infer(name: str, graph: bytes, input_name: str, inputs: Sequence[Floats]) -> list[Outputs]:
    from amr_trt.cpu.backend import open_session

    os.nice(10)  # During an update, the robot is driving.
    session = open_session(name, graph)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(names, {input_name: x}), strict=True)) for x in inputs]


def mismatch(model: Model, known: Sequence[Outputs], given: Sequence[Outputs]) -> str:
    """How the answers differ by more than rounding explains, or an empty text."""
    pairs = [pair for pair in zip(known, given, strict=True) if _is_finite(pair[0])]
    if not all(_is_finite(outputs) for _, outputs in pairs):
        return "its outputs hold NaN or infinity"
    slack = _INT8_SLACK if model.quantized else _FLOAT_SLACK
    if model.box_head:
        return _boxes_mismatch(model.box_head, pairs, slack)
    found = (_mask_mismatch(head, *pair, slack) for head in model.masks for pair in pairs)
    return next(filter(None, found), "")


def _is_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())


def _boxes_mismatch(head: Head, pairs: Sequence[tuple[Outputs, Outputs]], slack: _Slack) -> str:
    """Twins are sought among all rows, since a graph that sorts them may do so in another order.

    A model that knows no people is sure of nothing here, and its best candidates tell instead.
    """
    sure: list[bool] = []
    best: list[bool] = []
    for pair in pairs:
        sides = [decode(outputs, head) for outputs in pair]
        for (boxes, scores, classes), (other_boxes, other_scores, other_classes) in (
            sides,
            sides[::-1],
        ):
            for rank, row in enumerate(np.argsort(-scores, kind="stable")[:_MOST_SURE]):
                if rank >= _BEST and scores[row] < _SURE:
                    break
                reach = 1 + 0.2 * np.tile(boxes[row, 2:] - boxes[row, :2], 2)
                there = (np.abs(other_boxes - boxes[row]) <= reach).all(axis=1)
                twins = other_scores[there & (other_classes == classes[row])]
                if scores[row] >= _SURE:
                    sure.append(bool((np.abs(twins - scores[row]) <= slack.score).any()))
                if rank < _BEST:
                    apart = np.abs(_log(twins) - _log(scores[row : row + 1]))
                    best.append(bool((apart <= slack.log_score).any()))
    # Among several objects, one's best two classes may change places, which each side counts.
    if sure.count(False) > max(slack.strays * len(sure), 2 * (len(sure) >= 8)):
        return f"{sure.count(False)} of {len(sure)} sure candidates differ from the known answer"
    if best.count(False) > len(best) / 2:
        return (
            f"{best.count(False)} of the {len(best)} best candidates differ from the known answer"
        )
    return ""


def _log(scores: Floats) -> NDArray[np.floating]:
    """Below the floor, FP16 has few digits left."""
    return cast(Floats, np.log(np.maximum(scores, 1e-5)))


def _mask_mismatch(head: MaskHead, known: Outputs, given: Outputs, slack: _Slack) -> str:
    expected, found = (side[head.tensor].reshape(head.planes, -1) for side in (known, given))
    if head.planes == 1:
        differs = np.mean(expected != found) > slack.mask_error
    else:  # By the scores, as a model for floors may see one class in all of a portrait.
        spread = np.linalg.norm(expected - expected.mean(axis=0))
        error = found - expected
        differs = np.linalg.norm(error - error.mean(axis=0)) > slack.mask_error * spread
    return f"its `{head.tensor}` differs from the known answer" if differs else ""
