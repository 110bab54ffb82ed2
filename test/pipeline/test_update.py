"""Changing a model while frames flow, and what a restart makes of it."""

import json
import os
import shutil
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import count, groupby
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from onnx import helper, numpy_helper

from amr_trt.backends.cpu.backend import CpuBackend
from amr_trt.cli.main import main
from amr_trt.core.errors import UserError
from amr_trt.core.health import Order
from amr_trt.engines.plans import CachedPlan, PlanKey
from amr_trt.model.load import load_model
from amr_trt.pipeline.ahead import build_all
from amr_trt.pipeline.update import trial
from amr_trt.pipeline.update.updater import Updater
from support.checkout import ROOT
from support.fleet import GREY, release
from support.models import brightest_channel, manifest, yolox_output
from support.networks import any_size, chain
from support.pipelines import Recording, as_variant, config, detect, eventually, found, frame

MIB = 2**20
ROUTE = "-aux_streams=0"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def settings(folder, tmp_path):
    def make(model=None, backend="cpu", **keys):
        model = model or release(tmp_path, "v1", ["a", "old", "c"])
        state = str(tmp_path / "state/state.json")
        plain = config(model, backend, timeout_s=30.0, **keys)
        return replace(plain, model_folder=str(folder), model_state=state)

    return make


class Running(Recording):
    """With a camera that sends as fast as its frames are taken."""

    def __init__(self, settings, pictures=(GREY,), is_hot=bool):
        super().__init__(settings)
        self.lane, stopped = self.lanes[""], threading.Event()
        self.updater = self.enter_context(closing(Updater(self, is_hot)))

        def send():
            for number in count():
                self.scheduler.offer("", frame(pictures[number % len(pictures)], number))
                if stopped.wait(0.002):
                    return

        (camera := threading.Thread(target=send)).start()
        self.callback(camera.join)
        self.callback(stopped.set)

    def update(self, *names):
        return self.updater.update("", *map(str, names)).result()

    def roll_back(self):
        return self.updater.roll_back("").result()

    def sees(self):
        wanted = len(self.results) + 4  # Past those in flight.
        eventually(lambda: len(self.results) >= wanted or self.faults)
        assert not self.faults
        return [label for label, _, _ in found(self.results[-1])]


def check_changes(settings, new, pictures, rounds):
    """Each result is, to the bit, that of one model or the other, and in the right turn."""
    (old,) = settings.models
    references = []
    for model in (old, replace(old, model=new)):
        alone = detect(replace(settings, models=(model,)), map(frame, pictures))
        references.append([found(result) for result in alone])
    assert all(a != b for a, b in zip(*references, strict=True))
    with Running(settings, pictures) as running:
        used = []
        for _ in range(rounds):
            for change in (lambda: running.update(new), running.roll_back):
                running.sees()
                outcome = change()
                assert outcome.done, outcome.message
            used.append(running.backend.gpu_bytes_used() or 0)
        running.sees()
        loaded = getattr(running.backend, "_engines", None) or running.backend._sessions
        assert len(loaded) == 1 and used[-1] - used[0] < 8 * MIB
    turns = [
        [reference[result.frame.stamp_ns % len(pictures)] for reference in references].index(
            found(result)
        )
        for result in running.results
    ]
    assert [turn for turn, _ in groupby(turns)] == [0, 1] * rounds + [0]
    assert not (running.faults or running.failures)
    assert set(running.scheduler.pool._free) == running.scheduler.pool._own


def test_each_frame_keeps_one_models_size_and_labels(backend, settings, folder, tmp_path):
    old = manifest(any_size(tmp_path), labels=["a", "mark", "c"])
    new = manifest(any_size(folder, 128), labels=["x", "mark", "z"])
    pictures = [np.zeros((512, 512, 3), np.uint8) for _ in range(2)]
    for picture, corner in zip(pictures, (64, 320), strict=True):
        picture[corner : corner + 40, corner : corner + 40] = 255
    check_changes(settings(old, backend, classes=("mark",)), new, pictures, rounds=2)


@pytest.fixture
def real_pair(backend, settings, yolox):
    """The variable names the manifest that `quantize` wrote for YOLOX-nano. Nothing is built."""
    if not (int8 := os.environ.get("AMR_TRT_TEST_INT8")):
        pytest.skip("AMR_TRT_TEST_INT8 is not set")
    path = Path(int8).absolute()
    both = replace(settings(yolox, backend), model_folder=str(path.parent), never_build=True)
    return both, str(path)


def test_changes_of_a_real_model(real_pair, pictures):
    chosen = list(pictures.values())[:4]
    busy = zip(chosen, detect(real_pair[0], map(frame, chosen)), strict=True)
    check_changes(*real_pair, [picture for picture, result in busy if found(result)], rounds=2)


