"""An update may not lose the people whom the running model sees, now or earlier."""

import shutil
from contextlib import ExitStack, closing
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest

from amr_trt.engines.half import to_half
from amr_trt.model.labels import LABEL_SETS
from amr_trt.pipeline.update import trial
from amr_trt.pipeline.update.updater import Updater
from support.fleet import GREY, release
from support.models import manifest
from support.pipelines import Recording, config, frame
from support.tasks import depth_model, figures_model, shapes_model

COCO = list(LABEL_SETS["coco80"])
EMPTY = np.full((480, 640, 3), 128, np.uint8)


@pytest.fixture
def robot(tmp_path, monkeypatch):
    """Gives the updater of a pipeline that has seen those pictures."""
    monkeypatch.setattr(trial, "_APART_NS", 0)

    def start(model, pictures, people=None, **keys):
        places = {"model_folder": str(tmp_path), "model_state": str(tmp_path / "state.json")}
        settings = replace(config(model, "cpu", timeout_s=30.0, **keys), **places)
        pipeline = stack.enter_context(Recording(settings))
        updater = stack.enter_context(closing(Updater(pipeline, people=people)))
        for picture in pictures:
            pipeline.scheduler.offer("", frame(picture))
            pipeline.scheduler.drain()
        return updater

    with ExitStack() as stack:
        yield start


@pytest.fixture
def street(shared):
    return cv2.resize(cv2.VideoCapture(str(shared / "tracking/vtest.avi")).read()[1], (640, 480))


@pytest.fixture
def version(tmp_path, yolox):
    def make(name, source=yolox, **keys):
        return manifest(shutil.copyfile(source, str(tmp_path / f"{name}.onnx")), **keys)

    return make


def swapped(label):
    return [{"person": label, label: "person"}.get(name, name) for name in COCO]


@pytest.mark.parametrize("since", [0, 5], ids=["in view", "seen earlier"])
def test_a_real_model_that_loses_the_people_is_refused(robot, version, street, since):
    updater = robot(version("first"), [street] + [EMPTY] * since)
    for name, keys in {
        "bicycle": {"labels": swapped("bicycle")},
        "truck": {"labels": swapped("truck")},
        "scaled": {"preprocess": {"scale": 1 / 255}},
    }.items():
        done, message = updater.update("", version(name, **keys)).result()
        assert not done and ("people who were seen" in message or "finds" in message), message


def test_good_models_and_a_rollback_are_accepted(robot, version, street, shared, yolox, tmp_path):
    to_half(graph := onnx.load(yolox))
    onnx.save(graph, tmp_path / "halved")
    other = {"family": "rtdetr_end_to_end", "labels": "coco80"}
    updater = robot(version("first"), [street])
    for model in (
        version("half", tmp_path / "halved"),
        version("detr", shared / "models/deimv2_atto.onnx", **other),
    ):
        done, message = updater.update("", model).result()
        assert done and "people in them" in message, message
    assert updater.roll_back("").result().done


@pytest.mark.parametrize(
    ("labels", "people", "answer"),
    [
        (["a", "person", "c"], None, "It finds 1 of the 1 people"),
        (["person", "a", "c"], None, "loses 1 of the 1 people"),
        (["a", "Person", "c"], None, "has no label `person`"),
        (["a", "picker", "c"], {"": ("person", "picker")}, "It finds 1 of the 1 people"),
    ],
)
def test_one_person_in_one_frame_is_enough(robot, tmp_path, labels, people, answer):
    updater = robot(release(tmp_path, "old", ["a", "person", "c"]), [GREY], people)
    done, message = updater.update("", release(tmp_path, "new", labels)).result()
    assert answer in message and done == ("It finds" in answer)


def test_the_scene_says_who_is_a_person(robot, tmp_path):
    updater = robot(release(tmp_path, "old", ["a", "picker", "c"]), [GREY], {"": ("picker",)})
    assert not updater.update("", release(tmp_path, "new", ["picker", "a", "c"])).result().done


@pytest.mark.parametrize(
    ("labels", "classes", "answer"),
    [
        (["person", "b", "d"], (), "Nobody has been in view, so"),
        (["c", "b", "person"], (), "as class 2, where the model that runs has it as class 0"),
        (["human", "b", "c"], (), "has no label `person`"),
        (["c", "b", "person"], ("b",), "runs now"),
    ],
)
def test_with_nobody_in_view_the_labels_decide(robot, tmp_path, labels, classes, answer):
    updater = robot(release(tmp_path, "old", ["person", "b", "c"]), [GREY], classes=classes)
    done, message = updater.update("", release(tmp_path, "new", labels)).result()
    assert answer in message and done == ("runs now" in message)


def test_an_update_keeps_the_task_and_the_unit_of_depth(robot, tmp_path):
    depth = robot(depth_model(tmp_path / "a", metric=True), [GREY])
    masks = robot(manifest(shapes_model(tmp_path / "b"), family="yolo_seg"), [GREY])
    for updater, new, answer in [
        (depth, depth_model(tmp_path / "c"), "the unit of its depth"),
        (depth, depth_model(tmp_path / "d", 11, metric=True), "on 100% of the pixels"),
        (masks, manifest(figures_model(tmp_path / "e"), family="yolo_pose"), "its task"),
        (
            masks,
            manifest(shapes_model(tmp_path / "f", radius=2), family="yolo_seg"),
            "mask differs",
        ),
    ]:
        done, message = updater.update("", new).result()
        assert answer in message and done == ("100%" in answer), message
