"""The whole detector: backbone, transformer, and the two heads."""

from pathlib import Path

import onnx

from amr_trt.core.errors import UserError
from amr_trt.model.builder import GraphBuilder, Value
from amr_trt.model.checkpoint import Checkpoint
from amr_trt.model.detr.backbone import Backbone
from amr_trt.model.detr.config import check_config
from amr_trt.model.detr.transformer import Transformer

# One cell of the feature map, and half as much again as the longest side DETR was trained on.
MIN_SIDE_PX = 32
MAX_SIDE_PX = 2048


def build_graph(weights: Path, height: int, width: int) -> onnx.ModelProto:
    """DETR for one image of this size, from a `DetrForObjectDetection` safetensors file.

    In: `pixel_values`, 1×3×height×width, normalised RGB. Out: `logits`, 1×queries×classes, with
    "no object" last; and `pred_boxes`, 1×queries×4, as centre and size in fractions of the input.
    """
    if not all(_is_valid_side(side) for side in (height, width)):
        raise UserError(
            f"DETR cannot take an input {width!r} wide and {height!r} high. Set `input_size` to "
            f"whole numbers from {MIN_SIDE_PX} to {MAX_SIDE_PX}, such as 640 by 480."
        )
    checkpoint = Checkpoint(weights, "a DetrForObjectDetection with a ResNet-50 or -101 backbone")
    check_config(weights.with_name("config.json"))
    graph = GraphBuilder()
    pixels = Value("pixel_values", (1, 3, height, width))
    features = Backbone(graph, checkpoint).features(pixels)
    objects = Transformer(graph, checkpoint).objects(features)
    outputs = {
        "logits": _linear(graph, checkpoint, "class_labels_classifier", objects),
        "pred_boxes": _boxes(graph, checkpoint, objects),
    }
    return graph.finish("detr", pixels, outputs)


def _is_valid_side(side: object) -> bool:
    return isinstance(side, int) and MIN_SIDE_PX <= side <= MAX_SIDE_PX


def _boxes(graph: GraphBuilder, checkpoint: Checkpoint, x: Value) -> Value:
    scope = "bbox_predictor.layers"
    last = checkpoint.count(scope) - 1
    for index in range(last):
        x = graph.node(scope, "Relu", [_linear(graph, checkpoint, f"{scope}.{index}", x)])
    return graph.node(scope, "Sigmoid", [_linear(graph, checkpoint, f"{scope}.{last}", x, 4)])


def _linear(
    graph: GraphBuilder, checkpoint: Checkpoint, scope: str, x: Value, outputs: int | None = None
) -> Value:
    return graph.linear(scope, x, *checkpoint.linear(scope, x.shape[2], outputs))
