"""The doctor on the watchdog's precision lever."""

import json
import os
import subprocess
import sys

import pytest

from amr_trt.core.health import MODEL, Part, State
from amr_trt.doctor.precision import check_precision, judge_model
from amr_trt.ros.probes.survey import Member
from support.checkout import ROOT
from support.models import manifest
from support.networks import chain
from support.pipelines import as_variant
from support.robot import Robot
from support.watchdog import Guard


@pytest.mark.parametrize(
    ("variants", "level"),
    [("fp16", "warn"), ("fp32", "warn"), ("fp16 int8", "ok"), ("int8", "ok"), ("", "skip")],
)
def test_only_a_float_model_with_no_variant_is_warned_of(variants, level):
    model = Part(MODEL, "people", State.OK, variants=tuple(variants.split()), file="a b.onnx")
    finding = judge_model(model, "/watchdog", "warm, hot")
    assert (finding.level, finding.exit_code) == (level, 0)
    for text in "amr-trt quantize --model 'a b.onnx' --data", "`people.int8_model`":
        assert (text in finding.fix) == (level == "warn")


@pytest.mark.parametrize(
    ("members", "level"),
    [
        ([], "skip"),
        ([Member("/watchdog", parameters={"pin": ""})], "skip"),
        ([Member("/watchdog", parameters={"int8_rungs": ""})], "ok"),
    ],
)
def test_no_variant_is_asked_for_unless_a_rung_would_use_it(members, level):
    assert [finding.level for finding in check_precision(members, 1)] == [level]


@pytest.mark.node
@pytest.mark.parametrize("level", ["warn", "ok"])
def test_beside_a_real_watchdog_and_pipeline(tmp_path, level):
    original, settings = manifest(chain(tmp_path)), {}
    if level == "ok":
        (tmp_path / "int8").mkdir()
        int8 = as_variant(chain(tmp_path / "int8", int8=True), original)
        settings = {"int8_model": int8, "require_cheaper": False}
    with Robot() as robot:
        robot.run(original, **settings)
        Guard(robot, tmp_path).start().says("")
        robot.status("postprocess")
        command = [sys.executable, "-m", "amr_trt", "doctor", "--root", tmp_path, "--json"]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = [check for check in json.loads(done.stdout)["checks"] if check["check"] == "precision"]
    (check,) = [check for check in checks if robot.namespace in check["found"]]
    assert check["level"] == level
    if level == "warn":
        assert check["found"].endswith(": lean, warm, hot, critical.")
        assert "amr-trt quantize --model" in check["fix"] and "`int8_model`" in check["fix"]
