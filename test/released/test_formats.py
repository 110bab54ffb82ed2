"""The files of the release b5a3676 still open. Mend the reader, and never a sample.

That release wrote the files in b5a3676/, or read those that a user writes. Since then, their paths
were changed to /robot, and their timelines and the incident's health were cut short. The record of
a board's settings was renamed to that of the root `/`. The tuner ran on `support.tuning.Scripted`.
"""

import json
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

import pytest
from mcap.writer import CompressionType, Writer

from amr_trt.cli.main import main
from amr_trt.core.errors import UserError
from amr_trt.engines.recipe import Recipe
from amr_trt.engines.winners import find_winner
from amr_trt.model.load import load_model
from amr_trt.model.manifest import read_manifest
from amr_trt.model.trust import Trust
from amr_trt.optimize.tune.routes import KnobSpace
from amr_trt.optimize.tune.search import Rules, tune
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.update.state import UpdateState, default_path
from amr_trt.power.config import load_config
from amr_trt.power.levers import Original, read_original, record_path
from amr_trt.power.limit_memory import LimitMemory, Sources, SpeedLimits
from amr_trt.power.state_file import state_path
from amr_trt.sources.bags.bag import Bag
from support.detector import square_pictures
from support.fleet import release
from support.tuning import SUBJECT, Scripted

ON_CPU = "--model", "squares.yaml", "--backend", "cpu"
ELSEWHERE = {"amr_trt", "hardware", "input"}  # What differs on another day and machine.


def read(path):
    return json.loads(Path(path).read_text())


