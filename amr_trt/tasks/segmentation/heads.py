"""The outputs of a segmentation model, as its manifest names them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amr_trt.core.errors import UserError, suggest
from amr_trt.core.options import Option
from amr_trt.core.task import Shapes

MAX_CLASSES = 255  # A mono8 mask, with one value to spare for "unknown".

HeadLabels = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class MaskHead:
    """An output that covers the network's input, with a plane of scores for each class. A lone
    plane holds the classes' numbers instead. `size` is width, height."""

    tensor: str
    labels: tuple[str, ...]
    planes: int
    size: tuple[int, int]

    @property
    def name(self) -> str:
        return head_name(self.tensor)


def checked_heads(given: Mapping[Any, object], file: str) -> HeadLabels:
    """The manifest's `heads`: each output's name, and its classes."""
    if not given:
        raise UserError(
            f"{file}: `heads` is missing. Name each output that you want, and its classes, "
            "as in `heads: {logits: [other, floor]}`."
        )
    heads = {}
    for tensor, names in given.items():
        where = f"{file}: `heads.{tensor}`"
        labels = heads[str(tensor)] = Option(str, None, many=True).check(names, where)
        if not 2 <= len(labels) <= MAX_CLASSES:
            raise UserError(f"{where} has {len(labels)} classes. List from 2 to {MAX_CLASSES}.")
        if not all(name and name.isprintable() for name in labels):
            raise UserError(f"{where} has an empty or unprintable name. Name every class.")
    if len(set(map(head_name, heads))) < len(heads):
        raise UserError(f"{file}: two of `heads` would share a topic. Rename one in the export.")
    return heads


def head_name(tensor: str) -> str:
    """As part of a topic's or a file's name. Exporters call outputs `/head/out.0`, or `1432`."""
    name = "_".join(re.findall("[A-Za-z0-9]+", tensor))
    return name if name[:1].isalpha() else f"head_{name}".rstrip("_")


def mask_heads(heads: HeadLabels, outputs: Shapes, manifest: Path) -> tuple[MaskHead, ...]:
    return tuple(_mask_head(tensor, labels, outputs, manifest) for tensor, labels in heads.items())


def _mask_head(tensor: str, labels: tuple[str, ...], outputs: Shapes, manifest: Path) -> MaskHead:
    if tensor not in outputs:
        raise UserError(
            f"{manifest}: `heads` names `{tensor}`, which is no output. {suggest(tensor, outputs)}"
        )
    match outputs[tensor]:
        case (1, height, width):
            return MaskHead(tensor, labels, 1, (width, height))
        case (1, planes, height, width) if planes in (1, len(labels)):
            return MaskHead(tensor, labels, planes, (width, height))
    raise UserError(
        f"{manifest}: `heads.{tensor}` has {len(labels)} classes, but that output is "
        f"{'x'.join(map(str, outputs[tensor]))}. Expected 1 x classes x height x width, or one "
        "plane of class numbers. List one name for each class, or export it channels first."
    )
