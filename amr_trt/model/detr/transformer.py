"""The encoder and decoder, with all that does not depend on the image worked out beforehand."""

import numpy as np

from amr_trt.model.builder import GraphBuilder, Operand, Value
from amr_trt.model.checkpoint import Array, Checkpoint

# The weights do not show how they split into heads. Every released DETR has eight.
HEADS = 8

_LAYER_NORM_EPSILON = 1e-5
_LONGEST_WAVELENGTH = 10_000.0


def sine_positions(rows: int, columns: int, channels: int) -> Array:
    """Each cell's position embedding, in row order: half the channels for y, then half for x."""

    def along(cells: int) -> Array:
        angles = np.arange(1, cells + 1) / cells * 2 * np.pi
        phases = angles[:, None] / _LONGEST_WAVELENGTH ** np.linspace(0, 1, channels // 4, False)
        pairs = np.stack([np.sin(phases), np.cos(phases)], axis=-1)
        return pairs.reshape(cells, -1).astype(np.float32)

    return np.hstack([np.repeat(along(rows), columns, axis=0), np.tile(along(columns), (rows, 1))])


class Transformer:
    """Adds the nodes from a feature map to one vector per object query."""

    def __init__(self, graph: GraphBuilder, checkpoint: Checkpoint) -> None:
        self._graph = graph
        self._checkpoint = checkpoint
        self._queries = checkpoint.tensor("model.query_position_embeddings.weight", None, None)
        self._width: int = self._queries.shape[1]
        if self._width % HEADS:
            raise checkpoint.error(
                f"is {self._width} wide, which does not split into {HEADS} heads"
            )

    def objects(self, features: Value) -> Value:
        _, _, rows, columns = features.shape
        positions = sine_positions(rows, columns, self._width)
        return self._decode(self._encode(self._tokens(features), positions), positions)

    def _tokens(self, features: Value) -> Value:
        scope = "model.input_projection"
        _, channels, rows, columns = features.shape
        weight = self._checkpoint.tensor(f"{scope}.weight", self._width, channels, 1, 1)
        bias = self._checkpoint.tensor(f"{scope}.bias", self._width)
        shape = (1, self._width, rows, columns)
        x = self._graph.node(scope, "Conv", [features, weight, bias], shape, kernel_shape=[1, 1])
        return self._graph.tokens(scope, x)

    def _encode(self, x: Value, positions: Array) -> Value:
        for index in range(self._checkpoint.count("model.encoder.layers")):
            layer = f"model.encoder.layers.{index}"
            x = self._attention(f"{layer}.self_attn", x, positions, x, positions)
            x = self._feed_forward(layer, x)
        return x

    def _decode(self, memory: Value, positions: Array) -> Value:
        x: Value | None = None
        for index in range(self._checkpoint.count("model.decoder.layers")):
            layer = f"model.decoder.layers.{index}"
            y: Operand
            if x is None:
                y = self._attention_over_zeros(f"{layer}.self_attn")
            else:
                y = self._attention(f"{layer}.self_attn", x, self._queries, x, self._queries)
            y = self._attention(f"{layer}.encoder_attn", y, self._queries, memory, positions)
            x = self._feed_forward(layer, y)
        assert x is not None
        return self._norm("model.decoder.layernorm", x)

    def _attention(
        self, scope: str, x: Operand, x_positions: Array, source: Value, source_positions: Array
    ) -> Value:
        graph = self._graph
        scale = (self._width // HEADS) ** -0.5
        query = self._heads(f"{scope}.q_proj", x, x_positions, scale)
        key = self._heads(f"{scope}.k_proj", source, source_positions, keys=True)
        y = graph.attend(scope, query, key, self._heads(f"{scope}.v_proj", source))
        y = graph.linear(f"{scope}.out_proj", y, *self._square(f"{scope}.out_proj"))
        return self._norm(f"{scope}_layer_norm", graph.node(scope, "Add", [y, x]))

    def _attention_over_zeros(self, scope: str) -> Array:
        """The decoder starts from zeros, so every value is the same bias, and so is any blend."""
        _, value = self._square(f"{scope}.v_proj")
        weight, bias = self._square(f"{scope}.out_proj")
        y = _product(value, weight) + bias
        gain, offset = self._norm_weights(f"{scope}_layer_norm")
        y = (y - y.mean()) / np.sqrt(y.var() + _LAYER_NORM_EPSILON) * gain + offset
        return np.tile(y, (1, len(self._queries), 1))

    def _heads(
        self,
        scope: str,
        x: Operand,
        positions: Array | None = None,
        scale: float = 1.0,
        keys: bool = False,
    ) -> Value:
        weight, bias = self._square(scope)
        if positions is not None:
            # (x + positions) @ weight is x @ weight plus a constant, which joins the bias.
            bias = bias + _product(positions, weight)
        y = self._graph.linear(scope, x, weight * scale, bias * scale)
        return self._graph.heads(scope, y, HEADS, keys=keys)

    def _feed_forward(self, layer: str, x: Value) -> Value:
        graph, widen, narrow = self._graph, f"{layer}.fc1", f"{layer}.fc2"
        y = graph.linear(widen, x, *self._checkpoint.linear(widen, self._width, None))
        y = graph.node(widen, "Relu", [y])
        y = graph.linear(narrow, y, *self._checkpoint.linear(narrow, y.shape[2], self._width))
        return self._norm(f"{layer}.final_layer_norm", graph.node(layer, "Add", [y, x]))

    def _norm(self, scope: str, x: Value) -> Value:
        return self._graph.layer_norm(scope, x, *self._norm_weights(scope), _LAYER_NORM_EPSILON)

    def _norm_weights(self, scope: str) -> tuple[Array, Array]:
        gain = self._checkpoint.tensor(f"{scope}.weight", self._width)
        return gain, self._checkpoint.tensor(f"{scope}.bias", self._width)

    def _square(self, scope: str) -> tuple[Array, Array]:
        return self._checkpoint.linear(scope, self._width, self._width)


def _product(left: Array, right: Array) -> Array:
    """In float64, so that the result does not hang on the order in which this BLAS sums."""
    return np.asarray(left.astype(np.float64) @ right, dtype=np.float32)
