"""Classes by name, and a threshold for each class."""

import json
import os
import threading
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import pytest

import amr_trt
from amr_trt.cli.main import main
from amr_trt.core.errors import UserError
from amr_trt.model.load import load_model
from amr_trt.optimize.quantize import store
from amr_trt.optimize.quantize.run import Quantized
from amr_trt.pipeline.update.updater import Updater
from amr_trt.tasks.boxes.masking import PeopleSearch
from support.fleet import GREY, release
from support.models import LEVEL, yolox_output
from support.owl import GREEN, RED, tiny_owl
from support.pipelines import Recording, config, eventually, found, frame

HALVES = np.hstack([RED[:, :32], GREEN[:, 32:]])


@pytest.fixture
def owl(tmp_path):
    return tiny_owl(tmp_path)


def select(pipeline, **settings):
    pipeline.select({"": settings}, lambda *_: None)


def labels_in(result):
    return {label for label, _, _ in found(result)}


@pytest.mark.parametrize(
    ("prompts", "labels"),
    [
        (["red", "green", "navy"], {"red": 2, "green": 2}),
        (["托盘 = Red", " navy ", "navy"], {"托盘": 2}),
        (["thing=red", "thing=green", "thing=a red"], {"thing": 4}),
        (["red", "dark_red"], {"red": 2, "dark_red": 2}),  # No prompt hides another.
        ([*(f"{n} navy" for n in range(99)), "green"], {"green": 2}),
    ],
)
def test_it_finds_what_is_named(owl, backend, prompts, labels):
    with amr_trt.load(owl, prompts=prompts, backend=backend, optimization_level=LEVEL) as model:
        seen = model(HALVES)
    assert {label: seen.labels.count(label) for label in seen.labels} == labels
    assert seen.scores == pytest.approx(0.933, abs=0.01)
    if "green" in labels:
        assert seen.boxes[seen.labels.index("green"), 0] == pytest.approx(48, abs=0.2)


@pytest.mark.parametrize(
    ("prompts", "error"),
    [
        ([], "`prompts` is empty"),
        *(([bad], "expected a name") for bad in ("", " ", "=red", "red=", "📦", "re\0d")),
        *(([bad], "on its own") for bad in ("red,green", "red; navy", "a=red b=green")),
        (["托盘"], "only English"),
        (["one=red", "two=RED"], "`one` means the same"),
        (["redredredredred"], "takes 15 tokens, and the model reads 14"),
        (["red " * 10**6], "over 200 letters"),
        (["red"] * 101, "at most 100"),
        ("red", "expected a list"),
    ],
)
def test_bad_prompts_are_refused(owl, prompts, error):
    with pytest.raises(UserError, match=error):
        amr_trt.load(owl, prompts=prompts, backend="cpu")


def test_a_manifest_has_prompts_and_pins_the_tokenizer(tmp_path):
    model = load_model(path := tiny_owl(tmp_path, prompts=["red", "go=green"]))
    assert model.labels == model.prompted(["navy"]).prompted([]).labels == ("red", "go")
    assert load_model(str(tmp_path / "owl.safetensors"), prompts=["navy"]).labels == ("navy",)
    (tmp_path / "merges.txt").write_text("#version: 0.2\nr e\n")
    with pytest.raises(UserError, match="has changed since it was loaded"):
        model.prompted(["navy"])
    with pytest.raises(UserError, match=r"`tokenizer_sha256` is .*merges\.txt"):
        load_model(path)
    with pytest.raises(UserError, match=r"has no `labels`\. Use `prompts`"):
        load_model(tiny_owl(tmp_path, labels=["red"]))
    with pytest.raises(UserError, match="knows only the classes"):
        load_model(release(tmp_path, "plain"), prompts=["red"])


def test_prompts_change_under_load_and_each_result_has_its_own(owl, backend):
    """Red has another number and label each time, so a mix of two changes would show."""
    turns = [("r0=red", "green"), ("navy", "green", "r1=red"), ("r2=red",), ("green", "r3=red")]
    settings, stop = config(owl, backend, prompts=turns[0]), threading.Event()
    with Recording(settings) as pipeline:
        pipeline.find_people(PeopleSearch(("green",)))
        runner = pipeline.lanes[""].runner

        def send():
            for number in count():
                pipeline.scheduler.offer("", frame(RED, number), patient=True)
                if stop.wait(0.0005):
                    return

        (camera := threading.Thread(target=send)).start()
        try:
            for number, prompts in [*enumerate(turns)] + [*enumerate(turns)][2:] * 3:
                select(pipeline, prompts=prompts)
                wanted = f"r{number}"
                eventually(lambda w=wanted: pipeline.results and w in pipeline.results[-1].labels)
        finally:
            stop.set()
            camera.join()
        pipeline.scheduler.drain()
        (counts,) = pipeline.scheduler.counts().values()
        assert pipeline.lanes[""].runner is runner
    assert [result.frame.stamp_ns for result in pipeline.results] == [*range(counts.offered)]
    assert all(labels_in(r) == {*r.labels} - {"green", "navy"} for r in pipeline.results)


