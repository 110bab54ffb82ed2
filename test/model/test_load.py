import json
import logging
import os
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

from amr_trt.core.errors import UserError
from amr_trt.model.description import EngineFacts
from amr_trt.model.labels import COCO80, COCO91
from amr_trt.model.load import load_model
from support.models import constant_model, manifest, tiny_detr, tiny_yolox


def test_labels_are_cocos_own(shared):
    categories = json.loads((shared / "coco/instances.json").read_text())["categories"]
    assert all(COCO91[category["id"]] == category["name"] for category in categories)
    assert list(COCO80) == [c["name"] for c in sorted(categories, key=lambda c: c["id"])]


def test_a_bare_file_logs_what_was_assumed(yolox, caplog):
    with caplog.at_level(logging.INFO, "amr_trt"):
        model = load_model(yolox)
    assert (model.family, model.picture.size, model.labels) == ("yolox", (416, 416), COCO80)
    assert "coco80" in caplog.text and "yolox family" in caplog.text and "bgr" in caplog.text
    assert model.graph_sha256 == model.sha256  # Or every cached plan would be rebuilt.


def test_detr_is_found_only_where_it_is_certain(tmp_path):
    assert load_model(tiny_detr(tmp_path)).family == "detr"
    other = tiny_detr(tmp_path, classes=79)
    with pytest.raises(UserError, match="other families share"):
        load_model(other)
    assert load_model(manifest(other, family="detr")).task.head.classes == 79


def test_a_manifest_sets_labels_preprocessing_and_dynamic_axes(tmp_path):
    dynamic = tiny_yolox(tmp_path, input_shape=("n", 3, "h", "w"))
    with pytest.raises(UserError, match="`input_size`"):
        load_model(dynamic)
    keys = {"input_size": {"width": 64, "height": 64}, "preprocess": {"channels": "rgb"}}
    model = load_model(manifest(dynamic, source="tiny.onnx", labels=["a", "b", "c"], **keys))
    assert model.tensors["images"] == (1, 3, 64, 64) and model.labels == ("a", "b", "c")
    assert (model.picture.preprocess.channels, model.picture.preprocess.resize) == (
        "rgb",
        "letterbox",
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"famly": "yolox"}, "unknown key `famly`. Did you mean `family`"),
        ({"preprocess": {"chanels": "rgb"}}, "`preprocess.chanels`. Did you mean `channels`"),
        ({"family": "yolo"}, "`family` is 'yolo'.*Did you mean `yolox`"),
        ({"family": "detr"}, "`family` does not fit.*`output` 1x84x8"),
        ({"sha256": None}, "`sha256` is missing"),
        ({"sha256": "a" * 64}, "`sha256` is aaaa"),
        ({"source": "gone.onnx"}, "`source`: Cannot read"),
        ({"source": "ftp://host/model.onnx"}, "expected a file, an https:// address, or hf://"),
        ({"version": 2}, "Upgrade amr_trt"),
        ({"labels": ["a"]}, "`labels` has 1 names, but the model has 3"),
        ({"labels": ["a", True, "c"]}, "`labels`, an item, is True"),
        ({"preprocess": {"std": [1, 0, 1]}}, "`preprocess.std`"),
        ({"preprocess": {"mean": [1, 2]}}, "`preprocess.mean` has 2"),
        ({"preprocess": {"scale": float("nan")}}, "`preprocess.scale`"),
    ],
)
def test_a_bad_manifest_names_the_file_and_the_key(tmp_path, keys, message):
    path = manifest(tiny_yolox(tmp_path), **keys)
    with pytest.raises(UserError, match=message) as error:
        load_model(path)
    assert path in str(error.value)


def test_numbers_are_read_as_people_write_them(tmp_path):
    path = Path(manifest(tiny_yolox(tmp_path)))
    path.write_text(path.read_text() + "preprocess: {scale: 1e-2, pad: 0114}\n")
    preprocess = load_model(str(path)).picture.preprocess
    assert (preprocess.scale, preprocess.pad) == (0.01, 114)


def test_a_repeated_key_is_refused(tmp_path):
    path = Path(manifest(tiny_yolox(tmp_path)))
    path.write_text(path.read_text() + "family: detr\n")
    with pytest.raises(UserError, match="`family` appears twice"):
        load_model(str(path))


def test_files_that_are_no_detector(tmp_path):
    with pytest.raises(UserError, match="Did you mean `detr-resnet-50`"):
        load_model("detr-resnet50")
    with pytest.raises(UserError, match=r"No family fits.*`classes` 1x1000"):
        load_model(constant_model(tmp_path / "other.onnx", {"classes": np.zeros((1, 1000))}))
    with pytest.raises(UserError, match="batch size of 4"):
        load_model(tiny_yolox(tmp_path, input_shape=(4, 3, 64, 64)))
    cut = tiny_yolox(tmp_path)
    os.truncate(cut, 500)
    with pytest.raises(UserError, match="not a readable ONNX"):
        load_model(cut)
    os.truncate(cut, 2**31)
    with pytest.raises(UserError, match="2 GiB"):
        load_model(cut)


def test_a_file_that_changes_after_loading_is_not_run(tmp_path):
    model = load_model(tiny_yolox(tmp_path))
    tiny_yolox(tmp_path, classes=4)
    with pytest.raises(UserError, match="changed"):
        model.read_graph()


def test_accuracy_is_kept_and_quantizing_is_seen(tmp_path):
    model = load_model(manifest(tiny_yolox(tmp_path), accuracy={"map": {"int8": 26.9}}))
    assert model.accuracy == {"map": {"int8": 26.9}} and not model.quantized
    nodes = [
        helper.make_node("QuantizeLinear", ["zero", "limit", "point"], ["whole_zero"]),
        helper.make_node("DequantizeLinear", ["whole_zero", "limit", "point"], ["zero_again"]),
    ]
    point = numpy_helper.from_array(np.int8([0]), "point")
    assert load_model(tiny_yolox(tmp_path, extra_nodes=nodes, extra_weights=[point])).quantized


def test_an_engine_is_hashed_before_it_is_opened(tmp_path):
    engine, opened = tmp_path / "mine.engine", []
    engine.write_bytes(b"a plan")

    def inspect(path, *_):
        opened.append(path)
        return EngineFacts("images", (64, 64), {"output0": (1, 6, 84)}, {"names": '["a", "b"]'})

    with pytest.raises(UserError, match="`sha256` is aaaa"):
        load_model(manifest(str(engine), sha256="a" * 64), inspect)
    assert not opened
    with pytest.raises(UserError, match="takes 64x64"):
        load_model(path := manifest(str(engine), input_size={"width": 32, "height": 64}), inspect)
    with pytest.raises(UserError, match="takes 64x64"):  # The bare file is read through it too.
        load_model(str(engine), inspect)
    os.remove(path)
    model = load_model(str(engine), inspect)
    assert (model.family, model.labels, model.engine_path) == ("yolov8", ("a", "b"), engine)
    assert model.graph_sha256 == model.sha256
    for needs_a_graph in (model.read_graph, lambda: load_model(str(engine))):
        with pytest.raises(UserError, match="ONNX file is needed"):
            needs_a_graph()