@contextmanager
def full_gpu(device):
    import pycuda.driver as cuda

    with ExitStack() as stack:
        with device.current():
            taken, size = [], 2**36
            stack.callback(lambda: [allocation.free() for allocation in taken])
            while size >= MIB // 16:
                try:
                    taken.append(cuda.mem_alloc(size))
                except cuda.MemoryError:
                    size //= 2
        try:
            yield
        finally:
            with device.current():
                stack.close()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt"])
def test_a_full_gpu_keeps_the_real_model(real_pair, pictures):
    with Running(real_pair[0], list(pictures.values())[:1]) as running:
        if running.backend.device.integrated:
            pytest.skip("this would fill the host's memory too")
        before = running.sees()
        with full_gpu(running.backend.device):
            outcome = running.update(real_pair[1])
            assert not outcome.done and "memory" in outcome.message.lower(), outcome.message
            assert running.sees() == before
        assert len(running.backend._engines) == 1
        outcome = running.update(real_pair[1])
        assert outcome.done, outcome.message
        running.sees()


def test_a_model_that_fails_its_trial_is_refused_and_freed(settings, folder, monkeypatch):
    monkeypatch.setattr(trial, "_APART_NS", 0)
    logits = yolox_output() * 9
    # 2**48 bytes of activations, which no machine can give.
    huge = {
        "extra_nodes": [
            helper.make_node("Cast", ["peak"], ["side"], to=7),
            helper.make_node("Add", ["side", "sides"], ["shape"]),
            helper.make_node("Expand", ["zero", "shape"], ["vast"]),
            helper.make_node("ReduceMax", ["vast"], ["nothing"], keepdims=0),
        ],
        "extra_weights": [numpy_helper.from_array(np.int64([2**23, 2**23]), "sides")],
    }
    release(folder, "nan", preprocess={"scale": 2.55})
    release(folder, "blind", ["a", "old", "c"], output=np.zeros_like(logits))
    release(folder, "misordered", ["old", "a", "c"])
    release(folder, "logits", output=logits)
    release(folder, "huge", graph=huge)
    release(folder, "gate", accuracy={"passed": False})
    manifest(release(folder, "m").replace(".yaml", ".onnx"), family="exits.py:X")
    (folder / "exits.py").write_text("raise SystemExit(1)")
    with Running(settings()) as running:
        for name, cause in {
            "nan": "NaN",
            "blind": "finds nothing",
            "misordered": "finds only a in",
            "logits": "logits",
            "huge": "allocate",
            "gate": "accuracy gate",
            "m": "not signed",
        }.items():
            assert running.sees() == ["old"]
            outcome = running.update(f"{name}.yaml")
            assert not outcome.done and cause in outcome.message, outcome.message
            assert len(running.backend._sessions) == 1
        assert running.sees() == ["old"] and not running.state.path.exists()


@pytest.mark.parametrize(("score", "done"), [(0.5, False), (0.999, True)])
def test_a_blind_model_is_refused_at_any_score_that_the_old_one_reached(
    settings, folder, monkeypatch, score, done
):
    monkeypatch.setattr(trial, "_APART_NS", 0)
    release(folder, "blind", ["a", "old", "c"], output=np.zeros_like(yolox_output()))
    with Recording(settings()) as pipeline, closing(Updater(pipeline)) as updater:
        for _ in range(4):
            pipeline.scheduler.offer("", frame(GREY))
            pipeline.scheduler.drain()
        lane = pipeline.lanes[""]
        lane.selection = replace(lane.selection, score=score)
        outcome = updater.update("", "blind.yaml").result()
        assert outcome.done == done and ("finds nothing" in outcome.message) != done


@pytest.mark.parametrize(
    ("preprocess", "cause"),
    [
        ({}, "runs now"),
        ({"mean": [0, 0, 100]}, "runs now"),
        ({"mean": [0, 0, 255]}, "gives blue 0% of the pixels, and the old model gave it 5"),
        ({"channels": "bgr"}, "agrees with the old model on 0%"),
    ],
    ids=["the same", "another edge", "blind to a class", "classes exchanged"],
)
def test_a_new_mask_must_see_what_the_old_one_saw(settings, folder, tmp_path, preprocess, cause):
    picture = np.zeros((64, 96, 3), np.uint8)
    picture[..., 0] = np.linspace(0, 250, 96)
    picture[..., 2] = picture[:, ::-1, 0]
    usual = {"channels": "rgb", "scale": 1.0}
    old = brightest_channel(tmp_path, preprocess=usual)
    new = brightest_channel(folder, preprocess=usual | preprocess)
    with Running(settings(old), [picture]) as running:
        running.sees()
        outcome = running.update(new)
        assert cause in outcome.message and outcome.done == (cause == "runs now")


