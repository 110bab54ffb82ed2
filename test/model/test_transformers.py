"""Detectors after DETR, which are told apart by their graphs, and outputs that are no boxes."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import amr_trt
from amr_trt.core.errors import UserError
from amr_trt.engines.half import to_half
from amr_trt.engines.source import norm_nodes
from amr_trt.model.families import IMAGENET
from amr_trt.model.load import load_model
from support.models import constant_model, manifest
from support.networks import Network

LOGITS = {"logits": (1, 30, 7), "pred_boxes": (1, 30, 4)}


def export(folder, outputs, stem_px=3, samples=False):
    nodes = [helper.make_node("GridSample", ["images", "images"], ["sampled"])] * samples
    nodes += [helper.make_node("Conv", ["images", "stem"], ["cells"])]
    nodes += [helper.make_node("Neg", ["zero"], ["end"])]
    stem = onnx.numpy_helper.from_array(np.ones((1, 3, stem_px, stem_px), "f4"), "stem")
    values = {name: np.zeros(shape) for name, shape in outputs.items()}
    return constant_model(folder / "model.onnx", values, (1, 3, 64, 96), nodes, [stem])


@pytest.mark.parametrize("backend", ["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def test_deim_runs_with_no_manifest(shared, pictures, backend, caplog):
    path = shared / "models/deimv2_atto.onnx"
    with amr_trt.load(path, backend=backend, score=0.5, optimization_level=0) as model:
        found = [label for picture in pictures.values() for label in model(picture).labels]
    assert len(found) > 25 and "person" in found
    assert "FP32" not in caplog.text and len(norm_nodes(onnx.load(path))) == 9 * 4


def test_deim_on_a_vision_transformer_gets_its_own_preprocessing(shared, tmp_path, caplog):
    graph = onnx.load(shared / "models/deimv2_atto.onnx")
    graph.graph.node.insert(0, helper.make_node("Conv", ["images", "patches"], ["tokens"]))
    patches = np.ones((1, 3, 16, 16), "f4")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(patches, "patches"))
    onnx.save(graph, path := str(tmp_path / "deim.onnx"))
    assert load_model(path).picture.preprocess == IMAGENET
    load_model(manifest(path, family="rtdetr"))
    assert "looks like one of deim_vit" in caplog.text


@pytest.mark.parametrize(("stem_px", "family"), [(3, "rtdetr"), (16, "rfdetr")])
def test_logits_go_by_the_backbone(tmp_path, stem_px, family):
    assert load_model(export(tmp_path, LOGITS, stem_px, samples=True)).family == family


def test_queries_are_counted_where_shapes_cannot_be_inferred(tmp_path):
    net = Network()
    net.add("TopK", "best", "images", np.int64([30]))
    net.nodes[0].output.append("places")
    for name, columns in (("dets", 4), ("labels", 91)):
        net.add("Compress", name, np.zeros((1, 30, columns), "f4"), np.ones(30, bool), axis=1)
    graph = onnx.load(path := net.save(tmp_path / "rf.onnx", ("n", 3, 64, 64), ()))
    del graph.graph.output[:]
    for name, columns in (("dets", 4), ("labels", 91)):
        shape = ("n", "queries", columns)
        graph.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    onnx.save(graph, path)
    model = load_model(path)
    assert (model.family, model.outputs["dets"], model.labels[1]) == (
        "rfdetr",
        (1, 30, 4),
        "person",
    )


@pytest.mark.parametrize(("stem_px", "samples"), [(7, True), (16, False)])
def test_deformable_detr_and_yolos_are_not_guessed(tmp_path, stem_px, samples):
    with pytest.raises(UserError, match="Say which it is"):
        load_model(export(tmp_path, LOGITS, stem_px, samples))


@pytest.mark.parametrize(
    ("shape", "hint"),
    [
        ((1, 32, 48), "`family: depth`"),
        ((1, 1, 64, 96), "`family: depth`"),
        ((1, 5, 64, 96), "with `family: segmentation`"),
        ((1, 1000), "classifier"),
        ((1, 197, 384), "Export it as one of those"),
        ((1, 50, 6), "Export it as one of those"),
    ],
)
def test_what_is_no_detector_is_named_and_not_steered_to_one(tmp_path, shape, hint):
    path = export(tmp_path, {"odd": shape})
    with pytest.raises(UserError, match=f"No family fits.*`odd` 1x{shape[1]}.*{hint}"):
        load_model(path)
    if "family" in hint:
        with pytest.raises(UserError, match=f"does not fit.*{hint}"):
            load_model(manifest(path, family="rtdetr"))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("square", [("Pow", np.float32(2)), ("Mul", "images")])
def test_a_norm_that_is_spelt_out_survives_fp16(tmp_path, square):
    net = Network()
    mean = net.add("ReduceMean", "mean", net.add(square[0], "square", "images", square[1]))
    root = net.add("Sqrt", "root", net.add("Add", "safe", mean, np.float32(1e-6)))
    net.add("Div", "output", "images", root)
    path = net.save(tmp_path / "norm.onnx", (2,), (2,))
    for kept, expected in ((norm_nodes, 1), (lambda _: (), 0)):
        to_half(model := onnx.load(path), kept(model))
        (found,) = ReferenceEvaluator(model).run(None, {"images": np.float32([300, 300])})
        assert found.tolist() == [expected] * 2


def test_an_export_in_fp16_is_read_as_one_in_fp32(yolox, pictures, tmp_path):
    to_half(half := onnx.load(yolox))
    first, *middle, last = half.graph.node
    for end, name in (
        (half.graph.input[0], first.output[0]),
        (half.graph.output[0], last.input[0]),
    ):
        end.name, end.type.tensor_type.elem_type = name, TensorProto.FLOAT16
    del half.graph.node[len(middle) + 1], half.graph.node[0]
    onnx.save(half, path := str(tmp_path / "half.onnx"))
    weights = onnx.load_from_string(load_model(path).read_graph()).graph.initializer
    assert TensorProto.FLOAT16 not in {tensor.data_type for tensor in weights}
    with amr_trt.load(path, backend="cpu") as ours, amr_trt.load(yolox, backend="cpu") as full:
        found, expected = (model(next(iter(pictures.values()))) for model in (ours, full))
    assert found.labels[0] == expected.labels[0]
    assert np.allclose(found.boxes[:3], expected.boxes[:3], atol=2)
