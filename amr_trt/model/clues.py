"""What a model's file says about it, beyond its shapes."""

import ast
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

_RFDETR = "rfdetr_inference"
_LEAST_PATCH_PX = 8  # A ResNet starts with 7.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clues:
    """`last` holds the operators after the last layers. `stem_px` and `ranked_classes` are as
    `graph.py` finds them. A built engine shows only its metadata."""

    metadata: Mapping[str, str]
    operators: frozenset[str] = frozenset()
    last: frozenset[str] = frozenset()
    stem_px: int = 0
    ranked_classes: int = 0

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The class names that the exporter embeds: a list, or a mapping from numbers."""
        if "names" in self.metadata:
            names = parsed(self.metadata["names"])
        elif _RFDETR in self.metadata:
            names = _rfdetr_names(parsed(self.metadata[_RFDETR]))
        else:
            return ()
        if isinstance(names, dict):
            by_number = {str(number): name for number, name in names.items()}
            names = [by_number.get(str(number)) for number in range(len(names))]
        if isinstance(names, list) and all(type(name) in (str, int) for name in names):
            texts = tuple(map(str, names))
            if all(text and text.isprintable() for text in texts):
                return texts
        log.warning("The model's own `names` are unreadable. Give `labels` in a manifest.")
        return ()

    @property
    def is_vit(self) -> bool | None:
        """Whether the backbone is a vision transformer, which wants other preprocessing."""
        return self.stem_px >= _LEAST_PATCH_PX if self.stem_px else None

    @property
    def is_rtdetr(self) -> bool | None:
        """Which of Ultralytics' two kinds this is. Their outputs can have the same shape."""
        if self.metadata.get("author") != "Ultralytics":
            return None
        if "head" in self.metadata:
            return self.metadata["head"] == "RTDETRDecoder"
        if "rtdetr" in self.metadata.get("description", "").lower().split(" model")[0]:
            return True
        # Every RT-DETR samples a grid, but so does the odd YOLO.
        return False if self.operators and "GridSample" not in self.operators else None


def _rfdetr_names(about: object) -> list[object] | None:
    """It has a score more than it has classes, and which one is spare depends on the data set."""
    match about:
        case {"num_classes": int(count), "class_id_to_name": dict(names)} if 0 < count < 2**16:
            return [names.get(str(number), "N/A") for number in range(count + 1)]
    return None


def parsed(text: str) -> object:
    """Python's notation in an ONNX file, and JSON before an engine."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
