"""What another node on the network can read of ours, and what it can change."""

from pathlib import Path

import pytest
import yaml
from lifecycle_msgs.msg import Transition
from rcl_interfaces.msg import ParameterEvent
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter

from amr_trt import UserError
from amr_trt.core.backend import STAGES
from amr_trt.ros.config_file import read_config
from amr_trt.ros.middleware.start import init_ros
from support.fleet import release

CONFIGURE, CLEANUP = Transition.TRANSITION_CONFIGURE, Transition.TRANSITION_CLEANUP
ADDRESS = "rtsp://me:SECRET@127.0.0.1:1/SECRET?p=SECRET"


@pytest.fixture
def start(robot, tmp_path):
    def start(**values):
        values = {"model": release(tmp_path, "a"), "backend": "cpu", "autostart": False, **values}
        return robot.host(values)

    return start


def with_code(folder, name):
    """A manifest whose family leaves a file behind when it runs."""
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    return release(folder, name, family="own.py:Own")


def test_trust_is_fixed_across_a_cleanup(robot, start, tmp_path):
    inference = start(models=["people"], model_folder=str(tmp_path)).nodes[1]
    for transition in CONFIGURE, CLEANUP:
        assert all(robot.transition(node, transition) for node in STAGES)
    lists = {key: ["/other"] for key in ("trusted_keys", "plugins", "people.plugins")}
    for key, value in {**lists, "model_folder": "/", "model_state": "/other"}.items():
        before = inference.get_parameter(key).value
        assert not robot.set("inference", precision="fp32", **{key: value}).successful
        changes = [Parameter(key, value=new).to_parameter_msg() for new in (value, None)]
        request = SetParameters.Request(parameters=changes)
        answer = robot.call(SetParameters, "inference/set_parameters", request)
        assert not any(result.successful for result in answer.results)
        assert inference.get_parameter(key).value == before
    assert robot.set("inference", precision="fp32", model=release(tmp_path, "b")).successful
    assert robot.transition("inference", CONFIGURE)


def test_another_node_cannot_name_code(robot, start, tmp_path):
    start(models=["people"])
    for key in "model", "int8_model", "people.model":
        assert "is code" in robot.set("inference", **{key: with_code(tmp_path, "b")}).reason
    (tmp_path / "c.plan").touch()
    for engine in str(tmp_path / "c.plan"), release(tmp_path, "c", source="c.plan"):
        assert "is code" in robot.set("inference", model=engine).reason
    assert robot.set("inference", model=(late := release(tmp_path, "late"))).successful
    assert with_code(tmp_path, "late") == late
    assert not robot.transition("inference", CONFIGURE) and not (tmp_path / "ran").exists()

    writes = f"gst://videotestsrc ! filesink location={tmp_path}/fleet.pub"
    assert "only start-up" in robot.set("preprocess", source=writes).reason
    assert robot.set("preprocess", source="gst://videotestsrc is-live=true").successful


def test_code_that_was_named_at_start_up_can_be_named_again(robot, start, tmp_path):
    start(model=(own := with_code(tmp_path, "own")))
    for model in release(tmp_path, "b"), own:
        assert robot.set("inference", model=model).successful
    robot.transition("inference", CONFIGURE)
    assert Path(tmp_path, "ran").exists()


def test_parameters_and_their_events_show_no_secret(robot, start):
    events = robot.heard("/parameter_events", ParameterEvent)
    ours = start(cameras=["front"], int8_model=ADDRESS, **{"front.source": ADDRESS})
    shown = ours.nodes[0].get_parameter("front.source").value
    assert shown == "rtsp://127.0.0.1:1/***"
    assert "SECRET" not in ours.nodes[1].get_parameter("int8_model").value

    def source():
        return ours._settings.unchecked().cameras[0].source

    assert robot.set("preprocess", **{"front.source": shown}).successful and source() == ADDRESS
    assert "parameter file" in robot.set("preprocess", source=ADDRESS).reason
    other = {"front.source": "rtsp://127.0.0.1:2/SECRET"}
    robot.until(lambda: "127.0.0.1:2" in str(events), lambda: robot.set("preprocess", **other), 0.1)
    assert source() == other["front.source"]
    assert "SECRET" not in str(events) + ours.nodes[0].get_parameter("front.source").value


@pytest.mark.parametrize("words", ["-p source={}", "-p source:='{}", "source:={}", "-r image:={}"])
def test_arguments_that_ros_refuses_are_not_quoted_whole(words, capfd):
    with pytest.raises(UserError, match="ROS refuses") as caught:
        init_ros(["--ros-args", *words.format(ADDRESS).split()])
    assert "SECRET" not in f"{caught.value!r} {capfd.readouterr()}"


@pytest.mark.parametrize("keys", [{"width": ADDRESS}, {f"source:{ADDRESS}": 1}, {"fps": [ADDRESS]}])
def test_an_address_in_the_wrong_place_is_not_quoted_whole(keys, tmp_path):
    path = tmp_path / "robot.yaml"
    path.write_text(yaml.safe_dump({"/**/preprocess": {"ros__parameters": keys}}))
    with pytest.raises(UserError) as caught:
        read_config(path, "", {})
    assert "SECRET" not in str(caught.value)
