"""Which plan a model gets. Plans are bytes here, so none of this needs TensorRT."""

import json
from dataclasses import fields, replace

import pytest

from amr_trt.core.errors import UserError
from amr_trt.core.files import sha256_of
from amr_trt.engines.choice import Target, choose_plan, exact_plan, subject_of
from amr_trt.engines.own import read_engine, refusal
from amr_trt.engines.plans import CachedPlan, PlanKey
from amr_trt.engines.recipe import BuildSettings, Recipe
from amr_trt.engines.winners import Winner, save_winner
from amr_trt.model.load import load_model
from amr_trt.pipeline.config import BUILDER_OPTIONS
from amr_trt.sensors.camera.input import PictureInput, Preprocess
from support.models import manifest, tiny_yolox

ORIN = Target("tensorrt 10.3.0", "Orin, sm_87, 8 SMs", "sm_87")
PLAN = b"ftrt" + bytes(20) + bytes([8, 6, 2, 3]) + bytes(100)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path))
    return load_model(manifest(tiny_yolox(tmp_path)))


@pytest.fixture
def tuned(model):
    plan = exact_plan(model, Recipe(fp32_layers=("a",), optimization_level=5), ORIN)
    plan._save(b"the winner")
    winner = Winner("-fast", {"fp32_layers": ("a",), "optimization_level": 5}, plan.stored_sha256())
    save_winner(subject_of(model, exact_plan(model, Recipe(), ORIN)), winner)
    return plan


def test_default_settings_leave_a_plans_name_and_header_alone():
    graph = "695e750a5d5754bb5a8d5325643b59282191a7e7a564e435a415fd3c578eab14"
    gpu = "NVIDIA H100 80GB HBM3, sm_90, 132 SMs"
    key = PlanKey(graph, "fp16", 2, "tensorrt 8.6.0", gpu, Recipe(timing_cache=False).unusual())
    plan = CachedPlan("yolox_nano", key, bytes)
    assert plan.path.name == "yolox_nano.4f493c71d7871818.plan"
    assert list(json.loads(plan._header(b""))) == [
        *("format", "graph_sha256", "precision", "optimization_level", "tensorrt", "gpu", "sha256")
    ]


def test_every_setting_is_an_option_with_the_same_default():
    defaults = {field.name: field.default for field in fields(BuildSettings)}
    assert defaults.pop("checked"), "no user can turn the check off"
    assert defaults == {key: option.default for key, option in BUILDER_OPTIONS.items()}


def test_settings_and_a_plugins_content_enter_the_key(model, tmp_path):
    (library := tmp_path / "plugin.so").write_text("one")
    recipes = [Recipe(), Recipe(workspace_mib=1), Recipe(plugins=(str(library),))]
    paths = {exact_plan(model, recipe, ORIN).path for recipe in recipes}
    library.write_text("two")
    assert len(paths | {exact_plan(model, recipes[2], ORIN).path}) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shapes": ("1x3x64x64",)}, "the smallest, the usual and the largest"),
        ({"shapes": ("1x3x96x96", "1x3x64x64", "1x3x96x96")}, "the smallest, the usual"),
        ({"shapes": ("1x3x96x96",) * 3}, "leaves out the model's own, 1x3x64x64"),
        ({"sparsity": "require"}, "this GPU is sm_75"),
        ({"dla_core": 0, "precision": "fp32"}, "neither FP32"),
        ({"plugins": ("/no/such.so",)}, "not a file"),
    ],
)
def test_impossible_settings_are_refused_before_a_build(model, settings, message):
    with pytest.raises(UserError, match=message):
        exact_plan(model, Recipe(**settings), replace(ORIN, architecture="sm_75"))


def test_the_winner_is_used_unless_it_is_turned_off(model, tuned):
    chosen = choose_plan(model, Recipe(), ORIN)
    assert (chosen.get(), chosen.route, chosen.warning) == (b"the winner", "-fast", "")
    for other in (Recipe(tuned=False), Recipe(precision="fp32")):
        plan = choose_plan(model, other, ORIN)
        assert plan.path != tuned.path and not plan.warning


@pytest.mark.parametrize(
    ("of_model", "of_target", "message"),
    [
        ({"graph_sha256": "b" * 64}, {}, "the model changed"),
        (
            {
                "graph_sha256": "b" * 64,
                "input": PictureInput("images", (96, 64), Preprocess("stretch", "rgb")),
            },
            {},
            "from 64x64 to 96x64",
        ),
        ({}, {"gpu": "Thor"}, "the GPU changed from Orin, sm_87, 8 SMs to Thor"),
        ({}, {"tensorrt": "tensorrt 11.1"}, "TensorRT changed from tensorrt 10.3.0"),
    ],
)
def test_a_stale_winner_is_warned_of_and_left(model, tuned, caplog, of_model, of_target, message):
    plan = choose_plan(replace(model, **of_model), Recipe(), replace(ORIN, **of_target))
    assert plan.recipe == Recipe() and message in plan.warning and message in caplog.text


def test_a_plan_that_was_not_measured_is_no_winner(model, tuned, tmp_path):
    tuned._save(b"built again")
    plan = choose_plan(model, Recipe(), ORIN)
    assert plan.recipe == Recipe() and "no longer at" in plan.warning
    next(tmp_path.glob("tuned/*.json")).write_text("{")
    assert "damaged" in choose_plan(model, Recipe(), ORIN).warning


def test_a_users_engine_is_checked_and_never_rebuilt(model, tmp_path):
    prefix = json.dumps({"names": {"0": "cone"}, "stride": 32}).encode()
    (path := tmp_path / "own.engine").write_bytes(len(prefix).to_bytes(4, "little") + prefix + PLAN)
    assert read_engine(path) == (PLAN, {"names": "{0: 'cone'}", "stride": "32"})
    own = replace(model, engine_path=path, graph_sha256=sha256_of(path))
    plan = choose_plan(own, Recipe(dla_core=0), ORIN)
    assert plan.get() == PLAN
    with pytest.raises(UserError, match=r"by TensorRT 8\.6\.2, and this is tensorrt 10\.3\.0"):
        plan.get(refused=(PLAN, "bad tag"))
    with pytest.raises(UserError, match="built already"):
        choose_plan(own, Recipe(fp32_layers=("a",)), ORIN)
    path.write_bytes(PLAN)
    assert read_engine(path) == (PLAN, {})
    with pytest.raises(UserError, match="changed while"):
        plan.get()
    assert "another GPU" in str(refusal(path, PLAN, "tensorrt 8.6.2.3", "Bad."))
    assert "not a TensorRT engine" in str(refusal(path, b"text", "tensorrt 8.6.2", ""))