def test_a_real_floor_model_that_sees_road_everywhere_is_refused(settings, folder, shared):
    model = shutil.copy(shared / "models/twinlitenet.onnx", str(folder))
    keys = yaml.safe_load((ROOT / "models/twinlitenet.yaml").read_text())
    keys["source"] = Path(model).name
    (folder / "right.yaml").write_text(yaml.safe_dump(keys))
    keys["preprocess"]["scale"] = 1.0
    (folder / "unscaled.yaml").write_text(yaml.safe_dump(keys))
    road = cv2.imread(str(min((shared / "road").glob("*.jpg"))))
    with Running(settings(str(folder / "right.yaml")), [road]) as running:
        running.sees()
        assert "agrees with the old model on" in running.update("unscaled.yaml").message
        assert running.update("right.yaml").done


def test_no_change_is_made_that_a_restart_would_undo(settings, folder, tmp_path):
    release(folder, "v2")
    (tmp_path / "state").touch()
    with Running(settings()) as running:
        assert "a restart would undo" in running.update("v2.yaml").message
        assert running.sees() == ["old"]


def test_no_update_without_a_frame_or_beyond_the_deadline(settings, folder):
    release(folder, "v2")
    with Recording(settings()) as pipeline, closing(Updater(pipeline)) as updater:
        assert "No frame has come" in updater.update("", "v2.yaml").result().message
        pipeline.scheduler.offer("", frame(GREY))
        pipeline.scheduler.drain()
        pipeline.lanes[""].routes[0].deadline_ns = 1
        assert "`deadline_ms`" in updater.update("", "v2.yaml").result().message


def test_a_restart_runs_the_newest_update_that_still_loads(settings, folder, tmp_path):
    def restarted(chosen):
        with Running(chosen) as running:
            return running.sees(), " ".join(running.notes)

    chosen = settings()
    for name in ("v2", "v3"):
        release(folder, name, ["a", name, "c"])
    with Running(chosen) as running:
        assert all(running.update(name).done for name in ("v2.yaml", "v3.yaml", folder / "v3.yaml"))
    state = Path(chosen.model_state)
    stored = json.loads(state.read_text())["models"][""]["updates"]
    assert [update["model"] for update in stored] == ["v2.yaml", "v3.yaml"]
    assert restarted(chosen) == (["v3"], "")
    assert restarted(replace(chosen, model_folder="")) == (["old"], "")

    release(folder, "v3", ["a", "untried", "c"])
    labels, notes = restarted(chosen)
    assert labels == ["v2"] and "v3.yaml has changed since it was tried" in notes
    with Running(chosen) as running:
        (folder / "v2.onnx").unlink()
        outcome = running.roll_back()
        assert outcome.done and "v2.yaml does not load" in outcome.message
        assert running.sees() == ["old"] and not running.notes

    wrong = {"configured": chosen.models[0].model, "updates": [{"model": 5}]}
    for text in (
        "",
        "[]",
        '{"format": 2, "models": {}}',
        json.dumps({"format": 1, "models": {"": wrong}}),
    ):
        state.write_text(text)
        labels, notes = restarted(chosen)
        assert labels == ["old"] and "damaged" in notes
    with pytest.raises(UserError, match=r"`model_folder` is .* not a folder"):
        Recording(replace(chosen, model_folder=str(tmp_path / "none")))


def test_a_later_choice_of_model_is_not_overruled_in_silence(settings, folder, tmp_path):
    def restarted(model):
        with Recording(settings(model)) as pipeline:
            return pipeline.lanes[""].model.name, " ".join(pipeline.notes)

    release(folder, "v2")
    with Running(settings(first := release(tmp_path, "v1"))) as running:
        assert running.update("v2.yaml").done
    with pytest.raises(UserError, match="neither a file"):
        restarted("mistyped.yaml")
    assert restarted(first) == ("v2", "")
    release(tmp_path, "v1", ["a", "overwritten", "c"])
    name, notes = restarted(first)
    assert name == "v2" and "v1.yaml has changed, and the update to v2.yaml still runs" in notes
    assert restarted(release(tmp_path, "other")) == ("other", "")
    assert restarted(first) == ("v1", "")


def test_a_rollback_passes_over_what_can_no_longer_run(settings, folder, tmp_path, builds):
    for name, last in {"v2": "c", "v3": "lacks_c", "v4": "c"}.items():
        release(folder, name, ["a", name, last])
    with Running(settings()) as running:
        assert all(running.update(f"v{number}.yaml").done for number in (2, 3, 4))
    next((tmp_path / "cache/engines").glob("v2.*.plan")).unlink()
    with Running(replace(settings(classes=("c",)), never_build=True)) as running:
        done, message = running.roll_back()
        assert done and running.lane.model.name == "v1", message
        assert "v3.yaml does not load" in message and "v2.yaml does not load" in message


