"""The families that we ship for instance masks, poses and depth."""

import math
from dataclasses import replace
from pathlib import Path

from amr_trt.core.errors import UserError
from amr_trt.core.task import Task
from amr_trt.model.clues import Clues, parsed
from amr_trt.model.description import EngineFacts
from amr_trt.model.families import FAMILIES
from amr_trt.model.family import TaskFamily
from amr_trt.model.labels import choose_labels
from amr_trt.tasks.boxes.head import Columns, Head
from amr_trt.tasks.boxes.task import Boxes
from amr_trt.tasks.depth.kernels import DepthHead
from amr_trt.tasks.depth.task import DenseDepth
from amr_trt.tasks.instances.head import InstanceHead
from amr_trt.tasks.instances.task import Instances
from amr_trt.tasks.poses.head import COCO17, PoseHead
from amr_trt.tasks.poses.task import Poses

DEPTH = "depth"
# Ultralytics' detectors, and the axis that each one's output has its columns on.
_DETECTORS = {"yolov8": 1, "yolov5": 2, "yolo_end_to_end": 2}
_DEPTH_OUTPUTS = ("depth", "predicted_depth", "pred_depth")


class ShippedTask(TaskFamily):
    """Errors name `at_fault`. `exported_as` is the task that Ultralytics writes into the file."""

    exported_as: str
    expects: str

    def __init__(self, at_fault: Path, metric: bool = False) -> None:
        self._at_fault, self._metric = at_fault, metric

    def _misfit(self, facts: EngineFacts) -> UserError:
        found = ", ".join(f"`{name}` {'x'.join(map(str, s))}" for name, s in facts.outputs.items())
        return UserError(
            f"{self._at_fault}: the model's outputs are {found}. Expected: "
            f"{self.expects}. Export it again, or correct `family`."
        )

    def _boxes(
        self, facts: EngineFacts, labels: tuple[str, ...], more: int
    ) -> tuple[Boxes, Columns]:
        """The detector that the model would be without its `more` last columns, and those."""
        names = Clues(facts.metadata).names
        fit = _detector(facts, more, len(names or labels))
        stated = facts.metadata.get("task", self.exported_as)
        if fit is None or len(names) not in (0, fit[0].classes) or stated != self.exported_as:
            raise self._misfit(facts)
        head, rest = fit
        chosen = choose_labels(labels, names, head.classes, self._at_fault)
        return Boxes(replace(head, input_size=facts.input_size), facts.outputs, chosen), rest


class YoloSeg(ShippedTask):
    exported_as = "segment"
    expects = (
        "a YOLO detector's output with a column more for each prototype, and the prototypes, "
        "1 x planes x height x width"
    )
    preprocess = FAMILIES["yolov8"].preprocess

    def task(self, facts: EngineFacts, labels: tuple[str, ...]) -> Task:
        name, planes, size = _prototypes(facts)
        if not planes:
            raise self._misfit(facts)
        boxes, weights = self._boxes(facts, labels, planes)
        return Instances(boxes, InstanceHead(weights, name, planes, size, facts.input_size))


class YoloPose(ShippedTask):
    exported_as = "pose"
    expects = (
        "a YOLO detector's output, followed by the keypoints of the export's `kpt_shape`, or else "
        "by 17 x 3 columns"
    )
    preprocess = FAMILIES["yolov8"].preprocess

    def task(self, facts: EngineFacts, labels: tuple[str, ...]) -> Task:
        match parsed(facts.metadata.get("kpt_shape", "[17, 3]")):
            case [int(count), int(numbers)] if count > 0 and numbers in (2, 3):
                boxes, columns = self._boxes(facts, labels, count * numbers)
                names = _keypoint_names(facts, count)
                return Poses(boxes, PoseHead(columns, count, numbers, facts.input_size), names)
        raise self._misfit(facts)


class DepthFamily(ShippedTask):
    exported_as = DEPTH
    expects = (
        "one plane, 1 x height x width or 1 x 1 x height x width. Among several outputs it must "
        f"be named {' or '.join(_DEPTH_OUTPUTS)}"
    )

    def task(self, facts: EngineFacts, labels: tuple[str, ...]) -> Task:
        named = [name for name in facts.outputs if name in _DEPTH_OUTPUTS]
        match [(name, facts.outputs[name]) for name in named or facts.outputs]:
            case [(name, (1, height, width, 1) | (1, 1, height, width) | (1, height, width))]:
                # A detector's table of candidates has three axes too, but no picture's shape.
                shape = width / height * facts.input_size[1] / facts.input_size[0]
                if abs(math.log2(shape)) <= 1 and facts.metadata.get("task", DEPTH) == DEPTH:
                    size = width, height
                    return DenseDepth(DepthHead(name, size, facts.input_size, self._metric))
        raise self._misfit(facts)


TASK_FAMILIES: dict[str, type[ShippedTask]] = {
    "yolo_seg": YoloSeg,
    "yolo_pose": YoloPose,
    DEPTH: DepthFamily,
}


def sure_family(facts: EngineFacts) -> str:
    """Which of `TASK_FAMILIES` the model certainly is, or else an empty text."""
    if stated := facts.metadata.get("task"):
        return next((name for name, f in TASK_FAMILIES.items() if f.exported_as == stated), "")
    _, planes, (width, height) = _prototypes(facts)  # YOLOv5's exporter states no task.
    is_yolo = (4 * width, 4 * height) == facts.input_size and _detector(facts, planes, 1)
    return "yolo_seg" if is_yolo else ""


def _prototypes(facts: EngineFacts) -> tuple[str, int, tuple[int, int]]:
    match sorted(facts.outputs.items(), key=lambda output: len(output[1])):
        case [_, (name, (1, planes, height, width))]:
            return name, planes, (width, height)
    return "", 0, (0, 0)


def _detector(facts: EngineFacts, more: int, classes: int) -> tuple[Head, Columns] | None:
    tables = [(name, shape) for name, shape in facts.outputs.items() if len(shape) == 3]
    for name, shape in tables if len(tables) == 1 else ():
        for family, axis in _DETECTORS.items():
            shorter = tuple(side - more * (at == axis) for at, side in enumerate(shape))
            if head := FAMILIES[family].head({name: shorter}, facts.input_size, classes):
                return head, Columns(name, shorter[axis], transposed=axis == 1)
    return None


def _keypoint_names(facts: EngineFacts, count: int) -> tuple[str, ...]:
    """The export's own, where all its classes share them."""
    given = parsed(facts.metadata.get("kpt_names", ""))
    lists = list(given.values()) if isinstance(given, dict) else []
    if lists and all(isinstance(names, list) and names == lists[0] for names in lists):
        names = tuple(map(str, lists[0]))
        if len(set(names)) == len(names) == count and all(map(str.isprintable, names)):
            return names
    return COCO17 if count == len(COCO17) else tuple(map(str, range(count)))
