"""Exports as other tools write them: grey, narrow types, quantized, or with weights apart."""

from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from amr_trt.backends.cpu.backend import open_session
from amr_trt.core.errors import UserError
from amr_trt.core.files import sha256_of
from amr_trt.core.geometry import place
from amr_trt.core.image import Image
from amr_trt.model.load import load_model
from support.models import manifest, tiny_yolox

node, FLOAT, SIDE = helper.make_node, TensorProto.FLOAT, 16
PICTURE = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
PLANE, PLANES = (1, 1, SIDE, SIDE), (1, 3, SIDE, SIDE)


def export(folder, nodes, given=(FLOAT, PLANES), gives=(FLOAT, PLANES), **weights):
    graph = helper.make_graph(
        nodes,
        "export",
        [helper.make_tensor_value_info("images", *given)],
        [helper.make_tensor_value_info("out", *gives)],
        [numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "export.onnx")
    return str(folder / "export.onnx")


def load(path, **keys):
    return load_model(manifest(path, family="segmentation", heads={"out": list("abc")}, **keys))


def run(model, graph=None):
    pixels, size = np.zeros(model.tensors["images"], np.float32), model.picture.size
    model.input.fill(Image.from_array(PICTURE), place(size, size, "stretch"), pixels)
    if graph is None:
        onnx.checker.check_model(graph := model.read_graph(), full_check=True)
    return open_session(model.name, graph).run(["out"], {"images": pixels})[0]


def types_in(model):
    graph = onnx.shape_inference.infer_shapes(model.read_graph()).graph
    known = {tensor.type.tensor_type.elem_type for tensor in (*graph.value_info, *graph.output)}
    return known | {tensor.data_type for tensor in graph.initializer}


@pytest.mark.parametrize("kind", [FLOAT, TensorProto.FLOAT16])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_a_grey_model_sees_what_opencv_calls_grey(tmp_path, channels, kind):
    path = export(tmp_path, [node("Neg", ["images"], ["out"])], (kind, PLANE), (kind, PLANE))
    model = load(path, preprocess={"channels": channels, "scale": 1, "mean": 100, "std": [2]})
    grey = cv2.cvtColor(PICTURE, cv2.COLOR_BGR2GRAY)
    assert np.abs(-run(model)[0, 0] * 2 + 100 - grey).max() < 0.6


def test_a_grey_model_takes_no_three_means_and_any_size(tmp_path):
    path = tiny_yolox(tmp_path, input_shape=("n", 1, "h", "w"))
    size = {"width": 64, "height": 64}
    assert load_model(manifest(path, input_size=size)).tensors["images"] == (1, 3, 64, 64)
    with pytest.raises(UserError, match="one grey channel"):
        load_model(manifest(path, input_size=size, preprocess={"mean": [1, 2, 3]}))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "i8", "f2", "?"])
def test_a_class_map_of_any_type_is_read_in_types_that_tensorrt_has(tmp_path, dtype):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        node("ArgMax", ["images"], ["best"], axis=1),
        node("Cast", ["best"], ["narrow"], to=kind),
        node("Reshape", ["narrow", "shape"], ["out"]),
    ]
    model = load(export(tmp_path, nodes, gives=(kind, PLANE[1:]), shape=np.int64(PLANE[1:])))
    assert (run(model)[0] == PICTURE[..., ::-1].argmax(axis=2).astype(dtype)).all()
    built = {FLOAT, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL}
    assert types_in(model) <= built


def test_a_class_map_that_is_looked_up(tmp_path):
    nodes = [node("ArgMax", ["images"], ["best"], axis=1), node("Gather", ["ids", "best"], ["out"])]
    ids = np.uint8([2, 0, 1])
    model = load(export(tmp_path, nodes, gives=(TensorProto.UINT8, PLANE), ids=ids))
    assert (run(model)[0, 0] == ids[PICTURE[..., ::-1].argmax(axis=2)]).all()
    assert TensorProto.UINT8 not in types_in(model)


