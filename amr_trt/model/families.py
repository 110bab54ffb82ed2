"""The families that we ship: each one's layout, and the clues for and against it."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.task import Shapes
from amr_trt.model.clues import Clues
from amr_trt.model.family import Family
from amr_trt.model.labels import COCO80, COCO91
from amr_trt.sensors.camera.input import Preprocess
from amr_trt.tasks.boxes.head import Columns, Head

Size = tuple[int, int]

_STRIDES = (8, 16, 32)
_PYRAMIDS = (_STRIDES, (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))  # Plain, P6, P2 and tiny.
_ULTRALYTICS = Preprocess("letterbox_center", "rgb", 1 / 255)
_RTDETR = Preprocess("stretch", "rgb", 1 / 255)
IMAGENET = Preprocess("stretch", "rgb", 1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Shipped(Family):
    @abstractmethod
    def verdict(self, head: Head, input_size: Size, clues: Clues) -> bool | None:
        """For outputs that fit: whether the model is this family's, or None if nothing tells."""


class Yolox(Shipped):
    expects = "one undecoded output, 1 x cells x (5 + classes), with strides 8, 16 and 32"
    preprocess = Preprocess("letterbox", "bgr")

    def head(self, outputs: Shapes, input_size: Size, classes: int) -> Head | None:
        name, rows, columns = _only(outputs)
        if rows != _cells(input_size) or columns < 6:
            return None
        width, height = input_size
        cells = [(x, y, s) for s in _STRIDES for y in range(height // s) for x in range(width // s)]
        return _with_objectness(name, rows, columns, np.array(cells, np.float32))

    def verdict(self, head: Head, input_size: Size, clues: Clues) -> bool | None:
        if "Exp" in clues.last:
            return False
        # YOLOv6 has this shape too, but has multiplied its boxes by their strides.
        return True if clues.operators and "Mul" not in clues.last else None


class YoloxDecoded(Shipped):
    expects = "one output, 1 x cells x (5 + classes), with boxes in pixels"
    preprocess = Yolox.preprocess

    def head(self, outputs: Shapes, input_size: Size, classes: int) -> Head | None:
        name, rows, columns = _only(outputs)
        fits = rows in _cell_counts(input_size) and columns >= 6
        return _with_objectness(name, rows, columns) if fits else None

    def verdict(self, head: Head, input_size: Size, clues: Clues) -> bool | None:
        if "Exp" in clues.last:
            return True
        return False if clues.operators and "Mul" not in clues.last else None


class Yolov5(Shipped):
    expects = "one output, 1 x (3 x cells) x (5 + classes)"
    preprocess = _ULTRALYTICS

    def head(self, outputs: Shapes, input_size: Size, classes: int) -> Head | None:
        name, rows, columns = _only(outputs)
        fits = rows in [3 * cells for cells in _cell_counts(input_size)] and columns >= 6
        return _with_objectness(name, rows, columns) if fits else None

    def verdict(self, head: Head, input_size: Size, clues: Clues) -> bool | None:
        # Exports for NPUs often stop short of the anchors.
        return "Mul" in clues.last or "Conv" not in clues.operators


class Yolov8(Shipped):
    expects = "one output, 1 x (4 + classes) x cells"
    preprocess = _ULTRALYTICS

    def head(self, outputs: Shapes, input_size: Size, classes: int) -> Head | None:
        name, columns, rows = _only(outputs)
        if rows not in _cell_counts(input_size) or columns < 5:
            return None
        boxes, scores = Columns(name, 0, transposed=True), Columns(name, 4, transposed=True)
        return Head(rows, columns - 4, boxes, scores)

    def verdict(self, head: Head, input_size: Size, clues: Clues) -> bool | None:
        # With no names to count, key points or an angle would pass for more classes.
        usual = (head.rows, head.classes) == (_cells(input_size), len(COCO80))
        return True if clues.names or usual else None


class YoloEndToEnd(Shipped):
    expects = "one output, 1 x boxes x 6: corners in pixels, score, class"
    preprocess = _ULTRALYTICS

    def head(self, outputs: Shapes, input_size: Size, classes: int) -> Head | None:
        name, rows, columns = _selected(outputs, input_size)
        if columns != 6:
            return None
        boxes, scores, ids = Columns(name, 0), Columns(name, 4), Columns(name, 5)
        return Head(rows, classes, boxes, scores, class_ids=ids, corners=True, nms=False)

    def verdict(self, head: Head, input_size: Size, clues: Clues) -> bool | None:
        return None if clues.is_rtdetr is None else not clues.is_rtdetr


class Rtdetr(Shipped):
    expects = (
        "`logits`, 1 x queries x classes, and `pred_boxes`, 1 x queries x 4, "
        "or one output, 1 x queries x (4 + classes)"
    )
    preprocess = _RTDETR

    def head(self, outputs: Shapes, input_size: Size, classes: int) -> Head | None:
        name, rows, columns = _logits(outputs)
        if columns:
            boxes, scores = Columns("pred_boxes"), Columns(name)
            return Head(rows, columns, boxes, scores, box_scale=input_size, sigmoid=True, nms=False)
        name, rows, columns = _selected(outputs, input_size)
        if columns < 5:
            return None
        boxes, scores = Columns(name, 0), Columns(name, 4)
        return Head(rows, columns - 4, boxes, scores, box_scale=input_size, nms=False)

    def verdict(self, head: Head, input_size: Size, clues: Clues) -> bool | None:
        samples = "GridSample" in clues.operators
        if head.sigmoid:  # Deformable DETR samples too, but starts with a kernel of 7.
            return True if samples and clues.stem_px == 3 else None
        # A depth map has this shape too, and would be read as boxes that score nothing.
        if is_map((1, head.rows, head.classes + 4), input_size) and not (
            samples or clues.is_rtdetr
        ):
            return False
        if "TopK" in clues.last or clues.is_rtdetr is False:
            return False
        # Two scores look like a score and a class, unless the graph shows that nothing selects.
        # Mistaking them that way round fails loudly, as a score is no whole number.
        return False if head.classes == 2 and not clues.operators else clues.is_rtdetr


class RtdetrEndToEnd(Shipped):
    expects = (
        "`labels`, `boxes` and `scores`, "
        "or one output, 1 x boxes x 6: centre and size from 0 to 1, score, class"
    )
    preprocess = _RTDETR

    def head(self, outputs: Shapes, input_size: Size, classes: int) -> Head | None:
        if head := _ranked(outputs, classes):
            return head
        name, rows, columns = _selected(outputs, input_size)
        if columns != 6:
            return None
        boxes, scores, ids = Columns(name, 0), Columns(name, 4), Columns(name, 5)
        return Head(rows, classes, boxes, scores, class_ids=ids, box_scale=input_size, nms=False)

    def verdict(self, head: Head, input_size: Size, clues: Clues) -> bool | None:
        if head.corners:
            return True if clues.ranked_classes and clues.is_vit is False else None
        if not clues.is_rtdetr or "TopK" in clues.last or head.classes != 2:
            return clues.is_rtdetr
        return False if clues.operators else None


class DeimVit(Shipped):
    """DEIMv2's larger sizes. The others, DEIM and D-FINE are read as RT-DETR's own export is."""

    expects = "`labels`, `boxes` and `scores`, from a vision transformer"
    preprocess = IMAGENET

    def head(self, outputs: Shapes, input_size: Size, classes: int) -> Head | None:
        return _ranked(outputs, classes)

    def verdict(self, head: Head, input_size: Size, clues: Clues) -> bool | None:
        return None if clues.is_vit and not clues.ranked_classes else clues.is_vit


class Rfdetr(Shipped):
    expects = "`labels`, 1 x queries x classes, and `dets`, or `logits` and `pred_boxes` from a ViT"
    preprocess = IMAGENET

    def head(self, outputs: Shapes, input_size: Size, classes: int) -> Head | None:
        boxes = "dets" if "dets" in outputs else "pred_boxes"
        name, rows, columns = _logits(outputs, boxes)
        if not columns:
            return None
        parts = Columns(boxes), Columns(name)
        return Head(rows, columns, *parts, box_scale=input_size, sigmoid=True, nms=False)

    def verdict(self, head: Head, input_size: Size, clues: Clues) -> bool | None:
        if head.boxes.tensor == "dets":
            return True
        # YOLOS is a vision transformer too, but has DETR's softmax, and samples nothing.
        return bool(clues.is_vit and "GridSample" in clues.operators) if clues.operators else None


class Detr(Shipped):
    expects = "`logits`, 1 x queries x (classes + 1), and `pred_boxes`, 1 x queries x 4"
    preprocess = IMAGENET

    def head(self, outputs: Shapes, input_size: Size, classes: int) -> Head | None:
        name, rows, columns = _logits(outputs)
        if columns < 2:
            return None
        boxes, scores = Columns("pred_boxes"), Columns(name)
        return Head(rows, columns - 1, boxes, scores, box_scale=input_size, softmax=True, nms=False)

    def verdict(self, head: Head, input_size: Size, clues: Clues) -> bool | None:
        # RT-DETR and Deformable DETR have the same names, but sigmoids and no background.
        return True if head.classes == len(COCO91) and "GridSample" not in clues.operators else None


FAMILIES: dict[str, Shipped] = {
    "yolox": Yolox(),
    "yolox_decoded": YoloxDecoded(),
    "yolov5": Yolov5(),
    "yolov8": Yolov8(),
    "yolo_end_to_end": YoloEndToEnd(),
    "rtdetr": Rtdetr(),
    "rtdetr_end_to_end": RtdetrEndToEnd(),
    "deim_vit": DeimVit(),
    "rfdetr": Rfdetr(),
    "detr": Detr(),
}
# The same network, exported another way: a manifest may name the first for the second.
VARIANTS = {"yolox": "yolox_decoded", "yolov8": "yolo_end_to_end", "rtdetr": "rtdetr_end_to_end"}


def is_unlikely(head: Head, clues: Clues) -> bool:
    """Any table fits a family that has no cells, so that is suggested only if the graph does what
    such detectors do. A manifest may still name it."""
    if head.nms or head.boxes.tensor != head.scores.tensor or "Conv" not in clues.operators:
        return False
    signs = {"TopK", "NonMaxSuppression", "ArgMax"} if head.class_ids else {"GridSample"}
    return not signs & clues.operators


def is_map(shape: tuple[int, ...], input_size: Size) -> bool:
    """Whether an output seems to have a value for each place in the picture."""
    return len(shape) == 4 or (
        len(shape) == 3 and shape[1] * input_size[0] == shape[2] * input_size[1]
    )


def _ranked(outputs: Shapes, classes: int) -> Head | None:
    shape = outputs.get("scores", ())
    if len(shape) != 2 or (outputs.get("labels"), outputs.get("boxes")) != (shape, (*shape, 4)):
        return None
    boxes, scores, ids = Columns("boxes"), Columns("scores"), Columns("labels")
    return Head(shape[1], classes, boxes, scores, class_ids=ids, corners=True, nms=False)


def _only(outputs: Shapes) -> tuple[str, int, int]:
    """The name and last two axes of a lone output of three axes; or else zeros."""
    match list(outputs.items()):
        case [(name, (1, first, second))]:
            return name, first, second
    return "", 0, 0


def _selected(outputs: Shapes, input_size: Size) -> tuple[str, int, int]:
    """As `_only`, for an output that has no axis of cells."""
    name, rows, columns = _only(outputs)
    dense = any(
        rows in (cells, 3 * cells) or columns == cells for cells in _cell_counts(input_size)
    )
    return ("", 0, 0) if dense else (name, rows, columns)


def _logits(outputs: Shapes, boxes: str = "pred_boxes") -> tuple[str, int, int]:
    for name in ("labels",) if boxes == "dets" else ("logits", "pred_logits"):
        shape = outputs.get(name, ())
        if len(shape) == 3 and outputs.get(boxes) == (1, shape[1], 4):
            return name, shape[1], shape[2]
    return "", 0, 0


def _cells(input_size: Size, strides: tuple[int, ...] = _STRIDES) -> int:
    return sum((input_size[0] // stride) * (input_size[1] // stride) for stride in strides)


def _cell_counts(input_size: Size) -> list[int]:
    return [_cells(input_size, strides) for strides in _PYRAMIDS]


def _with_objectness(
    name: str, rows: int, columns: int, grid: NDArray[np.float32] | None = None
) -> Head:
    return Head(rows, columns - 5, Columns(name, 0), Columns(name, 5), Columns(name, 4), grid)