def keys(value, within=""):
    """Those at every depth, as paths."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{within}[]")}
    if isinstance(value, dict):
        inner = (keys(item, f"{within}.{key}") for key, item in value.items())
        return {f"{within}.{key}" for key in value}.union(*inner)
    return set()


def assert_no_key_is_lost(then, now):
    assert len(keys(then)) > 20 and now["format_version"] == then["format_version"] == 1
    assert keys(then) - keys(now) == set()


def test_a_manifest(old):
    model = load_model("squares.yaml")
    assert (model.family, model.labels) == ("yolox", ("person", "crate"))
    assert model.input.preprocess.pad == 0
    assert model.sha256 == read("golden/run.json")["model"]["sha256"]


def test_the_manifest_that_quantize_wrote(old):
    manifest = read_manifest(old / "int8/model.yaml")
    assert manifest.accuracy == read("int8/report.json")["accuracy"]
    assert manifest.accuracy["passed"] and manifest.sha256.startswith("647f15b5")


def test_a_signature_holds_until_its_manifest_changes(old):
    trust, path = Trust((old / "key.pub",)), old / "squares.yaml"
    assert load_model(str(path), trust=trust).labels == ("person", "crate")
    path.write_text(path.read_text().replace("crate", "pallet"))
    with pytest.raises(UserError, match="signed"):
        load_model(str(path), trust=trust)


def test_a_golden_run_is_matched(old):
    flags = "--score", "0.4", "--against", "golden", "--out", "new"
    assert main(["replay", "pictures", *ON_CPU, *flags]) == 0
    verdict = read("new/verdict.json")
    assert (verdict["frames_compared"], verdict["objects"]["golden"]) == (3, 6)
    assert (verdict["objects"]["now"], verdict["objects"]["moved"]) == (6, 0)
    assert {key.partition(".")[0] for key in verdict["differences"]} <= ELSEWHERE
    assert_no_key_is_lost(read("golden/run.json"), read("new/run.json"))


def test_a_suite_gives_the_verdict_that_it_gave(old):
    assert main(["suite", "suite.yaml", "--out", "out"]) == 1
    passed = read("out/dock/verdict.json")
    assert (passed["status"], passed["tolerances"]["max_missing"]) == ("passed", 0)
    assert read("out/dock/run.json")["settings"]["score"] == 0.4
    then, now = read("verdict.json"), read("out/crates only/verdict.json")
    assert_no_key_is_lost(then, now)
    assert (now["status"], now["objects"]["missing"]) == (then["status"], 6)
    assert then["classes"]["person"].items() <= now["classes"]["person"].items()


def test_a_resumed_suite_reads_a_verdict(old, capsys):
    suite = ["suite", "suite.yaml", "--out", "out", "--only", "crates only", "--json"]
    assert main(suite) == 1
    # `--resume` minds a file's size, so the old verdict takes that of today's.
    stored, then = old / "out/crates only/verdict.json", read("verdict.json")
    stored.write_text(json.dumps(then).ljust(stored.stat().st_size))
    capsys.readouterr()
    assert main([*suite, "--resume"]) == 1
    now = json.loads(capsys.readouterr().out)["bags"]["crates only"]
    assert now["skipped"] and (now["status"], now["reasons"]) == ("failed", then["reasons"])


def test_an_incident_replays_to_the_boxes_that_the_robot_found(old):
    write_incident(read("incident.json"), path := old / "incident_20270102T024041.034007Z.mcap")
    assert {topic.name: count for topic, count in Bag(path).counts.items()} == {
        "/test_robot/image": 3,
        "/test_robot/detections": 3,
        "/test_robot/health": 1,
    }
    assert main(["replay", str(path), *ON_CPU, "--out", "out"]) == 0
    lines = [json.loads(line) for line in (old / "out/detections.jsonl").read_text().splitlines()]
    assert [line["stamp_ns"] for line in lines] == [n * 10**9 + 987654321 for n in (1, 2, 3)]
    assert [[(d["label"], d["box"]) for d in line["detections"]] for line in lines] == [
        [("person", [left, 2, left + 2, 4])] for left in (2, 4, 6)
    ]


def write_incident(stored, path):
    """With the library alone, as our own writer may change."""
    with path.open("wb") as file:
        writer, channels = Writer(file, compression=CompressionType.LZ4), {}
        writer.start(stored["profile"], stored["library"])
        for name, facts in stored["metadata"].items():
            writer.add_metadata(name, facts)
        for name, topic in stored["topics"].items():
            schema = topic["schema"]
            number = writer.register_schema(
                schema["name"], schema["encoding"], schema["text"].encode()
            )
            channels[name] = writer.register_channel(
                name, topic["encoding"], number, topic["metadata"]
            )
        for message in stored["messages"]:
            at_ns = message["logged_ns"]
            writer.add_message(
                channels[message["topic"]], at_ns, b64decode(message["base64"]), at_ns
            )
        writer.finish()


def test_the_watchdogs_settings(old):
    config = load_config(old / "watchdog.yaml")
    assert [(rung.name, rung.above_c, rung.speed_percent) for rung in config.rungs] == [
        *(("full", 0, 100), ("lean", 84, 90), ("warm", 87, 70)),
        *(("hot", 90, 50), ("critical", 93, 25)),
    ]
    assert (config.emergency_c, config.rungs[-1].precision) == (95, "int8")
    assert config.speed_sources == ("speed_limit/zones", "speed_limit/people")


def test_the_watchdog_recalls_the_boards_own_settings(old):
    assert read_original(record_path(Path("/"))) == Original(2, 1020 * 10**6, (0,), rung=4)


def test_the_watchdog_recalls_a_slow_zone(old):
    publishers = frozenset({"010f78fd2b2b1a270000020000001703"})
    sources = Sources([], ["speed_limit/zones"], "speed_limit", lambda source: publishers)
    limits, path = SpeedLimits(load_config()), state_path("limits", "17 /test_robot/watchdog")
    memory = LimitMemory(limits, sources, path, "", 0.0)
    memory.tick(10.0, True)
    memory.close()
    assert limits.lowest(100) == 40 and not memory.faults()


def test_an_update_is_still_in_force(old):
    settings = ModelConfig(model="/robot/work/models/v1.yaml")
    path = default_path("/test_robot/inference")
    state = UpdateState(
        PipelineConfig(models=(settings,), model_folder="models", model_state=str(path))
    )
    (update,) = state.updates(settings)
    assert (update.model, update.int8_model, state.problem) == ("v2.yaml", "", "")
    release(old, "v2")
    (old / "v2.onnx").replace(old / "models/v2.onnx")
    assert load_model("models/v2.yaml").manifest_sha256 == update.sha256


def test_a_winner_is_found(old):
    winner, stale = find_winner(SUBJECT)
    assert (winner.route, winner.changes, stale) == ("-aux_streams=2", {"aux_streams": 2}, "")


def test_a_tuning_goes_on_from_its_log_and_repeats_no_trial(old):
    (old / "plans").mkdir()
    for name in "default", "aux_streams=2":
        (old / f"plans/{name}.plan").touch()
    base = Recipe(precision="fp32")
    space = KnobSpace("-aux_streams=[0|2]", base, list)
    report = tune(Scripted(old / "plans", {}), base, space, Rules(resume=True))
    assert [route["verdict"] for route in report["routes"]] == ["accurate", "failed", "accurate"]
    assert (report["winner"], report["winner_ms"], report["default_ms"]) == (
        "-aux_streams=2",
        5,
        10,
    )
    assert not (old / "plans/calls").exists()


def test_quantizes_report_keeps_its_keys(old):
    (old / "many").mkdir()
    pictures, labels = map(str, square_pictures(old / "many", 40))
    flags = "--model", "squares.yaml", "--data", pictures, "--coco", labels, "--out", "new"
    assert main(["quantize", *flags]) == 0
    assert_no_key_is_lost(read("int8/report.json"), read("new/report.json"))


@pytest.mark.node
def test_the_benchmarks_report_keeps_its_keys(old):
    flags = "--images", "pictures", "--size", "64x64", "--frames", "8", "--out", "new"
    run("bench", *ON_CPU, *flags)
    assert_no_key_is_lost(read("bench.json"), read("new/bench.json"))


@pytest.mark.node
def test_the_doctors_report_keeps_its_keys_and_checks(old, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (old / "empty").mkdir()
    flags = "--self-test", "--model", "squares.yaml", "--images", "pictures", "--out", "new.json"
    run("doctor", "--root", "empty", "--wait", "0", *flags)
    then, now = read("doctor.json"), read("new.json")
    # The keys within these two are names that differ from one machine to the next.
    assert_no_key_is_lost(then | {"packages": {}, "environment": {}}, now)
    assert {check["check"] for check in then["checks"]} <= {c["check"] for c in now["checks"]}


def run(*words):
    """For commands that tune their whole process."""
    done = subprocess.run([sys.executable, "-m", "amr_trt", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
