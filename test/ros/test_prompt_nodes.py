"""Prompts as a parameter that changes while the nodes run."""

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