def test_an_update_keeps_the_prompts_of_the_time_or_does_without(owl, tmp_path):
    (folder := tmp_path / "models").mkdir()
    (
        tiny_owl(folder, preprocess={"resize": "letterbox"}),
        release(folder, "fast", ["a", "stop", "c"]),
    )
    settings = config(owl, prompts=("green",), timeout_s=30.0)
    settings = replace(settings, model_folder=str(folder), model_state=str(tmp_path / "state"))
    with Recording(settings) as pipeline, closing(Updater(pipeline)) as updater:
        select(pipeline, prompts=("navy", "stop=red"), class_scores=("stop=0.5",))
        pipeline.scheduler.offer("", frame(RED))
        for name, score in (("owl.yaml", 0.1), ("fast.yaml", 0.25)):
            assert (outcome := updater.update("", name).result()).done, outcome.message
            assert pipeline.lanes[""].model.labels[1] == "stop"
            assert pipeline.lanes[""].selection.score == score
            assert pipeline.lanes[""].selection.class_scores == ((1, 0.5),)
        select(pipeline, prompts=("navy", "stop=red"), score=0.3)


def test_a_quantized_copy_serves_the_prompts_that_it_was_judged_on(owl, tmp_path):
    model = load_model(owl, prompts=["red", "go=green"])
    with store.out_folder(tmp_path / "int8", owl, False) as folder:
        store.store(folder, model, Quantized(model.read_graph(), {"accuracy": {}}, None))
    with amr_trt.load(path := tmp_path / "int8/model.yaml", backend="cpu") as copy:
        assert set(copy(GREEN).labels) == {"go"}
    with pytest.raises(UserError, match="judged only for red, green"):
        load_model(str(path), prompts=["navy"])


@pytest.mark.parametrize(
    ("name", "change", "wrong"),
    [
        ("class_embeds", lambda x: x * 1.01 + 0.002, False),
        ("class_embeds", lambda x: np.roll(x, 1, 2), True),
        ("logit_shift", lambda x: x + 0.1, True),
        ("logit_scale", lambda x: x * 0.8, True),
        ("pred_boxes", lambda x: x + 0.1, True),
    ],
)
def test_an_engine_is_checked_with_no_prompts(owl, name, change, wrong):
    model, random = load_model(owl), np.random.default_rng(0)
    known = {key: random.random(shape, np.float32) for key, shape in model.outputs.items()}
    known["logit_scale"] += 10
    given = {**known, name: change(known[name])}
    assert bool(model.task.mismatch([(known, given)], False)) == wrong


@pytest.mark.slow
def test_the_shipped_model_gives_what_transformers_gives(shared):
    """The figures are from `transformers` and its own processor, with the same phrasings."""
    with amr_trt.load("owlvit", prompts=["forklift", "person"], backend="cpu") as model:
        seen = model(shared / "floor/1564/images/1564562642-7408607.jpg")
    assert seen.labels == ["forklift", "person"]
    assert seen.scores == pytest.approx([0.3976, 0.3489], abs=0.005)
    known = [[145.3, 20, 341.5, 399.4], [344.1, 1.8, 615.6, 433.9]]
    assert seen.boxes == pytest.approx(np.array(known), abs=1)


@pytest.fixture
def two_boxes(tmp_path):
    """A person of 0.72, and a cart of 0.18."""
    output = yolox_output()
    output[0, 40, :6] = [0.5, 0.5, 0, 0, 0.9, 0.2]
    return release(tmp_path, "two", ["cart", "person", "a=b"], output=output)


@pytest.mark.parametrize("masks", [False, True])
def test_any_model_takes_a_threshold_for_each_class(two_boxes, backend, masks):
    with Recording(config(two_boxes, backend)) as pipeline:
        if masks:
            pipeline.find_people(PeopleSearch())
        for settings, labels in [
            ({"class_scores": ("cart=0.1", "a=b=1")}, {"cart", "person"}),
            ({"class_scores": ("person = 0.8",), "score": 0.1}, {"cart"}),
            ({"class_scores": ("cart=0.1",), "classes": ("person",)}, {"person"}),
            ({"class_scores": ("cart=0.2",), "score": 0.1}, {"person"}),
        ]:
            select(pipeline, **settings)
            pipeline.scheduler.offer("", frame(GREY))
            pipeline.scheduler.drain()
            assert labels_in(result := pipeline.results.pop()) == labels
            assert not masks or len(result.people) == 1


@pytest.mark.parametrize(
    ("scores", "error"),
    [
        *(([bad], "such as person=0.1") for bad in ("cart", "cart=2", "cart=nan", "=0.1", "0.1")),
        (["cart=0.1", "cart=0.2"], "two scores"),
        (["persn=0.1"], "Did you mean `person`"),
    ],
)
def test_bad_thresholds_are_refused(two_boxes, scores, error):
    with pytest.raises(UserError, match=error):
        amr_trt.load(two_boxes, class_scores=scores, backend="cpu")


def test_replay_stores_both_and_judges_each_class_by_its_own(owl, tmp_path, capsys):
    cv2.imwrite(picture := os.fspath(tmp_path / "a.png"), HALVES)

    def replay(out, *flags):
        flags = "--model", owl, "--backend", "cpu", "--out", str(tmp_path / out), *flags
        return main(["replay", picture, *flags])

    both, against = ("--prompts", "red", "green"), ("--against", str(tmp_path / "golden"))
    assert replay("golden", *both, "--class-scores", "red=0.9") == 0
    settings = json.loads(Path(tmp_path, "golden/run.json").read_text())["settings"]
    assert (settings["prompts"], settings["class_scores"]) == (["red", "green"], {"red": 0.9})
    replay("faint", *both, "--class-scores", "red=0.99", *against)
    assert replay("fewer", "--prompts", "red", "--class-scores", "red=0.9", *against) == 1
    assert "The prompts changed" in capsys.readouterr().out
    assert '"missing": 2' not in Path(tmp_path, "faint/verdict.json").read_text()
    assert '"missing": 2' in Path(tmp_path, "fewer/verdict.json").read_text()
