"""The detector families: how to recognise each from its graph, and what it expects."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from amr_trt.model.description import Columns, Head, Preprocess, Shapes


@dataclass(frozen=True)
class Family:
    """`head` gives None for outputs that are not this family's. `expects` describes them."""

    expects: str
    preprocess: Preprocess
    head: Callable[[Shapes, tuple[int, int]], Head | None]


def _yolox_head(outputs: Shapes, input_size: tuple[int, int]) -> Head | None:
    if len(outputs) != 1:
        return None
    ((name, shape),) = outputs.items()
    width, height = input_size
    levels = [(width // stride, height // stride, stride) for stride in (8, 16, 32)]
    if len(shape) != 3 or shape[:2] != (1, sum(w * h for w, h, _ in levels)) or shape[2] < 6:
        return None
    cells = [(x, y, stride) for w, h, stride in levels for y in range(h) for x in range(w)]
    return Head(
        rows=shape[1],
        classes=shape[2] - 5,
        boxes=Columns(name, 0),
        objectness=Columns(name, 4),
        scores=Columns(name, 5),
        grid=np.array(cells, np.float32),
    )


def _detr_head(outputs: Shapes, input_size: tuple[int, int]) -> Head | None:
    logits, boxes = outputs.get("logits", ()), outputs.get("pred_boxes", ())
    if len(logits) != 3 or boxes != (1, logits[1], 4) or logits[2] < 2:
        return None
    return Head(
        rows=logits[1],
        classes=logits[2] - 1,
        boxes=Columns("pred_boxes", 0),
        scores=Columns("logits", 0),
        box_scale=input_size,
        softmax=True,
        nms=False,
    )


FAMILIES = {
    "yolox": Family(
        "one undecoded output, 1 x cells x (5 + classes), with strides 8, 16 and 32",
        Preprocess("letterbox", "bgr"),
        _yolox_head,
    ),
    "detr": Family(
        "`logits`, 1 x queries x (classes + 1), and `pred_boxes`, 1 x queries x 4",
        Preprocess("stretch", "rgb", 1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        _detr_head,
    ),
}
