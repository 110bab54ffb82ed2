"""Each exporter's way of writing one scene, stated without our `Head`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from onnx import helper

from amr_trt.model.load import load_model
from support.models import constant_model, manifest

WIDTH, HEIGHT, CLASSES = 96, 64, 40  # Not square, and more classes than a warp has lanes.
SIZE = np.array([WIDTH, HEIGHT] * 2)
GRID = np.array(
    [(x, y, s) for s in (8, 16, 32) for y in range(HEIGHT // s) for x in range(WIDTH // s)]
)
NAMES = [f"thing {number}" for number in range(CLASSES)]


def ultralytics(head="Detect", names=NAMES, **more):
    names = str(dict(enumerate(names)))
    return {"author": "Ultralytics", "task": "detect", "head": head, "names": names, **more}


@dataclass
class Layout:
    """`write` takes each row's centre and size in pixels, its score, and its class."""

    name: str
    family: str
    rows: int
    write: Callable
    metadata: dict = field(default_factory=dict)
    has_exp: bool = False
    needs_manifest: bool = False

    def __str__(self):
        return self.name

    def outputs(self, boxes, scores, classes):
        written = self.write(boxes, scores, classes)
        return {name: np.ascontiguousarray(v[None], np.float32) for name, v in written.items()}

    def lone_box(self):
        """Row 14 holds class 37 at 0.75, from (20, 10) to (44, 26)."""
        boxes, scores = np.ones((self.rows, 4)), np.full(self.rows, 0.001)
        classes = np.zeros(self.rows, int)
        boxes[14], scores[14], classes[14] = (32, 18, 24, 16), 0.75, 37
        return self.outputs(boxes, scores, classes)

    def crowd(self, random, unit=1):
        """Scores tie only where they would on any machine: not after a softmax's sum."""
        boxes = random.uniform([-0.1, -0.1, 0.05, 0.05], [1.1, 1.1, 0.6, 0.6], (self.rows, 4))
        scores = random.permutation(np.linspace(0.1, 0.9, self.rows))
        scores = scores if self.family == "detr" else scores.round(1)
        return self.outputs(boxes * SIZE * unit, scores, random.integers(0, CLASSES, self.rows))

    def export(self, folder, outputs=None, **options):
        nodes = [helper.make_node("Exp", ["zero"], ["one"])] if self.has_exp else []
        nodes += [helper.make_node("Mul", ["zero", "one"], ["still_zero"])] if nodes else []
        options = {"extra_nodes": nodes, "metadata": self.metadata, **options}
        shape = (1, 3, HEIGHT, WIDTH)
        return constant_model(folder / "model.onnx", outputs or self.lone_box(), shape, **options)

    def load(self, folder):
        path = self.export(folder)
        if self.needs_manifest:
            path = manifest(path, family=self.family, labels=NAMES)
        return load_model(path)


def spoiled(outputs, head):
    """Copies with NaN at the start or the end of a tensor, or a class that does not exist."""
    for name in outputs:
        for index in (0, -1):
            bad = {key: values.copy() for key, values in outputs.items()}
            bad[name].flat[index] = np.nan
            yield bad
    for number in (-1, 0.5, CLASSES, 1e30) if head.class_ids else ():
        bad = {key: values.copy() for key, values in outputs.items()}
        head.scores.of(bad)[3, 0], head.class_ids.of(bad)[3, 0] = 0.9, number
        yield bad


def _spread(scores, classes, rest=1e-4):
    table = np.full((len(scores), CLASSES), rest)
    table[np.arange(len(scores)), classes] = scores
    return table


def _corners(boxes):
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _objectness(boxes, scores, classes):
    return {"output": np.c_[boxes, np.sqrt(scores), _spread(np.sqrt(scores), classes)]}


def _yolox(boxes, scores, classes):
    cells = boxes / GRID[:, 2:]
    return _objectness(np.c_[cells[:, :2] - GRID[:, :2], np.log(cells[:, 2:])], scores, classes)


def _yolov8(boxes, scores, classes):
    return {"output0": np.c_[boxes, _spread(scores, classes)].T}


def _end_to_end(boxes, scores, classes):
    return {"output0": np.c_[_corners(boxes), scores, classes]}


def _rtdetr_logits(boxes, scores, classes):
    table = _spread(scores, classes)
    return {"logits": np.log(table / (1 - table)), "pred_boxes": boxes / SIZE}


def _rtdetr_rows(boxes, scores, classes):
    return {"output0": np.c_[boxes / SIZE, _spread(scores, classes)]}


def _rtdetr_selected(boxes, scores, classes):
    return {"output0": np.c_[boxes / SIZE, scores, classes]}


def _rtdetr_named(boxes, scores, classes):
    return {"labels": classes, "boxes": _corners(boxes), "scores": scores}


def _rfdetr(boxes, scores, classes):
    return dict(
        zip(("labels", "dets"), _rtdetr_logits(boxes, scores, classes).values(), strict=True)
    )


def _detr(boxes, scores, classes):
    table = np.c_[_spread(scores, classes, 1e-12), 1 - scores]
    return {"logits": np.log(table) + 3, "pred_boxes": boxes / SIZE}


_RTDETR = ultralytics("RTDETRDecoder")
_RFDETR = {
    "rfdetr_inference": json.dumps(
        {"num_classes": CLASSES - 1, "class_id_to_name": dict(enumerate(NAMES))}
    )
}
LAYOUTS = [
    Layout("yolox", "yolox", len(GRID), _yolox),
    Layout("yolox_decoded", "yolox_decoded", len(GRID), _objectness, has_exp=True),
    Layout("yolov5", "yolov5", 3 * len(GRID), _objectness, {"names": str(NAMES)}),
    Layout("yolov8", "yolov8", len(GRID), _yolov8, ultralytics()),
    Layout("end_to_end", "yolo_end_to_end", 300, _end_to_end, ultralytics()),
    Layout("rtdetr_logits", "rtdetr", 300, _rtdetr_logits, needs_manifest=True),
    Layout("rtdetr_rows", "rtdetr", 300, _rtdetr_rows, _RTDETR),
    Layout("rtdetr_selected", "rtdetr_end_to_end", 300, _rtdetr_selected, _RTDETR),
    Layout("rtdetr_named", "rtdetr_end_to_end", 300, _rtdetr_named, needs_manifest=True),
    Layout("deim_vit", "deim_vit", 300, _rtdetr_named, needs_manifest=True),
    Layout("rfdetr", "rfdetr", 300, _rfdetr, _RFDETR),
    Layout("detr", "detr", 100, _detr, needs_manifest=True),
]
BY_NAME = {layout.name: layout for layout in LAYOUTS}
IN_FRACTIONS = [
    BY_NAME[n] for n in ("rtdetr_logits", "rtdetr_rows", "rtdetr_selected", "rfdetr", "detr")
]
IN_PIXELS = [layout for layout in LAYOUTS if layout not in (*IN_FRACTIONS, BY_NAME["yolox"])]
