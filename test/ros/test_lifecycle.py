import os
import random

import numpy as np
import pytest
from lifecycle_msgs.msg import Transition
from rclpy.parameter import Parameter

from amr_trt import Perception
from amr_trt.core.backend import STAGES
from support.models import tiny_yolox
from support.robot import found_in, image_message

GREY = np.full((64, 64, 3), 100, np.uint8)
CONFIGURE, CLEANUP = Transition.TRANSITION_CONFIGURE, Transition.TRANSITION_CLEANUP
ACTIVATE, DEACTIVATE = Transition.TRANSITION_ACTIVATE, Transition.TRANSITION_DEACTIVATE
LEADS_TO = {
    ("unconfigured", CONFIGURE): "inactive",
    ("inactive", ACTIVATE): "active",
    ("inactive", CLEANUP): "unconfigured",
    ("active", DEACTIVATE): "inactive",
}


def test_transitions_in_any_order_under_load(robot, backend, yolox, pictures):
    robot.run(yolox, backend=backend, autostart=False)
    camera, message = robot.camera(), image_message(next(iter(pictures.values())))
    states, chance = dict.fromkeys(STAGES, "unconfigured"), random.Random(0)
    assert [robot.state(node) for node in STAGES] == list(states.values())

    def go(node, transition):
        expected = LEADS_TO.get((states[node], transition))
        assert robot.transition(node, transition, lambda: camera.publish(message)) == bool(expected)
        states[node] = expected or states[node]
        assert robot.state(node) == states[node]

    results = []
    for _ in range(2):
        for transitions in ([CONFIGURE, ACTIVATE], [DEACTIVATE, CLEANUP]):
            for _ in range(12):
                go(
                    chance.choice(STAGES),
                    chance.choice([CONFIGURE, CLEANUP, ACTIVATE, DEACTIVATE, 99]),
                )
            for node in chance.sample(STAGES, 3):
                for transition in transitions:
                    go(node, transition)
            if ACTIVATE in transitions:
                results.append(found_in(robot.ask(camera, message)))
    assert results[0] == results[1] != []
    assert "Refused transition" in robot.log
    assert robot.interrupt() == 0 and "Traceback" not in robot.log


@pytest.mark.parametrize("node", STAGES)
def test_deactivating_any_node_stops_the_results(robot, tmp_path, node):
    robot.run(tiny_yolox(tmp_path))
    camera, message = robot.camera(), image_message(GREY)
    robot.ask(camera, message)
    assert robot.transition(node, DEACTIVATE, lambda: camera.publish(message))
    message.header.stamp.sec = -1
    settled = f"{node} is inactive"  # A report from during the transition can arrive first.
    status = robot.status(node, lambda s: settled in s.message, lambda: camera.publish(message))
    robot.spin(0.3, lambda: camera.publish(message))
    assert status.level == status.WARN
    assert robot.transition(node, ACTIVATE)
    robot.ask(camera, message)
    assert all(reply.header.stamp.sec > 0 for reply in robot.heard())


def test_a_failed_configure_logs_its_cause_and_can_be_tried_again(robot, tmp_path):
    model = tiny_yolox(tmp_path)
    robot.run(str(tmp_path / "tinny.onnx"), autostart=False)
    assert not robot.transition("inference", CONFIGURE)
    assert robot.state("inference") == "unconfigured"
    assert "Cannot configure" in robot.log and os.path.basename(model) in robot.log
    assert robot.set("inference", model=model).successful
    assert robot.transition("inference", CONFIGURE)


def test_silence_lists_the_image_topics_that_exist(robot, tmp_path):
    robot.run(tiny_yolox(tmp_path), use_sim_time=True)
    robot.camera("front/image_raw")
    status = robot.status("preprocess", lambda s: s.level == s.ERROR and "front" in s.message)
    assert f"No frames from {robot.namespace}/image" in status.message
    robot.until(lambda: f"{robot.namespace}/front/image_raw" in robot.log)


def test_frames_that_give_no_result_are_an_error(robot, tmp_path):
    robot.run(tiny_yolox(tmp_path))
    camera, white = robot.camera(), image_message(GREY + 155)
    robot.heard()
    status = robot.status(
        "postprocess", lambda s: s.level == s.ERROR, lambda: camera.publish(white)
    )
    assert "no result" in status.message and "NaN" in robot.log and not robot.heard()


def test_in_a_users_executor_with_their_own_stage(robot, tmp_path):
    class Own:
        def enqueue(self, slot, stream):
            slot.write_detections([[1, 2, 5, 8, slot.read("output").max(), 2]])

    overrides = [Parameter("model", value=tiny_yolox(tmp_path)), Parameter("backend", value="cpu")]
    options = {"context": robot.context, "namespace": robot.namespace, "ros_args": []}
    with Perception(
        stages={"postprocess": Own()}, parameter_overrides=overrides, **options
    ) as ours:
        for node in ours.nodes:
            robot.executor.add_node(node)
        reply = robot.ask(robot.camera(), image_message(GREY))
        assert robot.state("inference") == "active"
        for node in ours.nodes:
            robot.executor.remove_node(node)
    assert found_in(reply) == [("2", pytest.approx(0.9), [1, 2, 5, 8])]