def test_no_rung_brings_back_the_old_models_variant(settings, folder):
    def pair(name):
        for part in ("float", "int8"):
            (folder / name / part).mkdir(parents=True)
        labels = ["a", name, "c"]
        original = manifest(chain(folder / name / "float"), labels=labels)
        return original, as_variant(
            chain(folder / name / "int8", int8=True), original, labels=labels
        )

    (old, old_int8), (new, new_int8) = pair("old"), pair("new")
    with Running(settings(old, int8_model=old_int8, require_cheaper=False)) as running:
        running.scheduler.obey(Order(precision="int8"))
        assert "`labels`" in running.update(new, old_int8).message
        assert running.update(new).done and "named no `int8_model`" in running.notes[0]
        running.scheduler.obey(Order(precision="int8"))
        assert (running.sees(), running.lane.variant.name) == (["new"], "fp16")
        assert running.update(new, new_int8).done and not running.notes
        assert (running.sees(), running.lane.variant.name) == (["new"], "int8")
        assert running.roll_back().done
        assert (running.sees(), running.lane.variant.name) == (["new"], "fp16")
        assert running.roll_back().done
        assert (running.sees(), running.lane.variant.name) == (["old"], "int8")


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The real cache and guard around the CPU back end, which has nothing of its own to build."""
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path / "cache"))
    built = []

    def plan_for(request):
        model = request.model
        key = PlanKey(model.graph_sha256, request.precision, 0, "none", "none")
        plan = CachedPlan(
            model.name, key, lambda _: built.append(model.name) or b"plan", guard=request.guard
        )
        plan.route = ROUTE if "tuned" in model.labels else ""
        return plan

    def open_with_a_plan(backend, request):
        (plan := plan_for(request)).get()
        return open_plainly(backend, request)._replace(plan=plan)

    open_plainly = CpuBackend.open
    monkeypatch.setattr(CpuBackend, "open", open_with_a_plan)
    monkeypatch.setattr(CpuBackend, "must_build", lambda _, r: not plan_for(r).stored_sha256())
    return built


def test_an_update_waits_for_a_cool_board_and_can_be_cancelled(settings, folder, builds):
    release(folder, "v2")
    hot = [True]
    with Running(settings(), is_hot=lambda: hot[0]) as running:
        for cancel in (True, False):
            pending = running.updater.update("", "v2.yaml")
            eventually(lambda: "too hot" in running.updater.status)
            assert running.sees() == ["old"] and builds == ["v1"] and not running._startup.step
            if cancel:
                running.roll_back()
            hot[0] = cancel
            assert pending.result().done != cancel
        assert running.sees() == ["b"] and builds == ["v1", "v2"]


def test_the_tuned_route_that_is_reported_is_the_one_that_runs(settings, folder, tmp_path, builds):
    tuned = settings(release(tmp_path, "people", ["a", "tuned", "c"]))
    release(folder, "people")
    with Running(tuned) as running:
        assert running.describe()["tuned"] == {"people": ROUTE}
        assert running.update("people.yaml").done
        assert not {"tuned", "tuned_precision"} & running.describe().keys()
        assert running.roll_back().done
        assert running.describe()["tuned_precision"] == {"people": "fp16"}
    assert build_all(tuned, (), None)["tuned"] == {"people": ROUTE}


@pytest.mark.node
def test_a_robot_that_never_builds_runs_from_a_built_folder(
    settings, folder, tmp_path, builds, monkeypatch, capsys
):
    for part in ("float", "int8"):
        (tmp_path / part).mkdir()
    first = manifest(chain(tmp_path / "float"))
    int8 = as_variant(chain(tmp_path / "int8", int8=True), first)
    robot = replace(settings(first, int8_model=int8, require_cheaper=False), never_build=True)
    with pytest.raises(UserError, match=r"needs a build.*`never_build` is set"):
        Recording(robot)
    keys = {"model": first, "int8_model": int8, "backend": "cpu", "never_build": True}
    (tmp_path / "robot.yaml").write_text(json.dumps({"/**": {"ros__parameters": keys}}))
    command = ["build", "--config", str(tmp_path / "robot.yaml"), "--out", str(tmp_path / "out")]
    assert main([*command, "--json", "--also", release(folder, "v2")]) == 0
    assert len(json.loads(capsys.readouterr().out)["files"]) == len(builds) == 3

    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path / "out"))
    release(folder, "v3")
    with Running(robot) as running:
        assert list(running.lane.variants) == ["fp16", "int8"]
        assert "`never_build` is set" in running.update("v3.yaml").message
        assert running.update("v2.yaml").done
    next((tmp_path / "out/engines").glob("v2.*")).unlink()
    with Running(robot) as running:
        assert running.lane.model.sha256 == load_model(first).sha256
        assert "v2.yaml does not load" in running.notes[0] and len(builds) == 3
