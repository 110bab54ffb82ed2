"""Tiny models with instance masks, poses and depth, in the layouts of their exporters."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support.layouts import GRID, HEIGHT, WIDTH, ultralytics
from support.models import constant_model, manifest

# Corners in the network's pixels, score and class. The last is a twin of the first, for NMS.
OBJECTS = np.array(
    [
        (8, 8, 40, 40, 0.9, 0),
        (24, 24, 56, 56, 0.8, 1),
        (64, 16, 92, 48, 0.1, 0),
        (8, 9, 40, 41, 0.7, 0),
    ]
)
RADIUS = 13  # Each mask is a disc in the middle of its box.
CENTRES = (OBJECTS[:, :2] + OBJECTS[:, 2:4]) / 2
# The same figure in every box, as shares of it, with each keypoint's confidence.
FIGURE = np.column_stack([np.arange(17) % 3 / 2, np.arange(17) / 16, np.linspace(0.95, 0.25, 17)])
LAYOUTS = ("yolov8", "end_to_end", "yolov5")


def table(layout, more, objects=OBJECTS):
    """An output whose first rows, in reverse, hold the objects, each followed by its `more`."""
    corners, scores, classes = np.split(objects, [4, 5], axis=1)
    boxes = np.c_[(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]
    one_hot = classes == [0, 1]
    rows, columns = {
        "yolov8": (len(GRID), np.c_[boxes, scores * one_hot, more]),
        "yolov5": (3 * len(GRID), np.c_[boxes, scores, one_hot, more]),
        "end_to_end": (300, np.c_[objects, more][: 3 if objects is OBJECTS else None]),
    }[layout]
    full = np.zeros((rows, columns.shape[1]), np.float32)
    full[: len(columns)] = columns[::-1]
    return np.ascontiguousarray(full.T if layout == "yolov8" else full)[None]


def shapes_outputs(layout="yolov8", radius=RADIUS):
    y, x = (np.mgrid[: HEIGHT // 4, : WIDTH // 4] + 0.5) * 4
    discs = np.array([radius - np.hypot(x - cx, y - cy) for cx, cy in CENTRES], np.float32)
    return {"output0": table(layout, np.eye(4)), "output1": discs[None]}


def figures(figure=FIGURE):
    points = np.tile(figure, (len(OBJECTS), 1, 1))
    low, high = OBJECTS[:, None, :2], OBJECTS[:, None, 2:4]
    points[..., :2] = low + figure[:, :2] * (high - low)
    return points


def figures_outputs(layout="yolov8", figure=FIGURE):
    return {"output0": table(layout, figures(figure).reshape(len(OBJECTS), -1))}


def exported(folder, task, outputs, **metadata):
    stated = ultralytics(names=["person", "pallet"], task=task, **metadata)
    stated = {key: value for key, value in stated.items() if value}
    folder.mkdir(exist_ok=True)
    return constant_model(
        folder / f"yolo_{task}.onnx", outputs, (1, 3, HEIGHT, WIDTH), metadata=stated
    )


def shapes_model(folder, layout="yolov8", radius=RADIUS):
    """YOLOv5's exporter states no task."""
    return exported(folder, "segment" * (layout != "yolov5"), shapes_outputs(layout, radius))


def figures_model(folder, layout="yolov8", figure=FIGURE, **metadata):
    metadata.setdefault("kpt_shape", str(list(figure.shape)))
    return exported(folder, "pose", figures_outputs(layout, figure), **metadata)


def depth_model(folder, gain=10.0, **keys):
    """The depth is the brightness, from 0 to `gain`, at half the input's size."""
    nodes = [helper.make_node("Conv", ["images", "mean"], ["out"], strides=[2, 2])]
    mean = numpy_helper.from_array(np.full((1, 3, 2, 2), gain / 12, np.float32), "mean")
    ends = {"images": (1, 3, HEIGHT, WIDTH), "out": (1, 1, HEIGHT // 2, WIDTH // 2)}
    io = [[helper.make_tensor_value_info(k, TensorProto.FLOAT, v)] for k, v in ends.items()]
    graph = helper.make_graph(nodes, "depth", *io, [mean])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "depth.onnx")
    return manifest(str(folder / "depth.onnx"), **{"family": "depth", **keys})


def crowd(model, layout, random, count):
    """Random outputs for one of these models, with that many candidates."""
    outputs = {
        name: np.float32(random.normal(0, 3, shape)) for name, shape in model.outputs.items()
    }
    if model.task.has_boxes:
        corners = np.sort(random.uniform(-0.1, 1.1, (count, 2, 2)), axis=1) * (WIDTH, HEIGHT)
        scores, classes = random.uniform(0.3, 1, count), random.integers(0, 2, count)
        more = random.uniform(-10, 100, (count, FIGURE.size))
        more = random.normal(0, 1, (count, 4)) if model.task.has_instances else more
        outputs["output0"] = table(layout, more, np.c_[corners.reshape(-1, 4), scores, classes])
    return outputs
