"""Plain transformers that normalise before each block: DINOv2, and CLIP's vision tower."""

from dataclasses import dataclass

import cv2
import numpy as np

from amr_trt.model.builder import GraphBuilder, Value
from amr_trt.model.checkpoint import Array, Checkpoint

# The weights do not show how they split into heads. All these models have heads of this width.
HEAD_WIDTH = 64


@dataclass(frozen=True)
class _Blocks:
    """What a checkpoint calls the parts of each layer, and what its weights leave unsaid."""

    layers: str
    norms: tuple[str, ...]
    attention: tuple[str, ...]  # The query, key, value and output.
    epsilon: float
    quick_gelu: bool = False
    gains: tuple[str, ...] = ("", "")  # Of the two branches.


_DINOV2 = _Blocks(
    "encoder.layer",
    ("norm1", "norm2"),
    (*(f"attention.attention.{n}" for n in ("query", "key", "value")), "attention.output.dense"),
    1e-6,
    gains=("layer_scale1.lambda1", "layer_scale2.lambda1"),
)
_CLIP = _Blocks(
    "encoder.layers",
    ("layer_norm1", "layer_norm2"),
    tuple(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")),
    1e-5,
    quick_gelu=True,
)


class Towers:
    """Adds a checkpoint's transformers to a graph. Each gives 1 × tokens × width, after its
    last norm. The class token comes first, and then the patches by rows."""

    def __init__(self, graph: GraphBuilder, checkpoint: Checkpoint) -> None:
        self._graph, self._checkpoint = graph, checkpoint

    def dinov2(self, pixels: Value) -> Value:
        first = self._checkpoint.tensor("embeddings.cls_token", 1, 1, None)[0, 0]
        places = self._checkpoint.tensor("embeddings.position_embeddings", 1, None, len(first))[0]
        x = self._embed("embeddings.patch_embeddings.projection", pixels, first, places)
        return self.norm("layernorm", self._encode("", _DINOV2, x), _DINOV2.epsilon)

    def clip_vision(self, root: str, pixels: Value) -> Value:
        scope = f"{root}.embeddings"
        first = self._checkpoint.tensor(f"{scope}.class_embedding", None)
        places = self._checkpoint.tensor(f"{scope}.position_embedding.weight", None, len(first))
        x = self._embed(f"{scope}.patch_embedding", pixels, first, places)
        x = self._encode(f"{root}.", _CLIP, self.norm(f"{root}.pre_layernorm", x))
        return self.norm(f"{root}.post_layernorm", x)

    def norm(self, scope: str, x: Value, epsilon: float = _CLIP.epsilon) -> Value:
        gain, bias = (
            self._checkpoint.tensor(f"{scope}.{part}", x.shape[-1]) for part in ("weight", "bias")
        )
        return self._graph.layer_norm(scope, x, gain, bias, epsilon)

    def linear(
        self, scope: str, x: Value, outputs: int | None = None, gain: Array | float = 1.0
    ) -> Value:
        weight, bias = self._checkpoint.linear(scope, x.shape[-1], outputs)
        return self._graph.linear(scope, x, weight * gain, bias * gain)

    def _embed(self, scope: str, pixels: Value, first: Array, places: Array) -> Value:
        graph, width = self._graph, len(first)
        weight = self._checkpoint.tensor(f"{scope}.weight", width, 3, None, None)
        patch = weight.shape[2:]
        rows, columns = (side // step for side, step in zip(pixels.shape[2:], patch, strict=True))
        shape = (1, width, rows, columns)
        x = graph.node(scope, "Conv", [pixels, weight], shape, kernel_shape=patch, strides=patch)
        cells = self._resized(places[1:], rows, columns)
        if f"{scope}.bias" in self._checkpoint:
            cells = cells + self._checkpoint.tensor(f"{scope}.bias", width)
        x = graph.node(scope, "Add", [graph.tokens(scope, x), cells[None]])
        start = (first + places[0])[None, None]
        return graph.node(scope, "Concat", [start, x], (1, 1 + rows * columns, width), axis=1)

    def _resized(self, places: Array, rows: int, columns: int) -> Array:
        """The position embeddings for another grid: bicubic, as in training."""
        side = round(len(places) ** 0.5)
        if not side or side * side != len(places):
            raise self._checkpoint.error(f"has {len(places)} positions, which make no square")
        down, across = (
            cv2.resize(np.eye(side), (side, cells), interpolation=cv2.INTER_CUBIC)
            for cells in (rows, columns)
        )
        grid = across @ np.tensordot(down, places.reshape(side, side, -1), 1)
        return np.asarray(grid, np.float32).reshape(rows * columns, -1)

    def _encode(self, root: str, blocks: _Blocks, x: Value) -> Value:
        width = x.shape[2]
        if width % HEAD_WIDTH:
            raise self._checkpoint.error(f"is {width} wide, which is no multiple of {HEAD_WIDTH}")
        for index in range(self._checkpoint.count(root + blocks.layers)):
            x = self._layer(f"{root}{blocks.layers}.{index}", blocks, x)
        return x

    def _layer(self, layer: str, blocks: _Blocks, x: Value) -> Value:
        graph, width = self._graph, x.shape[2]
        query, key, value, output = (f"{layer}.{name}" for name in blocks.attention)
        gains = [self._checkpoint.tensor(f"{layer}.{n}", width) if n else 1.0 for n in blocks.gains]

        y = self.norm(f"{layer}.{blocks.norms[0]}", x, blocks.epsilon)
        q, k, v = (
            graph.heads(
                name, self.linear(name, y, width, gain), width // HEAD_WIDTH, keys=name == key
            )
            for name, gain in ((query, HEAD_WIDTH**-0.5), (key, 1.0), (value, 1.0))
        )
        y = self.linear(output, graph.attend(layer, q, k, v), width, gains[0])
        x = graph.node(layer, "Add", [y, x])

        y = self.norm(f"{layer}.{blocks.norms[1]}", x, blocks.epsilon)
        y = self.linear(f"{layer}.mlp.fc1", y)
        if blocks.quick_gelu:
            gate = graph.node(layer, "Sigmoid", [graph.node(layer, "Mul", [y, np.array(1.702)])])
            y = graph.node(layer, "Mul", [y, gate])
        else:
            y = graph.gelu(layer, y)
        return graph.node(layer, "Add", [self.linear(f"{layer}.mlp.fc2", y, width, gains[1]), x])
