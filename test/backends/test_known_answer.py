"""An engine that gives wrong answers never serves."""

import json
import logging
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from amr_trt.backends.known_answer import checked_plan, cpu_answers, mismatch
from amr_trt.core.errors import UserError
from amr_trt.engines.choice import Target, fallbacks
from amr_trt.engines.half import to_half
from amr_trt.engines.recipe import Recipe
from amr_trt.model.load import load_model
from amr_trt.pipeline.ahead import build_all
from amr_trt.pipeline.backends import open_backend
from amr_trt.pipeline.serial import SerialPipeline
from support.models import LEVEL, brightest_channel, build_plan, constant_model, tiny_yolox
from support.pipelines import config, frame

ORIN = Target("tensorrt 10.3.0", "Orin", "sm_87")
GREY = np.full((64, 64, 3), 100, np.uint8)


@pytest.fixture(scope="module")
def detector(yolox):
    model = load_model(yolox)
    return model, cpu_answers(model, model.input.examples())


def changed(model, change):
    graph = onnx.load_from_string(model.read_graph())
    change(graph)
    return cpu_answers(replace(model, read_graph=graph.SerializeToString), model.input.examples())


def test_rounding_to_fp16_passes(detector):
    model, known = detector
    given = changed(model, to_half)
    assert (given[0]["output"] != known[0]["output"]).any()
    assert mismatch(model, known, given) == ""


def test_one_wrong_layer_is_caught(detector):
    def spoil(graph):
        weights = [tensor for tensor in graph.graph.initializer if len(tensor.dims) == 4][20]
        weights.raw_data = numpy_helper.to_array(weights)[::-1].tobytes()

    model, known = detector
    assert "differ from the known answer" in mismatch(model, known, changed(model, spoil))


SPOILS = {
    "fainter": lambda rows: rows * np.float32([1] * 4 + [0.6] + [1] * 80),
    "moved": lambda rows: np.roll(rows, 3, axis=1),
    "other classes": lambda rows: np.dstack([rows[..., :5], np.roll(rows[..., 5:], 1, axis=2)]),
    "larger": lambda rows: rows + np.float32([0, 0, 1, 1] + [0] * 81),
    "nothing": np.zeros_like,
    "one NaN": lambda rows: np.where(rows == rows.min(), np.nan, rows),
}


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("sureness", [1, 0.01], ids=["sees people", "knows no people"])
def test_wrong_outputs_are_caught(detector, spoil, sureness):
    model, known = detector
    scale = np.float32([1] * 4 + [sureness] + [1] * 80)
    known = [{"output": outputs["output"] * scale} for outputs in known]
    assert mismatch(model, known, known) == ""
    assert mismatch(model, known, [{"output": SPOILS[spoil](k["output"])} for k in known])


def test_the_only_object_may_not_go(tmp_path):
    """This model gives NaN for white, so some of the pictures have no known answer."""
    model = load_model(tiny_yolox(tmp_path))
    known = cpu_answers(model, model.input.examples())
    assert mismatch(model, known, known) == ""
    assert mismatch(model, known, [{"output": np.zeros((1, 84, 8), np.float32)}] * len(known))


def test_masks_are_judged_by_their_scores(tmp_path):
    model = load_model(brightest_channel(tmp_path))
    known = cpu_answers(model, model.input.examples())
    rounded = [{k: np.float32(np.float16(v)) for k, v in each.items()} for each in known]
    assert mismatch(model, known, rounded) == ""
    swapped = [{**each, "coarse/0": each["coarse/0"][:, ::-1]} for each in known]
    assert "`coarse/0` differs" in mismatch(model, known, swapped)


def test_a_verdict_holds_for_one_plan_only(tmp_path, monkeypatch):
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path))
    plan, exact = fallbacks(load_model(tiny_yolox(tmp_path)), Recipe(dla_core=0), ORIN)
    assert (exact.recipe.precision, exact.recipe.dla_core) == ("fp32", -1)
    plan._save(b"first")
    assert plan.stored_mismatch() is None and plan.files == [plan.path]
    plan.store_mismatch("wrong")
    assert plan.stored_mismatch() == "wrong" and len(plan.files) == 2
    plan._save(b"second")
    assert plan.stored_mismatch() is None
    plan.store_mismatch("")
    assert plan.stored_mismatch() == ""
    plan.files[1].write_text("{")
    assert plan.stored_mismatch() is None


