"""DETR's graph: its structure and errors on tiny weights, and its answers on the real ones."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import yaml
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from amr_trt.core.errors import UserError
from amr_trt.model.checkpoint import MAX_FILE_BYTES
from amr_trt.model.detr.graph import build_graph
from support.checkout import ROOT

COCO = ROOT.parent / "shared/data/coco"
MANIFEST = yaml.safe_load((ROOT / "models/detr-resnet-50.yaml").read_text())
BACKBONE = "model.backbone.conv_encoder.model"


def tiny_weights(blocks=(1, 2, 1, 1), encoders=1, decoders=2, queries=5, classes=4, width=16):
    rng = np.random.default_rng(0)
    tensors = {"model.query_position_embeddings.weight": rng.normal(size=(queries, width))}

    def layer(name, outputs, *inputs):
        tensors[f"{name}.weight"] = rng.normal(size=(outputs, *inputs)) / np.sqrt(np.prod(inputs))
        tensors[f"{name}.bias"] = rng.normal(size=outputs) / 10

    def conv(name, norm, outputs, inputs, kernel):
        tensors[f"{name}.weight"] = rng.normal(size=(outputs, inputs, kernel, kernel)) / 4
        layer(norm, outputs)
        tensors[f"{norm}.running_mean"] = rng.normal(size=outputs) / 10
        tensors[f"{norm}.running_var"] = rng.uniform(0.5, 2, size=outputs)

    def transformer_layer(name, *attentions):
        for attention in attentions:
            for part in ("q", "k", "v", "out"):
                layer(f"{name}.{attention}.{part}_proj", width, width)
            layer(f"{name}.{attention}_layer_norm", width)
        layer(f"{name}.fc1", 24, width)
        layer(f"{name}.fc2", width, 24)
        layer(f"{name}.final_layer_norm", width)

    conv(f"{BACKBONE}.conv1", f"{BACKBONE}.bn1", 8, 3, 7)
    for stage, count in enumerate(blocks, start=1):
        name = f"{BACKBONE}.layer{stage}"
        conv(f"{name}.0.downsample.0", f"{name}.0.downsample.1", 8, 8, 1)
        for block in range(count):
            for index, shape in enumerate([(4, 8, 1), (4, 4, 3), (8, 4, 1)], start=1):
                conv(f"{name}.{block}.conv{index}", f"{name}.{block}.bn{index}", *shape)
    layer("model.input_projection", width, 8, 1, 1)
    for index in range(encoders):
        transformer_layer(f"model.encoder.layers.{index}", "self_attn")
    for index in range(decoders):
        transformer_layer(f"model.decoder.layers.{index}", "self_attn", "encoder_attn")
    layer("model.decoder.layernorm", width)
    layer("class_labels_classifier", classes, width)
    for index, outputs in enumerate([width, width, 4]):
        layer(f"bbox_predictor.layers.{index}", outputs, width)
    return {name: values.astype(np.float32) for name, values in tensors.items()}


@pytest.fixture
def save(tmp_path):
    def write(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return write


@pytest.fixture(scope="module")
def real_weights():
    repository, commit, name = re.fullmatch(r"hf://(.+)@(\w{40})/(.+)", MANIFEST["source"]).groups()
    return Path(hf_hub_download(repository, name, revision=commit))


def infer(model, pixels):
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(["logits", "pred_boxes"], {"pixel_values": pixels.astype(np.float32)})


def waves(height, width):
    y, x = np.mgrid[:height, :width]
    return np.stack([np.sin(x / 9), np.cos(y / 7), np.sin((x + y) / 23)])[None]


def shapes(values):
    return {v.name: [dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in values}


def iou(a, b):
    shared = np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


@pytest.mark.parametrize(("height", "width"), [(32, 32), (64, 96), (97, 65)])
def test_graph_is_valid_and_static_at_any_size(save, height, width):
    model = build_graph(save(tiny_weights()), height, width)

    onnx.checker.check_model(model, full_check=True)
    assert shapes(model.graph.input) == {"pixel_values": [1, 3, height, width]}
    assert shapes(model.graph.output) == {"logits": [1, 5, 4], "pred_boxes": [1, 5, 4]}
    inner = shapes(onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info)
    assert len(inner) == len(model.graph.node) - 2
    assert all(shape and min(shape) > 0 for shape in inner.values())
    logits, boxes = infer(model, waves(height, width))
    assert np.isfinite(logits).all()
    assert ((boxes >= 0) & (boxes <= 1)).all()


def test_graph_holds_only_what_tensorrt_8_6_reads_and_fp16_bears(save):
    model = build_graph(save(tiny_weights()), 64, 96)

    assert model.ir_version == 8
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 17)]
    assert {node.op_type for node in model.graph.node} == {
        *("Conv", "Relu", "MaxPool", "Add", "MatMul", "Softmax", "Sigmoid"),
        *("LayerNormalization", "Reshape", "Transpose"),
    }
    types = {constant.data_type for constant in model.graph.initializer}
    assert types == {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64}


def test_depths_queries_and_classes_come_from_the_weights(save):
    tensors = tiny_weights(blocks=(2, 1, 11, 1), encoders=3, decoders=4, queries=7, classes=2)
    model = build_graph(save(tensors), 64, 64)

    ops = Counter(node.op_type for node in model.graph.node)
    assert ops["Conv"] == 1 + 3 * 15 + 4 + 1  # Stem, blocks, shortcuts, projection.
    assert ops["Softmax"] == 3 + 2 * 4 - 1  # The decoder's first attention is a constant.
    assert [output.shape for output in infer(model, waves(64, 64))] == [(1, 7, 2), (1, 7, 4)]


def test_the_same_weights_give_the_same_bytes(save):
    path = save(tiny_weights())
    first, second = (build_graph(path, 64, 96).SerializeToString() for _ in range(2))
    assert first == second


def test_transformers_own_resnet_gives_the_same_answers_as_timms(save):
    def renamed(name):
        for pattern, replacement in [
            (r"model\.conv1", "model.embedder.embedder.convolution"),
            (r"model\.bn1", "model.embedder.embedder.normalization"),
            (r"\.layer(\d)", lambda m: f".encoder.stages.{int(m[1]) - 1}.layers"),
            (r"\.conv(\d)", lambda m: f".layer.{int(m[1]) - 1}.convolution"),
            (r"\.bn(\d)", lambda m: f".layer.{int(m[1]) - 1}.normalization"),
            (r"downsample\.0", "shortcut.convolution"),
            (r"downsample\.1", "shortcut.normalization"),
        ]:
            name = re.sub(pattern, replacement, name)
        return name

    tensors = tiny_weights()
    expected = infer(build_graph(save(tensors), 64, 96), waves(64, 96))
    path = save({renamed(name): values for name, values in tensors.items()})
    np.testing.assert_array_equal(infer(build_graph(path, 64, 96), waves(64, 96)), expected)


def test_half_precision_weights_give_a_float32_graph(save):
    halves = {name: values.astype(np.float16) for name, values in tiny_weights().items()}
    singles = {name: values.astype(np.float32) for name, values in halves.items()}
    assert build_graph(save(halves), 64, 96) == build_graph(save(singles), 64, 96)


@pytest.mark.parametrize("size", [(0, 640), (480, -1), (31, 640), (480, 2049), (480.0, 640)])
def test_a_bad_size_is_refused(save, size):
    with pytest.raises(UserError, match=r"`input_size`.* 32 to 2048"):
        build_graph(save(tiny_weights()), *size)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"no weights file at .*absent\.safetensors"):
        build_graph(tmp_path / "absent.safetensors", 64, 64)


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:100], lambda data: data[:-1], lambda _: b"<html></html>"],
    ids=["empty", "cut in the header", "cut in the data", "a web page"],
)
def test_a_damaged_file_is_named(save, damage):
    path = save(tiny_weights())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"model\.safetensors is truncated.*Download it again"):
        build_graph(path, 64, 64)


def test_an_oversized_file_is_refused(save):
    path = save(tiny_weights())
    os.truncate(path, 2 * MAX_FILE_BYTES)
    with pytest.raises(UserError, match="2048 MiB, and the limit is 1024"):
        build_graph(path, 64, 64)


def test_another_models_weights_are_refused(save):
    with pytest.raises(UserError, match=r"no tensor .*DetrForObjectDetection"):
        build_graph(save({"embeddings.weight": np.ones((4, 4), np.float32)}), 64, 64)


@pytest.mark.parametrize(
    "prefix",
    [
        f"{BACKBONE}.layer2.1.bn2.running_var",
        f"{BACKBONE}.layer4",
        "model.encoder.layers",
        "model.decoder.layers.1",
        "class_labels_classifier.bias",
    ],
)
def test_a_missing_tensor_or_layer_is_named(save, prefix):
    tensors = tiny_weights(decoders=3)
    path = save({name: values for name, values in tensors.items() if not name.startswith(prefix)})
    with pytest.raises(UserError, match=f"no tensor.* `{re.escape(prefix)}"):
        build_graph(path, 64, 64)


@pytest.mark.parametrize(
    ("name", "values", "finding"),
    [
        (f"{BACKBONE}.conv1.weight", np.ones((8, 1, 7, 7), np.float32), r"\[any, 3, 7, 7\] was"),
        ("bbox_predictor.layers.2.weight", np.ones((5, 16), np.float32), r"\[4, 16\] was"),
        ("class_labels_classifier.weight", np.ones((0, 16), np.float32), r"shape \[0, 16\]"),
        ("model.input_projection.bias", np.ones((16, 1), np.float32), r"\[16\] was"),
        ("model.input_projection.bias", np.ones(16, np.int8), "as I8"),
        ("model.input_projection.bias", np.full(16, np.nan, np.float32), "NaN"),
        (f"{BACKBONE}.bn1.running_var", np.full(8, -1, np.float32), "negative"),
    ],
)
def test_a_bad_tensor_is_named(save, name, values, finding):
    with pytest.raises(UserError, match=finding) as raised:
        build_graph(save(tiny_weights() | {name: values}), 64, 64)
    assert name in str(raised.value)


def test_a_width_that_does_not_split_into_heads_is_refused(save):
    with pytest.raises(UserError, match=r"12 wide.*8 heads"):
        build_graph(save(tiny_weights(width=12)), 64, 64)


@pytest.mark.parametrize(("key", "value"), [("dilation", True), ("encoder_attention_heads", 4)])
def test_a_variant_that_only_its_config_shows_is_refused(save, key, value):
    path = save(tiny_weights())
    path.with_name("config.json").write_text(json.dumps({"model_type": "detr", key: value}))
    with pytest.raises(UserError, match=f"`{key}`.*Export this model to ONNX"):
        build_graph(path, 64, 64)


@pytest.mark.parametrize(
    "text", ['{"model_type": "detr", "dilation": false}', '{"dilation": 3}', "[]", "not JSON"]
)
def test_an_ordinary_or_unrelated_config_is_no_obstacle(save, text):
    path = save(tiny_weights())
    expected = build_graph(path, 64, 64)
    path.with_name("config.json").write_text(text)
    assert build_graph(path, 64, 64) == expected


def test_real_weights_give_the_answers_of_transformers(real_weights):
    logits, boxes = infer(build_graph(real_weights, 150, 203), waves(150, 203))

    # From transformers 5.27's DetrForObjectDetection, on the same tensor.
    expected_logits = [
        [-1.7023, -4.45, 6.4788],
        [-1.8401, -4.9062, 6.6388],
        [-1.7463, -5.9447, 6.6282],
    ]
    expected_boxes = [
        [0.06845, 0.45964, 0.1387, 0.88924],
        [0.24681, 0.07503, 0.47669, 0.15056],
        [0.61887, 0.10838, 0.69695, 0.21722],
    ]
    assert logits.shape == (1, 100, 92)
    np.testing.assert_allclose(logits[0, [0, 50, 99]][:, [1, 44, 91]], expected_logits, atol=2e-3)
    np.testing.assert_allclose(boxes[0, [0, 50, 99]], expected_boxes, atol=2e-4)


def test_the_default_model_finds_the_labelled_objects_and_no_others(real_weights):
    if not COCO.is_dir() and not os.environ.get("CI"):
        pytest.skip(f"the COCO sample is not at {COCO}")
    image_id = 47571  # Two people and a horse.
    annotations = json.loads((COCO / "instances.json").read_text())["annotations"]
    truths = [truth for truth in annotations if truth["image_id"] == image_id]
    bgr = cv2.imread(str(COCO / f"images/{image_id:012}.jpg"))
    size, recipe = MANIFEST["input_size"], MANIFEST["preprocess"]
    assert (recipe["resize"], recipe["channels"]) == ("stretch", "rgb")
    rgb = cv2.resize(bgr, (size["width"], size["height"]))[..., ::-1]
    pixels = ((rgb * recipe["scale"] - recipe["mean"]) / recipe["std"]).transpose(2, 0, 1)[None]

    (logits,), (boxes,) = infer(build_graph(real_weights, size["height"], size["width"]), pixels)

    scores = (np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True))[:, :-1]
    sure = scores.max(axis=1) > 0.9
    classes = scores[sure].argmax(axis=1)
    centres, sides = boxes[sure, :2], boxes[sure, 2:]
    boxes_image = np.hstack([centres - sides / 2, centres + sides / 2]) * (bgr.shape[1::-1] * 2)
    assert sorted(classes) == sorted(truth["category_id"] for truth in truths) == [1, 1, 19]
    for truth in truths:
        x, y, width, height = truth["bbox"]
        box_truth = np.array([x, y, x + width, y + height])
        assert (
            max(iou(box, box_truth) for box in boxes_image[classes == truth["category_id"]]) > 0.75
        )
