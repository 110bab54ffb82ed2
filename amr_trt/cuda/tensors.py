"""An engine's input and outputs, as TensorRT reports them. Use these with the device current."""

from pathlib import Path
from typing import Any

from amr_trt.cuda.recipe import Shape, within
from amr_trt.cuda.versions import bare_context, trt
from amr_trt.frames.errors import UserError
from amr_trt.model.description import EngineFacts, Shapes
from amr_trt.model.graph import listed


def is_dynamic(engine: Any, input_name: str) -> bool:
    return -1 in tuple(engine.get_tensor_shape(input_name))


def tensor_shapes(engine: Any, input_name: str, shape: Shape) -> Shapes:
    """Of every tensor, where a dynamic input is given `shape`."""
    source = engine
    if is_dynamic(engine, input_name) and (context := bare_context(engine)) is not None:
        context.set_input_shape(input_name, shape)
        source = context
    return {name: tuple(source.get_tensor_shape(name)) for name in _names(engine)}


def facts_of(
    engine: Any, path: Path, metadata: dict[str, str], size: tuple[int, int] | None
) -> EngineFacts:
    """A dynamic engine runs at `size`, or else at the size that it was optimised for."""
    inputs = {
        name: tuple(engine.get_tensor_shape(name))
        for name in _names(engine)
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
    }
    name, shape = next(iter(inputs.items()), ("", ()))
    if len(inputs) != 1 or len(shape) != 4 or shape[0] not in (1, -1) or shape[1] not in (3, -1):
        raise UserError(
            f"{path} has inputs: {listed(inputs)}. Build it with one, 1 x 3 x height x width."
        )
    if is_dynamic(engine, name):
        profile = [tuple(each) for each in engine.get_tensor_profile_shape(name, 0)]
        shape = (1, 3, *(size[::-1] if size else profile[1][2:]))
        if not within(shape, profile):
            raise UserError(
                f"{path} takes shapes from {profile[0]} to {profile[-1]}, and not {shape}. "
                "Correct `input_size`, or build it for batch 1 and this size."
            )
    outputs = tensor_shapes(engine, name, shape)
    for tensor, found in outputs.items():
        kind, layout = engine.get_tensor_dtype(tensor), engine.get_tensor_format(tensor)
        if kind != trt.float32 or layout != trt.TensorFormat.LINEAR or min(found, default=0) < 1:
            raise UserError(
                f"{path}: `{tensor}` is {kind.name} {found} in {layout.name} format. Build it with "
                "linear float32 inputs and outputs, whose shapes do not depend on the picture."
            )
    del outputs[name]
    return EngineFacts(name, (shape[3], shape[2]), outputs, metadata)


def _names(engine: Any) -> list[str]:
    return [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
