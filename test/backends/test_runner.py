"""What only the TensorRT back end does."""

import json
import logging
from contextlib import closing

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from amr_trt.bench.suite import overlaps
from amr_trt.cli.main import main
from amr_trt.model.load import load_model
from amr_trt.pipeline.backends import open_backend
from amr_trt.pipeline.serial import SerialPipeline
from support.models import LEVEL, tiny_yolox
from support.pipelines import config, detect, frame

pytestmark = pytest.mark.gpu
GREY = np.full((64, 64, 3), 100, np.uint8)


def test_a_plan_that_tensorrt_refuses_is_rebuilt(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path))
    caplog.set_level(logging.INFO, "amr_trt")
    model = tiny_yolox(tmp_path)
    with closing(open_backend(config(model, "tensorrt"))) as gpu:
        cached = gpu.plan(load_model(model), "fp16")
    cached._save(b"whole, but no plan" * 100)
    assert main(["build", "--model", model, "--optimization-level", str(LEVEL), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["plan"] == str(cached.path)
    (result,) = detect(config(model, "tensorrt"), [frame(GREY)])
    assert result.detections.rows.tolist() == [pytest.approx([12, 8, 28, 16, 0.72, 1], abs=0.02)]
    assert caplog.text.count("Building") == 1 and "TensorRT refuses" in caplog.text


def test_a_model_that_cannot_be_captured_runs_and_says_so(tmp_path):
    # A shape that depends on the data makes TensorRT wait for the GPU in mid-run.
    nodes = [
        helper.make_node("NonZero", ["images"], ["places"]),
        helper.make_node("Cast", ["places"], ["numbers"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMax", ["numbers"], ["last"], keepdims=0),
        helper.make_node("Sub", ["last", "corner"], ["also_zero"]),
    ]
    corner = numpy_helper.from_array(np.float32([63]), "corner")
    model = tiny_yolox(tmp_path, extra_nodes=nodes, extra_weights=[corner])
    with SerialPipeline(config(model, "tensorrt")) as pipeline:
        results = list(pipeline.process([frame(GREY)] * 5))
        assert "plain enqueue" in pipeline.lanes[""].runner.notes[0]
    expected = [pytest.approx([12, 8, 28, 16, 0.72, 1], abs=0.02)]
    assert [result.detections.rows.tolist() for result in results] == [expected] * 5


def test_stages_of_one_frame_are_ordered_and_those_of_two_overlap(yolox, pictures):
    with SerialPipeline(config(yolox, "tensorrt")) as pipeline:
        runner, frames = pipeline.lanes[""].runner, [frame(p) for p in pictures.values()] * 5
        runner.depth = 2
        with pipeline.lanes[""].variant.stopwatch.timeline(len(frames)) as spans:
            list(pipeline.process(frames))
    assert len(spans) == 3 * len(frames)
    for first, second, third in zip(spans[::3], spans[1::3], spans[2::3], strict=True):
        assert first.end_ms <= second.start_ms < second.end_ms <= third.start_ms
    assert overlaps(spans)


def test_users_own_kernel_writes_the_result(yolox, pictures):
    import pycuda.driver as cuda

    rows = np.zeros((300, 6), np.float32)
    rows[5] = 1, 2, 3, 4, 0.5, 7

    class Own:
        def enqueue(self, slot, stream):
            cuda.memcpy_htod_async(slot.detections_address, rows, stream)

    frames = [frame(picture) for picture in pictures.values()]
    results = detect(config(yolox, "tensorrt"), frames, {"postprocess": Own()})
    assert [result.detections.rows.tolist() for result in results] == [[rows[5].tolist()]] * 12
