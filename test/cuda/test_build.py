"""Real NVRTC and a real TensorRT builder, neither of which needs a GPU."""

import importlib.util

import pytest
from onnx import TensorProto, helper

from amr_trt.cuda.blocks import declarations
from amr_trt.cuda.builder import build_plan
from amr_trt.cuda.presence import has_gpu
from amr_trt.frames.errors import UserError
from amr_trt.model.load import load_model
from support.models import tiny_detr, tiny_yolox

needs_rtx = pytest.mark.skipif(
    has_gpu() or not importlib.util.find_spec("tensorrt_rtx"),
    reason="needs tensorrt-rtx and no GPU; the GPU tests cover TensorRT itself",
)


@pytest.mark.parametrize("make", [tiny_yolox, tiny_detr])
def test_every_kernel_compiles_for_orin(tmp_path, make):
    compiler = pytest.importorskip("amr_trt.cuda.compiler", reason="needs cuda-bindings")
    sources = sorted(compiler.KERNELS.glob("*.cu"))
    assert len(sources) == 2
    for source in sources:
        cubin = compiler.compile_cubin(
            source.name, declarations(load_model(make(tmp_path))), "sm_87"
        )
        assert cubin.startswith(b"\x7fELF") and b"sm_87" in cubin


@needs_rtx
def test_a_real_plan_builds_and_fp16_makes_it_smaller(yolox):
    graph = load_model(yolox).read_graph()
    half, full = (build_plan("yolox", graph, precision, 3) for precision in ("fp16", "fp32"))
    assert 1e6 < len(half) < 0.8 * len(full)


@needs_rtx
def test_the_default_model_builds():
    assert len(build_plan("detr", load_model("detr-resnet-50").read_graph(), "fp16", 0)) > 70e6


@needs_rtx
def test_a_graphs_own_cast_to_float_builds_in_fp16(tmp_path):
    nodes = [
        helper.make_node("Greater", ["peak", "limit"], ["bright"]),
        helper.make_node("Cast", ["bright"], ["flag"], to=TensorProto.FLOAT),
        helper.make_node("Add", ["flag", "zero"], ["sum"]),
    ]
    assert build_plan(
        "tiny", load_model(tiny_yolox(tmp_path, extra_nodes=nodes)).read_graph(), "fp16", 0
    )


@needs_rtx
def test_an_unknown_operator_is_named(tmp_path):
    model = load_model(tiny_yolox(tmp_path, extra_nodes=[helper.make_node("Odd", ["zero"], ["z"])]))
    with pytest.raises(UserError, match=r"cannot build tiny.*Odd"):
        build_plan("tiny", model.read_graph(), "fp32", 0)


def test_gpus_are_recognised(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not has_gpu(tmp_path)
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nv_tegra_release").touch()
    assert has_gpu(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not has_gpu(tmp_path)