def test_tune_and_compare_get_a_plan_that_was_found_wrong(tmp_path, monkeypatch):
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path))
    model, nothing = (
        load_model(tiny_yolox(tmp_path)),
        SimpleNamespace(loaded=lambda *_: ExitStack()),
    )
    served, judged = (fallbacks(model, Recipe(checked=c), ORIN)[0] for c in (True, False))
    served._save(b"plan")
    served.store_mismatch("wrong")
    with checked_plan(nothing, model, [judged]) as given:
        assert given is judged
    with pytest.raises(UserError, match="wrong answers"), checked_plan(nothing, model, [served]):
        pass


@pytest.fixture
def spoiled(tmp_path, monkeypatch):
    """Puts a whole engine of the right shapes, that sees nothing, in place of a model's own."""
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path / "cache"))
    model = tiny_yolox(tmp_path)
    blind = constant_model(tmp_path / "blind.onnx", {"output": np.zeros((1, 84, 8))})
    wrong = build_plan("blind", onnx.load(blind).SerializeToString(), "fp16", LEVEL)

    def spoil(*precisions):
        with closing(open_backend(config(model, "tensorrt"))) as gpu:
            for precision in precisions:
                gpu.plan(load_model(model), precision)._save(wrong)
        return config(model, "tensorrt")

    return spoil


def served(settings):
    with SerialPipeline(settings) as pipeline:
        (result,), lane = pipeline.process([frame(GREY)]), pipeline.lanes[""]
        assert result.detections.rows.tolist() == [
            pytest.approx([12, 8, 28, 16, 0.72, 1], abs=0.02)
        ]
        assert lane.variant.name == pipeline.precision(lane)
        return lane.variant.name, " ".join(lane.runner.notes)


@pytest.mark.gpu
def test_a_spoiled_plan_gives_way_to_fp32_here_and_on_other_boards(
    spoiled, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "amr_trt")
    settings = spoiled("fp16")
    precision, notes = served(settings)
    assert precision == "fp32" and "gives wrong answers" in notes and "in fp32 instead" in notes
    verdicts = [json.loads(path.read_text()) for path in tmp_path.glob("cache/engines/*.json")]
    assert sorted(verdict["passed"] for verdict in verdicts) == [False, True]
    build_all(settings, (), tmp_path / "ahead")
    shutil.rmtree(tmp_path / "cache")
    shutil.copytree(tmp_path / "ahead", tmp_path / "cache")
    assert served(replace(settings, never_build=True)) == (precision, notes)
    assert caplog.text.count("Checking the") == 2 and caplog.text.count("Building tiny") == 1


@pytest.mark.gpu
def test_with_no_plan_that_passes_the_model_is_refused(spoiled):
    with pytest.raises(UserError, match=r"fp16 engine .* wrong answers.*`never_build` is set"):
        served(replace(spoiled("fp16"), never_build=True))
    with pytest.raises(UserError, match="fp32 engine of tiny gives wrong answers"):
        served(spoiled("fp32"))


@pytest.mark.gpu
def test_a_plan_that_has_no_verdict_is_checked_with_no_build(spoiled, tmp_path):
    settings = spoiled()
    assert served(settings) == ("fp16", "")
    (verdict,) = tmp_path.glob("cache/engines/*.json")
    verdict.unlink()
    assert served(replace(settings, never_build=True)) == ("fp16", "") and verdict.exists()


def test_making_the_examples_keeps_nothing_of_its_caller(tmp_path):
    """In a new process, since only a library's first import can do that."""
    script = f"""
import gc, weakref
from amr_trt.model.load import load_model
model = load_model({tiny_yolox(tmp_path)!r})
gc.collect(), gc.disable()
kept = weakref.ref(model)
print(len((lambda model: model.input.examples())(model)))
del model
print(kept())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "4\nNone\n"
