"""Boxes whose classes are the user's own words.

The network gives a box and an embedding for each patch, and never sees the prompts. They are
compared with it afterwards, so they change with no new engine. Every box counts for every prompt,
so that no new prompt can hide what another finds.
"""

import json
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.core.kernels import KernelMemory, KernelSource, Launch
from amr_trt.core.results import Queries, Selection, Tensor
from amr_trt.core.task import Shapes, Tensors
from amr_trt.tasks.boxes.head import Columns, Head
from amr_trt.tasks.boxes.kernels import BoxKernels
from amr_trt.tasks.boxes.task import Boxes

MAX_PROMPTS, MAX_LETTERS = 100, 200
PROMPTED_SCORE = 0.1  # The usual threshold would lose half of what such a model finds.
OUTPUTS = ("class_embeds", "logit_shift", "logit_scale", "pred_boxes")

Encode = Callable[[Sequence[str]], Tensor]  # A vector of length 1 for each text. It pickles.
Perform = Callable[[Callable[[], Any]], Any]  # Makes a call that holds the GIL for long.

_VECTORS = "prompt_vectors"  # In the metadata of a graph that has no text tower.
_TABLE = "candidates"  # A box, a logit and a class, for each prompt and each patch.
_EPSILON = 1e-6
_PROMPT_BLOCK = np.dtype([("count", "i4"), ("classes", "i4", MAX_PROMPTS)])
# For an engine's check: what rounding explains of any prompt's logit and of a box, and the share
# of the patches that may be off by more.
_LOGIT_SLACK, _BOX_SLACK, _STRAYS = 0.5, 0.05, 0.1


def in_place(call: Callable[[], Any]) -> Any:
    return call()


def parse_prompts(prompts: Sequence[str]) -> dict[str, str]:
    """The label of each text. Several texts may share one."""
    if len(prompts) > MAX_PROMPTS:
        raise UserError(f"`prompts` has {len(prompts)} entries. Give at most {MAX_PROMPTS}.")
    labels: dict[str, str] = {}
    for prompt in prompts:
        found = f"`prompts` has {prompt[:60]!r}"
        if len(prompt) > MAX_LETTERS:
            raise UserError(f"{found}…, which is over {MAX_LETTERS} letters. Use a few words.")
        if "," in prompt or ";" in prompt or prompt.count("=") > 1:
            raise UserError(
                f"{found}, which would be read as one name. Give each prompt on its own, as in "
                "`--prompts forklift person`."
            )
        label, equals, text = (" ".join(part.split()) for part in prompt.partition("="))
        # The model reads no capitals, and knows `pallet_jack` only as two words.
        text = " ".join((text if equals else label).replace("_", " ").lower().split())
        letters = [c for c in unicodedata.normalize("NFKC", text) if c.isalpha()]
        if not (label and letters and (label + text).isprintable()):
            raise UserError(f"{found}; expected a name, or LABEL=NAME, such as `pallet=skid`.")
        if not all(unicodedata.name(c, "").startswith("LATIN") for c in letters):
            raise UserError(
                f"{found}, and the model reads only English. Keep that as the label, and say in "
                "English what it is: LABEL=NAME."
            )
        if labels.setdefault(text, label) != label:
            raise UserError(f"{found}, and `{labels[text]}` means the same. Remove one of them.")
    return labels


def stored_vectors(metadata: Mapping[str, str], texts: Sequence[str]) -> Tensor:
    """An `Encode` for a graph that has `PromptedBoxes.metadata`."""
    try:
        stored = dict(json.loads(metadata[_VECTORS]))
        for text in (text for text in texts if text not in stored):
            raise UserError(
                f"`prompts` has {text!r}, and this model was quantized and judged only for "
                f"{', '.join(stored)}. Quantize the original with your prompts."
            )
        return np.array([stored[text] for text in texts], np.float32)
    except (KeyError, TypeError, ValueError):
        raise UserError(
            "This file has no text tower, and so reads no `prompts`. Use the model `owlvit`, or "
            "a manifest whose `source` is a safetensors file."
        ) from None


