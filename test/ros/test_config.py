import os
import resource
import subprocess
import sys

import pytest

from support.checkout import ROOT
from support.models import manifest, tiny_yolox
from support.robot import found_in, image_message


def section(node, *lines):
    return f"{node}:\n  ros__parameters:\n" + "".join(f"    {line}\n" for line in lines)


def refusal(*ros_args, model, **options):
    command = [sys.executable, "-m", "amr_trt", "run", "--model", model, "--backend", "cpu"]
    command += ["--ros-args", "-r", "__ns:=/robot", "--log-level", "error", *ros_args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT, **options)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    return done.stderr.strip().splitlines()[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (section("/**/postprocess", "scor: 0.5"), "`scor` is unknown. Did you mean `score`?"),
        (section("/**", "score: 50"), "`score` is 50; expected 0 to 1"),
        (section("/**", "rotation: 45"), "expected one of 0, 90, 180, 270"),
        (section("/**", "classes: ['9']"), "`classes` names `9`"),
        (section("/**", "source: /no/such.avi"), "`source`: "),
        (section("/**/inference", "score: 0.5"), "Move it to postprocess"),
        (section("/**/postproces", "score: 0.5"), "Did you mean `/**/postprocess`?"),
        (section("postprocess", "score: 0.5"), "does not match /robot/postprocess"),
        (section("/**", "use_sim_time: 1"), "use_sim_time"),
        (section("/**", "use_sim_time_x: true"), "Did you mean `use_sim_time`?"),
        (section("amr_trt", "score: 0.5"), "no section is for our nodes"),
        (section("/**", "cameras: [front]", "frnt: {rotation: 90}"), "Did you mean `front`?"),
        (section("/**", "cameras: [a b]"), "cannot be part of a topic's name"),
        (section("/**", "score: 0.5", "score: 0.6"), "`score` appears twice"),
        ("/**:\n  ros_parameters:\n    score: 0.5\n", "Did you mean `ros__parameters`?"),
    ],
)
def test_a_bad_config_stops_start_up_and_names_the_file(tmp_path, text, message):
    (path := tmp_path / "robot.yaml").write_text(text)
    line = refusal("--params-file", str(path), model=tiny_yolox(tmp_path))
    assert message in line and str(path) in line


def test_a_setting_that_would_miss_its_node_is_refused(tmp_path):
    model, shipped = tiny_yolox(tmp_path), str(ROOT / "config/perception.yaml")
    renamed = refusal("--params-file", shipped, "-r", "postprocess:__node:=post", model=model)
    assert "Did you mean `/**/post`?" in renamed
    assert "`postprocess`?" in refusal("-p", "postproces:score:=0.9", model=model)


def test_a_model_that_failed_its_accuracy_gate_does_not_drive(tmp_path):
    model = manifest(tiny_yolox(tmp_path), accuracy={"passed": False})
    assert "failed its accuracy gate" in refusal(model=model)
    assert "failed its accuracy gate" in refusal(model=str(tmp_path / "tiny.onnx"))


def test_real_time_priority_that_is_not_permitted(tmp_path):
    def as_a_plain_user():
        import ctypes

        resource.setrlimit(resource.RLIMIT_RTPRIO, (0, 0))
        if os.geteuid() == 0:
            ctypes.CDLL(None).prctl(24, 23, 0, 0, 0)  # PR_CAPBSET_DROP, CAP_SYS_NICE

    arguments = "-p", "realtime_priority:=50"
    line = refusal(*arguments, model=tiny_yolox(tmp_path), preexec_fn=as_a_plain_user)
    assert "not permitted" in line and "rtprio" in line


def test_several_cameras_and_models(robot, backend, yolox, shared, pictures, tmp_path):
    (path := tmp_path / "robot.yaml").write_text(
        section(
            "/**/preprocess",
            "cameras: [front, yard]",
            "front: {topic: my/image}",
            f"yard: {{source: {shared}/tracking/vtest.avi, models: [people], max_rate_hz: 3}}",
        )
        + section("/**/inference", "models: [people, things]", "people: {priority: 1}")
        + section("/**/postprocess", "score: 0.3", "people: {classes: [person]}")
        + section("/**/planner", "speed: 3")
    )
    robot.run(yolox, "--params-file", str(path), backend=backend)
    camera, message = robot.camera("my/image"), image_message(next(iter(pictures.values())))
    things = found_in(robot.ask(camera, message, "front/things/detections"))
    people = found_in(robot.ask(camera, message, "front/people/detections"))
    assert people == [each for each in things if each[0] == "person"] != things
    yard = robot.heard("yard/people/detections")
    robot.until(lambda: len(yard) > 2)
    assert {label for reply in yard for label, _, _ in found_in(reply)} == {"person"}
    assert yard[0].header.frame_id == "yard" and yard[0].header.stamp != yard[1].header.stamp
    assert not robot.node.count_publishers(f"{robot.namespace}/yard/things/detections")
    assert robot.interrupt() == 0
