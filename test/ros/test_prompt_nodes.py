"""Prompts as a parameter that changes while the nodes run."""

import json

from rcl_interfaces.srv import GetParameters
from rclpy.parameter import parameter_value_to_python
from std_srvs.srv import Trigger

from amr_trt.cli.main import main
from support.detector import square_detector
from support.owl import RED, tiny_owl
from support.robot import found_in, image_message

PATIENT = {"timeout_s": 60.0, "max_age_s": 0.0, "frozen_s": 0.0, "covered_s": 0.0}


def test_prompts_change_unless_the_scene_relies_on_one(robot, tmp_path):
    values = {"model": tiny_owl(tmp_path), "prompts": ["person=green", "box=red"], **PATIENT}
    robot.host(values | {"backend": "cpu", "speed_limit": True, "track": True, "infer_every": 50})
    camera = robot.camera()

    def labels():
        return {found.label for found in found_in(robot.ask(camera, image_message(RED)))}

    assert labels() == {"box"}
    assert robot.set("postprocess", prompts=["navy", "person=green", "crate=red"]).successful
    assert labels() == labels() == {"crate"}
    for change, reason in [
        ({"prompts": ["box=red"]}, "`people_classes` has `person`"),
        ({"prompts": [""]}, "`prompts` is empty"),
        ({"prompts": ["person=redredredredred"]}, "Use fewer words"),
        ({"class_scores": ["person=0.9"]}, "would hide every person"),
    ]:
        assert reason in robot.set("postprocess", **change).reason
    assert labels() == {"crate"}
    both = {"prompts": ["person=green", "box=red"], "class_scores": ["box=0.99"]}
    assert robot.set("postprocess", **both).successful
    assert labels() == set()


def read(robot, *names):
    request = GetParameters.Request(names=names)
    values = robot.call(GetParameters, "postprocess/get_parameters", request).values
    return [*map(parameter_value_to_python, values)]


def test_score_reads_as_the_number_in_force(robot, tmp_path):
    robot.host({"model": tiny_owl(tmp_path), "prompts": ["red"], "backend": "cpu", **PATIENT})
    assert read(robot, "score") == [0.1]
    for score, number in ((0.25, 0.25), ("auto", 0.1)):
        assert robot.set("postprocess", score=score).successful
        assert read(robot, "score") == [number]


def test_a_model_has_its_own_score_only_where_that_differs(robot, tmp_path):
    models = {"models": ["a", "b"], "a.model": tiny_owl(tmp_path), "a.prompts": ["red"]}
    robot.host({"model": square_detector(tmp_path), "backend": "cpu", **models, **PATIENT})
    assert read(robot, "score", "a.score", "b.score") == [0.25, 0.1, None]
    assert robot.set("postprocess", score=0.4).successful
    assert read(robot, "score", "a.score", "b.score") == [0.4, None, None]


def two_owls(robot, tmp_path, **more):
    values = {"model": tiny_owl(tmp_path), "backend": "cpu", "speed_limit": True, **PATIENT}
    values |= {"models": ["a", "b"], "object_models": ["a", "b"]}
    values |= {"a.prompts": ["person=green", "box=red"], "b.prompts": ["person=green", "cart=red"]}
    robot.host(values | {"class_ranges_m": ["cart=2:8"], **more})


def test_a_change_is_judged_by_all_the_detectors_together(robot, tmp_path):
    two_owls(robot, tmp_path)

    def change(key, **values):
        return robot.set("postprocess", **{f"{n}.{key}": v for n, v in values.items()}).reason

    assert "`person`" in change("prompts", a=["box=red"], b=["cart=red"])
    assert "leaves out `person`" in change("classes", a=["box"], b=["cart"])
    assert "hide every cart" in change("class_scores", b=["cart=0.99"])
    assert not change("prompts", a=["cart=red"], b=["person=green"])  # They swap their jobs.
    assert "`person`" in change("prompts", b=["navy"])  # No frame has shown the swap yet.


def test_an_incident_tells_its_prompts_apart_and_takes_another_model(robot, tmp_path, capsys):
    two_owls(robot, tmp_path, incident_folder=str(tmp_path), incident_s=600.0)
    camera = robot.camera()
    for topic in ("a/detections", "b/detections"):
        robot.ask(camera, image_message(RED), topic)
    path = robot.call(Trigger, "save_incident", Trigger.Request()).message

    def replayed(*flags):
        main(["replay", path, "--out", str(tmp_path / "out"), "--overwrite", "--json", *flags])
        return json.loads(capsys.readouterr().out)["incident"]

    assert (first := replayed())["reproduced"] and "prompts" not in first["text"]
    assert "had other prompts: person=green, box=red" in replayed("--prompts", "red")["text"]
    replayed("--model", f"b={square_detector(tmp_path)}")
    assert json.loads((tmp_path / "out/b/run.json").read_text())["settings"]["score"] == 0.25