class PromptedBoxes(Boxes):
    """It has no labels until `asking` gives it some. `defaults` are its manifest's prompts."""

    def __init__(
        self, outputs: Shapes, size: tuple[int, int], encode: Encode, defaults: Sequence[str] = ()
    ) -> None:
        _, self.patches, self.width = outputs[OUTPUTS[0]]
        head = Head(
            *(MAX_PROMPTS * self.patches, MAX_PROMPTS, Columns(_TABLE), Columns(_TABLE, 4)),
            box_scale=size,
            sigmoid=True,
            class_ids=Columns(_TABLE, 5),
            input_size=size,
        )
        super().__init__(head, outputs, ())
        self._encode, self._defaults = encode, tuple(defaults)
        self._vectors: dict[str, Tensor] = {}
        self.prompts: tuple[str, ...] = ()
        self.queries: Queries | None = None

    def asking(self, prompts: Sequence[str], perform: Perform) -> "PromptedBoxes":
        """A copy, so that frames in flight keep their own. Only new texts are encoded."""
        if (prompts := tuple(prompts) or self._defaults) == self.prompts:
            return self
        labels, known, task = parse_prompts(prompts), dict(self._vectors), copy(self)
        if new := [text for text in labels if text not in known]:
            known.update(zip(new, perform(partial(self._encode, new)), strict=True))
        task.prompts, task.labels = prompts, tuple(dict.fromkeys(labels.values()))
        task._vectors, task.queries = {text: known[text] for text in labels}, None
        if labels:
            vectors = np.array([*task._vectors.values()], np.float32)
            if vectors.shape[1:] != (self.width,):
                raise UserError("The model's text tower does not fit its pictures'. Restore it.")
            task.queries = Queries(tuple(map(task.labels.index, labels.values())), vectors)
        return task

    def metadata(self) -> dict[str, str]:
        """What a copy of its graph needs, to serve these prompts with no text tower."""
        return {_VECTORS: json.dumps({text: v.tolist() for text, v in self._vectors.items()})}

    def candidates(self, outputs: Tensors, selection: Selection) -> tuple[Head, Tensors]:
        queries = selection.queries or self.queries
        assert queries
        table = np.empty((len(queries.classes), self.patches, 6), np.float32)
        table[..., :4] = outputs["pred_boxes"]
        table[..., 4] = (_features(outputs) @ _with_ones(queries.vectors).T).T
        table[..., 5] = np.array(queries.classes)[:, None]
        return replace(self.head, rows=table.size // 6), {_TABLE: table.reshape(1, -1, 6)}

    @property
    def kernel_source(self) -> KernelSource:
        whole = {"PATCHES": self.patches, "WIDTH": self.width}
        file = Path(__file__).with_name("match.cu")
        return KernelSource.of(file, whole, {"EPSILON": _EPSILON}, {"PromptBlock": _PROMPT_BLOCK})

    def kernels(self, memory: KernelMemory) -> BoxKernels:
        return _PromptKernels(self, memory)

    def mismatch(self, pairs: Sequence[tuple[Tensors, Tensors]], quantized: bool) -> str:
        """The verdict is kept with the engine, so it must hold for any prompts. Those that fit the
        known answer's own patches stand in for them."""
        strays = []
        for known, given in pairs:
            probes = _with_ones(_unit(known["class_embeds"][0, :: max(self.patches // 16, 1)]))
            logits = np.abs((_features(known) - _features(given)) @ probes.T).mean(axis=1)
            boxes = np.abs(known["pred_boxes"] - given["pred_boxes"])[0].max(axis=1)
            room = 3 if quantized else 1
            strays += ((logits > room * _LOGIT_SLACK) | (boxes > room * _BOX_SLACK)).tolist()
        if sum(strays) > _STRAYS * len(strays):
            return f"{sum(strays)} of {len(strays)} patches differ from the known answer"
        return ""


class _PromptKernels(BoxKernels):
    def __init__(self, task: PromptedBoxes, memory: KernelMemory) -> None:
        head, patches, self._queries = task.head, task.patches, task.queries
        self._patches, self._table = patches, memory.scratch(4 * 6 * head.rows)
        self._extra_bytes = _PROMPT_BLOCK.itemsize + 4 * task.width * MAX_PROMPTS
        super().__init__(head, {_TABLE: (1, head.rows, 6)}, memory)
        arguments = self._extra_address, *map(memory.tensor, OUTPUTS), self._table
        self.work = [
            Launch(task.kernel_source, "match_prompts", 32 * patches, arguments),
            *self.work,
        ]

    def _tensor(self, name: str) -> int:
        return self._table

    def _rows_and_extra(self, selection: Selection) -> tuple[int, bytes]:
        queries = selection.queries or self._queries
        assert queries
        block, count = np.zeros((), _PROMPT_BLOCK), len(queries.classes)
        block["count"], block["classes"][:count] = count, queries.classes
        return count * self._patches, block.tobytes() + queries.vectors.tobytes()


def _features(outputs: Tensors) -> Tensor:
    """For each patch. Its product with a prompt's vector and a 1 is the logit."""
    embeddings, shifts, scales = (outputs[name][0] for name in OUTPUTS[:3])
    with np.errstate(invalid="ignore"):  # Decoding reports a NaN.
        features: Tensor = np.hstack([_unit(embeddings), shifts]) * scales
    return features


def _unit(rows: Tensor) -> Tensor:
    unit: Tensor = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + np.float32(_EPSILON))
    return unit


def _with_ones(rows: Tensor) -> Tensor:
    return np.pad(rows, ((0, 0), (0, 1)), constant_values=1)