def convolution(folder):
    random = np.random.default_rng(1)
    weights = {"w": random.normal(size=(3, 3, 1, 1)), "b": random.normal(size=3)}
    nodes = [node("Conv", ["images", "w", "b"], ["out"])]
    return export(folder, nodes, **{name: np.float32(v) for name, v in weights.items()})


def quantized(folder, **options):
    class Frames:
        feeds = iter([{"images": np.random.default_rng(2).random(PLANES, np.float32)}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(convolution(folder), folder / "int8.onnx", Frames(), **options)
    return str(folder / "int8.onnx")


SYMMETRIC = {"extra_options": {"ActivationSymmetric": True}}


@pytest.mark.parametrize("per_channel", [False, True])
def test_int32_biases_become_the_same_floats(tmp_path, per_channel):
    path = quantized(tmp_path, per_channel=per_channel, **SYMMETRIC)
    assert TensorProto.INT32 in {tensor.data_type for tensor in onnx.load(path).graph.initializer}
    model = load(path)
    assert model.quantized and TensorProto.INT32 not in types_in(model)
    assert (run(model) == run(model, Path(path).read_bytes())).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "zero point other than 0"),
        ({"activation_type": quantization.QuantType.QUInt8}, "UINT8|zero point other"),
        ({"activation_type": quantization.QuantType.QInt16, **SYMMETRIC}, "INT16"),
        ({"quant_format": quantization.QuantFormat.QOperator, **SYMMETRIC}, "QLinearConv"),
    ],
)
def test_what_tensorrt_cannot_build_is_refused_with_the_cause(tmp_path, options, cause):
    with pytest.raises(UserError, match=f"TensorRT cannot build: .*({cause}).*amr-trt quantize"):
        load(quantized(tmp_path, **options))


def test_dynamic_quantizing_is_refused(tmp_path):
    quantization.quantize_dynamic(convolution(tmp_path), tmp_path / "int8.onnx")
    with pytest.raises(UserError, match="DynamicQuantizeLinear"):
        load(str(tmp_path / "int8.onnx"))


@pytest.mark.parametrize(("point", "cause"), [(["point"], "zero point other"), ([], "UINT8")])
def test_a_zero_point_is_found_however_it_is_written(tmp_path, point, cause):
    nodes = [
        node("Constant", [], ["three"], value=numpy_helper.from_array(np.array(3))),
        node("Cast", ["three"], ["narrow"], to=TensorProto.INT8),
        node("Identity", ["narrow"], ["point"]),
        node("QuantizeLinear", ["images", "step", *point], ["whole"]),
        node("DequantizeLinear", ["whole", "step", *point], ["out"]),
    ]
    with pytest.raises(UserError, match=cause):
        load(export(tmp_path, nodes, step=np.float32(0.1)))


@pytest.mark.parametrize("one_file", [True, False])
def test_the_hash_covers_weights_in_other_files(tmp_path, one_file):
    whole = load(path := convolution(tmp_path))
    assert whole.sha256 == whole.file_sha256 == whole.graph_sha256
    options = {"all_tensors_to_one_file": one_file, "size_threshold": 0, "location": "w"}
    onnx.save(onnx.load(path), path, save_as_external_data=True, **options)
    before, files = load(path), ["w"] if one_file else ["b", "w"]
    assert (run(before) == run(before, onnx.load(path).SerializeToString())).all()
    assert before.size_bytes == Path(path).stat().st_size + 48
    pinned = {name: sha256_of(tmp_path / name) for name in files}
    assert load(path, weights_sha256=pinned).sha256 == before.sha256

    (tmp_path / "w").write_bytes(bytes((tmp_path / "w").stat().st_size))
    after = load(path)
    assert after.file_sha256 == before.file_sha256
    assert after.sha256 != before.sha256 and after.graph_sha256 != before.graph_sha256
    with pytest.raises(UserError, match="changed while it was loading"):
        before.read_graph()
    with pytest.raises(UserError, match="`weights_sha256` does not fit"):
        load(path, weights_sha256=pinned)
    (tmp_path / "w").unlink()
    with pytest.raises(UserError, match="files that hold its weights"):
        load(path)
