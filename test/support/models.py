"""Tiny ONNX models with the outputs of each family."""

import hashlib
import math
import os
from pathlib import Path

import numpy as np
import onnx
import yaml
from onnx import TensorProto, helper, numpy_helper

from amr_trt.engines.builder import build_recipe
from amr_trt.engines.recipe import Recipe

# Level 2 builds in minutes, where the default can take a quarter of an hour.
LEVEL = int(os.environ.get("AMR_TRT_TEST_LEVEL", 2))


def constant_model(
    path, outputs, input_shape=(1, 3, 64, 64), extra_nodes=(), extra_weights=(), metadata=None
):
    """Gives `outputs` whatever the picture; or NaN, if any input value is 255."""
    weights = [numpy_helper.from_array(np.float32(v), f"{k}_value") for k, v in outputs.items()]
    weights.append(numpy_helper.from_array(np.float32([254.5]), "limit"))
    nodes = [
        helper.make_node("ReduceMax", ["images"], ["peak"], keepdims=0),
        helper.make_node("Sub", ["limit", "peak"], ["room"]),
        helper.make_node("Sqrt", ["room"], ["root"]),
        helper.make_node("Floor", ["root"], ["whole"]),
        helper.make_node("Ceil", ["whole"], ["same"]),
        helper.make_node("Sub", ["whole", "same"], ["zero"]),
        *extra_nodes,
    ]
    zero = nodes[-1].output[0]
    nodes += [helper.make_node("Add", [f"{name}_value", zero], [name]) for name in outputs]
    graph = helper.make_graph(
        nodes,
        "constant",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v.shape) for k, v in outputs.items()],
        [*weights, *extra_weights],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return str(path)


def yolox_output(side=64, classes=3):
    """One box of class 1 and score 0.72: centre (20, 12), 16 wide and 8 high."""
    output = np.zeros((1, sum((side // s) ** 2 for s in (8, 16, 32)), 5 + classes), np.float32)
    output[0, side // 8 + 2, :7] = [0.5, 0.5, math.log(2), 0, 0.9, 0.1, 0.8]
    return output


def tiny_yolox(folder, side=64, classes=3, **options):
    outputs = {"output": yolox_output(side, classes)}
    options.setdefault("input_shape", (1, 3, side, side))
    return constant_model(folder / "tiny.onnx", outputs, **options)


def tiny_detr(folder, queries=100, classes=91):
    outputs = {
        "logits": np.zeros((1, queries, classes + 1)),
        "pred_boxes": np.zeros((1, queries, 4)),
    }
    return constant_model(folder / "tiny_detr.onnx", outputs, (1, 3, 48, 80))


def brightest_channel(folder, size=(96, 64), **keys):
    """A segmenter. `colour` is red, green or blue; `coarse/0` is the same at half the size."""
    width, height = size
    shapes = {"colour": (1, 3, height, width), "coarse/0": (1, 3, height // 2, width // 2)}
    nodes = [
        helper.make_node("Relu", ["images"], ["colour"]),
        helper.make_node("MaxPool", ["images"], ["coarse/0"], kernel_shape=[2, 2], strides=[2, 2]),
    ]
    graph = helper.make_graph(
        nodes,
        "brightest",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, shapes["colour"])],
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v) for k, v in shapes.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "brightest.onnx")
    keys.setdefault("heads", {name: ["red", "green", "blue"] for name in shapes})
    return manifest(str(folder / "brightest.onnx"), **{"family": "segmentation", **keys})


def class_numbers(folder, numbers):
    """A segmenter whose graph has taken the argmax itself."""
    path = constant_model(folder / "numbers.onnx", {"ids": np.array(numbers)})
    return manifest(path, family="segmentation", heads={"ids": ["wall", "floor", "ramp"]})


def manifest(onnx_path, **keys):
    with open(onnx_path, "rb") as file:
        digest = hashlib.sha256(file.read()).hexdigest()
    content = {"version": 1, "source": onnx_path, "sha256": digest, "family": "yolox", **keys}
    path = onnx_path.removesuffix(".onnx") + ".yaml"
    with open(path, "w") as file:
        yaml.safe_dump({key: value for key, value in content.items() if value is not None}, file)
    return path


def build_plan(name, graph, precision, level):
    return build_recipe(name, graph, Recipe(precision=precision, optimization_level=level))


class _NoMemory:
    """Gives kernels the addresses that they ask for, where only their sources are wanted."""

    copies_results = False
    tensor = device = scratch = frame_block = staticmethod(lambda _: 0)
    mapped = staticmethod(lambda size: (np.zeros(size, np.uint8), 0))


def kernel_sources(model):
    """The camera's, and then the task's."""
    sources = (launch.source for launch in model.task.kernels(_NoMemory()).work)
    return [model.picture.kernel_source, *dict.fromkeys(sources)]


def sonar_model(folder, family="SonarFamily", radius_m=0.25):
    """For `toy.py`: each range, less the robot's radius."""
    io = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, (1, 16))]
        for n in ("ranges", "clearances")
    ]
    nodes = [helper.make_node("Sub", ["ranges", "radius"], ["clearances"])]
    radius = numpy_helper.from_array(np.float32([[radius_m]]), "radius")
    graph = helper.make_graph(nodes, "sonar", *io, [radius])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "sonar.onnx")
    return manifest(
        str(folder / "sonar.onnx"), family=f"{Path(__file__).with_name('toy.py')}:{family}"
    )
