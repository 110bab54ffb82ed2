"""A floor model: DINOv2's patches, and a linear head whose numbers are in the manifest."""

from pathlib import Path

import numpy as np
import onnx

from amr_trt.core.errors import UserError
from amr_trt.model.builder import GraphBuilder, Value
from amr_trt.model.checkpoint import Array, Checkpoint
from amr_trt.model.vit import Towers

PATCH_PX = 14
SPLIT = 2  # The head scores each patch in this many rows and columns.
_MAX_SIDE_PX = 1036


def build_graph(head: tuple[float, ...], weights: Path, height: int, width: int) -> onnx.ModelProto:
    """Its output `floor` has the input's size, with zeros for class 0 and logits for class 1."""
    graph, pixels, patches = _backbone(weights, height, width)
    rows, columns, scope = height // PATCH_PX, width // PATCH_PX, "floor_head"
    numbers = head_matrix(head, patches.shape[2])
    both = np.hstack([np.zeros_like(numbers), numbers])
    x = graph.linear(scope, patches, both[:-1], both[-1])
    x = graph.reshape(scope, x, rows, columns, 2, SPLIT, SPLIT)
    x = graph.transpose(scope, x, 2, 0, 3, 1, 4)
    x = graph.reshape(scope, x, 1, 2, rows * SPLIT, columns * SPLIT)
    scales = np.array([1, 1, PATCH_PX / SPLIT, PATCH_PX / SPLIT])
    x = graph.node(
        scope, "Resize", [x, Value("", ()), scales], (1, 2, height, width), mode="linear"
    )
    return graph.finish("floor", pixels, {"floor": x})


def patches_graph(weights: Path, height: int, width: int) -> onnx.ModelProto:
    """What the head reads, for fitting one."""
    graph, pixels, patches = _backbone(weights, height, width)
    return graph.finish("patches", pixels, {"patches": patches})


def head_matrix(head: tuple[float, ...], features: int) -> Array:
    """A row for each feature and a last one of biases, with a column for each part of a patch."""
    if len(head) != (needed := (features + 1) * SPLIT**2):
        raise UserError(
            f"`floor_head` holds {len(head)} numbers, and the model needs {needed}. "
            "Restore the manifest, or write another with `amr-trt teach-floor`."
        )
    return np.array(head, np.float32).reshape(features + 1, -1)


def _backbone(weights: Path, height: int, width: int) -> tuple[GraphBuilder, Value, Value]:
    if height % PATCH_PX or width % PATCH_PX or max(height, width) > _MAX_SIDE_PX:
        raise UserError(
            f"A floor model cannot take an input {width} wide and {height} high. Set `input_size` "
            f"to multiples of {PATCH_PX} up to {_MAX_SIDE_PX}, such as 308 by 308."
        )
    graph, pixels = GraphBuilder(), Value("pixel_values", (1, 3, height, width))
    checkpoint = Checkpoint(weights, "facebook/dinov2-small")
    tokens = Towers(graph, checkpoint).dinov2(pixels)
    if tokens.shape[1] != 1 + height * width // PATCH_PX**2:
        raise checkpoint.error(f"has patches of another size than {PATCH_PX} pixels")
    return graph, pixels, graph.slice("patches", tokens, 1, 1, tokens.shape[1])
