"""Real NVRTC and a real TensorRT builder, neither of which needs a GPU."""

import importlib.util
from contextlib import suppress
from pathlib import Path

import onnx
import psutil
import pytest
from onnx import TensorProto, helper

import amr_trt
from amr_trt.backends.cuda.presence import has_gpu
from amr_trt.core.errors import UserError
from amr_trt.engines.builder import build_recipe
from amr_trt.engines.own import refusal
from amr_trt.engines.recipe import Recipe
from amr_trt.model.load import load_model
from amr_trt.scene.depth_kernels import depth_source
from amr_trt.scene.floor_kernels import FLOOR_SOURCE
from amr_trt.scene.sweeps.kernels import SWEEP_SOURCE
from support.models import brightest_channel, build_plan, kernel_sources, tiny_detr, tiny_yolox
from support.networks import any_size, chain
from support.owl import tiny_owl
from support.tasks import depth_model, figures_model, shapes_model

needs_rtx = pytest.mark.skipif(
    has_gpu() or not importlib.util.find_spec("tensorrt_rtx"),
    reason="needs tensorrt-rtx and no GPU; the GPU tests cover TensorRT itself",
)


def test_every_kernel_compiles_for_orin(tmp_path):
    compiler = pytest.importorskip("amr_trt.backends.cuda.compiler", reason="needs cuda-bindings")
    from amr_trt.backends.cuda.huffman import JPEG_KERNELS

    sources = [depth_source(), SWEEP_SOURCE, FLOOR_SOURCE, JPEG_KERNELS]
    for make in (tiny_yolox, tiny_detr, brightest_channel, tiny_owl):
        sources += kernel_sources(load_model(make(tmp_path)))
    for make in (shapes_model, figures_model, depth_model):
        sources += kernel_sources(load_model(make(tmp_path)))[1:]
    for source in sources:
        cubin = compiler.compile_cubin(source, "sm_87")
        assert cubin.startswith(b"\x7fELF") and b"sm_87" in cubin
    compiled = {source.file for source in sources}
    assert compiled == set(Path(amr_trt.__file__).parent.rglob("*.cu"))


@needs_rtx
def test_a_real_plan_builds_and_fp16_makes_it_smaller(yolox):
    graph = load_model(yolox).read_graph()
    half, full = (build_plan("yolox", graph, precision, 3) for precision in ("fp16", "fp32"))
    assert 1e6 < len(half) < 0.8 * len(full)


@pytest.mark.slow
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


def built(path, **settings):
    return build_recipe("small", onnx.load(path).SerializeToString(), Recipe(**settings), "a GPU")


@needs_rtx
def test_int8_and_fp32_layers_show_in_the_size_of_a_plan(tmp_path):
    int8 = len(built(chain(tmp_path, channels=256, int8=True)))
    model = chain(tmp_path, channels=256)
    assert 1.2 * int8 < len(built(model)) < len(built(model, fp32_layers=("plain*",))) / 1.2


@needs_rtx
def test_the_other_settings_build(tmp_path):
    settings = {"workspace_mib": 64, "aux_streams": 0, "layer_details": True}
    assert built(chain(tmp_path, pruned=True), sparsity="require", strongly_typed=True, **settings)
    plan = built(any_size(tmp_path), shapes=("1x3x32x32", "1x3x64x64", "2x3x128x128"))
    version = ".".join(importlib.import_module("tensorrt_rtx").__version__.split(".")[:3])
    assert f"by TensorRT {version}, and" in str(refusal(tmp_path, plan, "tensorrt 10.3.0", ""))


@needs_rtx
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dla_core": 0}, "finds no DLA cores"),
        ({"build_route": "-fuse=off"}, "-fuse, which tensorrt_rtx .* does not offer"),
        ({"sparsity": "require"}, "no layer's weights are pruned"),
        ({"fp32_layers": ("plian0",)}, "Did you mean `plain0`"),
        ({"plugins": (__file__,)}, "does not load"),
    ],
)
def test_a_setting_that_cannot_be_met_is_an_error(tmp_path, settings, message):
    with pytest.raises(UserError, match=f"^`.*{message}"):
        built(chain(tmp_path), **settings)


def test_gpus_are_recognised(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not has_gpu(tmp_path)
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nv_tegra_release").touch()
    assert has_gpu(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not has_gpu(tmp_path)


@pytest.mark.parametrize(
    "_", [pytest.param("rtx", marks=needs_rtx), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_build_stands_still_while_the_board_is_hot(tmp_path, _):
    states = []

    def is_hot():
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):  # It has ended, or is ending.
                if "amr_trt.core.child" in child.cmdline():
                    states.append(child.status())
        return states.count(psutil.STATUS_STOPPED) < 3

    graph = load_model(tiny_yolox(tmp_path)).read_graph()
    assert build_recipe("tiny", graph, Recipe(optimization_level=0), is_hot=is_hot)
    assert states.count(psutil.STATUS_STOPPED) == 3


@needs_rtx
def test_a_dla_is_refused_with_its_cause():
    from amr_trt.engines.versions import dla_obstacle

    assert not any(map(dla_obstacle, ("8.6.2", "10.3.0", "10.7.0.23", "11.4.1")))
    assert all("no DLA support" in dla_obstacle(v) for v in ("10.8.0", "10.16.1.11", "11.4.0"))
    assert all("no Q/DQ" in dla_obstacle(v, quantized=True) for v in ("8.6.2", "10.3.0"))
    assert not dla_obstacle("11.4.1", quantized=True)
