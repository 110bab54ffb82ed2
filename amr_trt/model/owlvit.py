"""OWL-ViT from its safetensors: the vision tower as a graph, and the text tower in NumPy."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from amr_trt.core.errors import UserError
from amr_trt.model.builder import GraphBuilder, Value
from amr_trt.model.checkpoint import Array, Checkpoint
from amr_trt.model.vit import HEAD_WIDTH, Towers
from amr_trt.tasks.boxes.prompted import OUTPUTS

TOKENIZER_FILES = ("vocab.json", "merges.txt")

_EXPECTED = "an OwlViTForObjectDetection"
_MAX_PATCHES = 4096
_TEXT = "owlvit.text_model"
_TOKENS = f"{_TEXT}.embeddings.token_embedding.weight"
_START, _END = "<|startoftext|>", "<|endoftext|>"
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"  # As CLIP splits them.
# The mean over several phrasings is steadier than any one of them.
_PHRASINGS = ("{}", "a {}", "a photo of a {}.", "a photo of the {}.", "itap of a {}.")


def build_graph(weights: Path, height: int, width: int) -> onnx.ModelProto:
    """In: `pixel_values`, normalised RGB. Out: `OUTPUTS`, with a row for each patch.

    The embeddings go out as they are. In FP16 the sum of their squares could overflow.
    """
    graph, checkpoint = GraphBuilder(), Checkpoint(weights, _EXPECTED)
    towers, pixels = Towers(graph, checkpoint), Value("pixel_values", (1, 3, height, width))
    root = "owlvit.vision_model"
    patch = checkpoint.tensor(f"{root}.embeddings.patch_embedding.weight", None, 3, None, None)
    (rows, spare), (columns, more) = (divmod(side, patch.shape[2]) for side in (height, width))
    if spare or more or rows * columns > _MAX_PATCHES:
        raise UserError(
            f"OWL-ViT cannot take {width}x{height}. Set `input_size` to multiples of "
            f"{patch.shape[2]} that make at most {_MAX_PATCHES} such patches, such as 768 by 768."
        )
    tokens = towers.clip_vision(root, pixels)
    first, rest = (
        graph.slice("merge", tokens, 1, *span) for span in ((0, 1), (1, tokens.shape[1]))
    )
    x = y = towers.norm("layer_norm", graph.node("merge", "Mul", [rest, first]))
    for scope in ("box_head.dense0", "box_head.dense1"):
        y = graph.gelu(scope, towers.linear(scope, y))
    y = towers.linear("box_head.dense2", y, 4)
    boxes = graph.node("box_head", "Add", [y, _box_bias(rows, columns)])
    scale = graph.node("class_head", "Elu", [towers.linear("class_head.logit_scale", x, 1)])
    outputs = (
        towers.linear("class_head.dense0", x),
        towers.linear("class_head.logit_shift", x, 1),
        graph.node("class_head", "Add", [scale, np.array(1.0)]),
        graph.node("box_head", "Sigmoid", [boxes]),
    )
    return graph.finish("owlvit", pixels, dict(zip(OUTPUTS, outputs, strict=True)))


def _box_bias(rows: int, columns: int) -> Array:
    """The logits of a box of one patch's size, on each patch's far corner."""
    cells = [(x + 1, y + 1, 1, 1) for y in range(rows) for x in range(columns)]
    boxes = np.array([cells]) / (columns, rows, columns, rows)
    return np.asarray(np.log(boxes + 1e-4) - np.log1p(1e-4 - boxes), np.float32)


@dataclass(frozen=True)
class TextTower:
    """It reads its files for each call, since holding the weights would cost a robot 250 MB."""

    files: tuple[Path, ...]  # The weights, and then `TOKENIZER_FILES`.
    stamps: tuple[object, ...]  # Of those files, when their hashes were checked.

    @classmethod
    def of(cls, *files: Path) -> "TextTower":
        return cls(files, _stamps(files))

    def __call__(self, texts: Sequence[str]) -> Array:
        if _stamps(self.files) != self.stamps:
            raise UserError(
                f"{self.files[0]} or its tokenizer has changed since it was loaded, so it can "
                "read no new prompts. Start again."
            )
        checkpoint = Checkpoint(self.files[0], _EXPECTED)
        places = checkpoint.tensor(f"{_TEXT}.embeddings.position_embedding.weight", None, None)
        groups = self.tokenized(texts, len(places))
        phrases = [ids for group in groups for ids in group]
        # No token sees a later one, so what pads a phrase does not matter.
        ends = np.array([len(ids) - 1 for ids in phrases])
        ids = np.array([[*ids, *[0] * (ends.max() + 1 - len(ids))] for ids in phrases])
        table = checkpoint.tensor(_TOKENS, None, places.shape[1])
        if ids.max() >= len(table):
            raise checkpoint.error(f"has fewer tokens than {self.files[1]}")
        x = _encode(checkpoint, table[ids] + places[: ids.shape[1]])[np.arange(len(ids)), ends]
        x = _unit(x @ checkpoint.tensor("owlvit.text_projection.weight", None, x.shape[1]).T)
        starts = np.cumsum([0, *map(len, groups[:-1])])
        return _unit(np.add.reduceat(x, starts))

    def tokenized(self, texts: Sequence[str], most: int) -> list[list[list[int]]]:
        """For each text, the tokens of those of its phrasings that have at `most` so many."""
        tokenizer, start, end = self._tokenizer()
        groups = []
        for text in texts:
            found = (tokenizer.encode(each.format(text)).ids for each in _PHRASINGS)
            phrases = [[start, *ids, end] for ids in found]
            if len(phrases[0]) > most:
                raise UserError(
                    f"`prompts` has {text[:60]!r}, which takes {len(phrases[0]) - 2} tokens, and "
                    f"the model reads {most - 2}. Use fewer words."
                )
            groups.append([ids for ids in phrases if len(ids) <= most])
        return groups

    def _tokenizer(self) -> tuple[Any, int, int]:
        """The two marks are none of its own, so a prompt that spells one stays text."""
        from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

        try:
            pairs = models.BPE.from_file(*map(str, self.files[1:]), end_of_word_suffix="</w>")
            tokenizer = Tokenizer(pairs)
            start, end = (int(tokenizer.token_to_id(mark)) for mark in (_START, _END))
        except Exception as error:  # It raises nothing narrower.
            raise UserError(
                f"{self.files[1]} and {self.files[2].name} are not CLIP's tokenizer ({error}). "
                "Use those that came with the model."
            ) from None
        tokenizer.normalizer = normalizers.NFKC()
        words = pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True)
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        return tokenizer, start, end


def _stamps(files: Sequence[Path]) -> tuple[object, ...]:
    try:
        return tuple((s.st_ino, s.st_size, s.st_mtime_ns) for s in map(os.stat, files))
    except OSError:
        return ()


def _encode(checkpoint: Checkpoint, x: Array) -> Array:
    """CLIP's causal transformer, over phrases x tokens x width."""
    phrases, tokens, width = x.shape
    if width % HEAD_WIDTH:
        raise checkpoint.error(f"reads text {width} wide, which is no multiple of {HEAD_WIDTH}")
    later = np.triu(np.full((tokens, tokens), -np.inf, np.float32), 1)

    def linear(name: str, x: Array, outputs: int | None = width) -> Any:
        weight, bias = checkpoint.linear(name, x.shape[1], outputs)
        return x @ weight + bias

    def norm(name: str, x: Array) -> Any:
        gain, bias = (checkpoint.tensor(f"{name}.{part}", width) for part in ("weight", "bias"))
        return (x - x.mean(1, keepdims=True)) / np.sqrt(
            x.var(1, keepdims=True) + 1e-5
        ) * gain + bias

    x = x.reshape(-1, width)
    for index in range(checkpoint.count(f"{_TEXT}.encoder.layers")):
        layer = f"{_TEXT}.encoder.layers.{index}"
        y = norm(f"{layer}.layer_norm1", x)
        parts = (linear(f"{layer}.self_attn.{name}_proj", y) for name in "qkv")
        q, k, v = (part.reshape(phrases, tokens, -1, HEAD_WIDTH).swapaxes(1, 2) for part in parts)
        scores = q @ k.swapaxes(2, 3) * HEAD_WIDTH**-0.5 + later
        shares = np.exp(scores - scores.max(3, keepdims=True))
        y = (shares / shares.sum(3, keepdims=True) @ v).swapaxes(1, 2).reshape(-1, width)
        x = x + linear(f"{layer}.self_attn.out_proj", y)
        y = linear(f"{layer}.mlp.fc1", norm(f"{layer}.layer_norm2", x), None)
        x = x + linear(f"{layer}.mlp.fc2", y * (1 + np.tanh(0.851 * y)) / 2)  # CLIP's quick GELU.
    return np.reshape(norm(f"{_TEXT}.final_layer_norm", x), (phrases, tokens, width))


def _unit(rows: Array) -> Array:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True), np.float32)
