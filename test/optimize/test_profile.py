import json

import pytest

from amr_trt.cli.main import main
from amr_trt.engines.layers import fell_back, read_layers
from amr_trt.optimize.profile import summarise, table
from support.models import LEVEL, manifest
from support.networks import chain


def entry(name, kind, takes, gives, **more):
    def tensors(form):
        return [{"Dimensions": [1, 32, 4, 4], "Format/Datatype": form}]

    sides = {"Inputs": tensors(takes), "Outputs": tensors(gives)}
    return {"Name": name, "LayerType": kind, **sides, **more}


def convolution(name, takes, gives, count, **more):
    weights = {"ParameterType": "Convolution", "Weights": {"Count": count}}
    return entry(name, "CaskConvolution", takes, gives, **weights, **more)


# Formats as TensorRT 8.6 words them, and as 10 does.
INT8 = "Thirty-two wide channel vectorized row major Int8 format"
LAYERS = [
    entry("in_q", "Reformat", "Row major linear FP32", INT8),
    convolution("a + PWN(PWN(b), c)", INT8, "Channel major FP16 format where channel % 8 == 0", 30),
    convolution("myl_0", "Half", "Float", 10, Metadata="[ONNX Layer: d]\x1e[ONNX Layer: e]"),
    entry("{ForeignNode[f...g]}", "DLA", "Half", "Half", Beta="INF"),
]
INSPECTED = json.dumps({"Layers": LAYERS}).replace('"INF"', "inf").replace("\\u001e", "\x1e")


def test_precision_fusion_reformats_and_time_by_layer():
    runs = [[("in_q", 1.0), ("myl_0", ms), ("extra", 0.5)] for ms in (2.0, 90.0, 3.0)]
    report = summarise(read_layers(INSPECTED), runs)
    assert [(r["precision"], r["ms"]) for r in report["layers"]] == [
        *(("fp32", 1), ("int8", 0), ("fp16", 3), ("fp16", 0), ("", 0.5))
    ]
    assert report["totals"]["int8"] == {"layers": 1, "ms": 0, "multiply_adds": 480}
    text = table({**report, "engine_ms": 4.0})
    for words in ("fused: a + b + c", "fused: d + e", "fp32>int8   reformat: in_q", "75.0% of"):
        assert words in text


def test_a_plan_without_details_claims_no_precision():
    layers = read_layers('{"Layers": ["a + b", "Reformatting CopyNode for Input Tensor 0 to a"]}')
    assert set(summarise(layers, [[]])["totals"]) == {"unknown", "reformat"}


def test_the_layers_that_fell_back_from_a_dla():
    assert fell_back(read_layers(INSPECTED)) == ["a + PWN(PWN(b), c)", "myl_0"]


@pytest.fixture
def profiled(tmp_path, monkeypatch, capsys):
    def run(model, *flags):
        flags = ["--model", manifest(model), "--optimization-level", str(LEVEL), "--json", *flags]
        assert main(["profile", *flags]) == 0
        report = json.loads(capsys.readouterr().out)
        with capsys.disabled():
            print(table(report))
        return report

    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path))
    return run


def row_of(report, node):
    (row,) = (r for r in report["layers"] if node in r["nodes"] and r["multiply_adds"])
    return row


@pytest.mark.gpu
def test_the_inspector_confirms_int8(tmp_path, profiled):
    report = profiled(chain(tmp_path, int8=True))
    row = row_of(report, "plain0")
    assert row["precision"] == "int8" and "plain0_relu" in row["nodes"] and row["ms"] > 0
    assert row["multiply_adds"] == 64 * 64 * 32 * 32 * 9 and report["engine_ms"] > 0
    assert report["totals"]["int8"]["multiply_adds"] == 2 * row["multiply_adds"]  # Not the stem.


@pytest.mark.gpu
def test_named_layers_stay_in_fp32(tmp_path, profiled):
    report = profiled(chain(tmp_path, 128, 128, plain=3), "--fp32-layers", "plain2*")
    assert [row_of(report, name)["precision"] for name in ("plain1", "plain2")] == ["fp16", "fp32"]
    assert report["totals"]["reformat"]["layers"] > 0
