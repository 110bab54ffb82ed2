"""Cleanup frees a pipeline at once, with no help from the collector, whatever was turned on."""

import gc
import time
import weakref
from dataclasses import replace
from pathlib import Path
from types import FrameType
from urllib.request import Request, urlopen

import pytest
from rcl_interfaces.srv import SetParametersAtomically
from rclpy.lifecycle import TransitionCallbackReturn
from rclpy.parameter import Parameter
from sensor_msgs.msg import Image, PointCloud2
from std_srvs.srv import Trigger

from ros.test_lidar_nodes import PLANAR, SPINNING, WALL, LidarDriver
from sources.media import write_video
from support.fleet import GREY, release
from support.isolation import free_port
from support.models import LEVEL, brightest_channel
from support.robot import image_message
from support.scene_drivers import Drivers
from support.scenes import Camera, Thing

CAMERA = Camera(width=64, height=64)
LABELS = ["a", "person", "c"]
UNWATCHED = {"max_age_s": 0.0, "covered_s": 0.0, "frozen_s": 0.0, "timeout_s": 60.0}


@pytest.fixture
def start(robot, backend, monkeypatch, tmp_path):
    monkeypatch.setenv("AMR_TRT_STATE", str(tmp_path / "kept"))

    def start(**values):
        values = {"backend": backend, "optimization_level": LEVEL, **UNWATCHED, **values}
        robot.callback(gc.enable)
        gc.disable()
        return robot.host(values)

    return start


def go(perception, *transitions):
    for transition in transitions:
        for node in perception.nodes:
            assert getattr(node, f"trigger_{transition}")() == TransitionCallbackReturn.SUCCESS


def held_by(perception):
    """Weak references to all that is large, by name."""
    wiring = perception._wiring
    pipeline, pool = wiring.pipeline, wiring.pipeline.scheduler.pool
    things = {"wiring": wiring, "pipeline": pipeline, "backend": pipeline.backend}
    things |= {f"buffer {number}": each.array for number, each in enumerate(pool._own)}
    for name, lane in pipeline.lanes.items():
        things |= {f"{name} runner": lane.runner, f"{name} slot": lane.runner.slots[0]}
    if wiring.scenes:
        things["perceiver"] = wiring.scenes.robot.perceiver
    return {name: weakref.ref(thing) for name, thing in things.items()}


def alive(references):
    return [name for name, reference in references.items() if reference() is not None]


def in_cycles():
    """The calls and the objects of ours that only the collector would free."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    garbage, gc.garbage[:] = list(gc.garbage), []
    calls = {each.f_code.co_name for each in garbage if isinstance(each, FrameType)}
    ours = {type(each).__name__ for each in garbage if "amr_trt" in str(type(each).__module__)}
    return sorted(calls), sorted(ours)


def assert_cleanup_frees(robot, perception, use):
    """Twice, since a pipeline that follows a cleanup must work and be freed too."""
    for _ in range(2):
        use()
        held = held_by(perception)
        assert "buffer 0" in held
        go(perception, "deactivate", "cleanup")
        # The executor holds what it waits on until it next wakes, and a thread takes time to end.
        give_up_s = time.monotonic() + 10
        while (left := alive(held)) and time.monotonic() < give_up_s:
            robot.spin(0.1)
        assert not left, f"{left} are alive, and cycles hold: {in_cycles()}"
        assert perception.error is None
        go(perception, "configure", "activate")
    assert_closing_ends_the_nodes(robot, perception)


def assert_closing_ends_the_nodes(robot, perception):
    """One forgotten handle keeps a node, and with it the middleware's threads, past our exit."""
    ours = {(node.get_name(), robot.namespace) for node in perception.nodes}
    assert ours <= set(robot.node.get_node_names_and_namespaces())
    for node in perception.nodes:
        robot.executor.remove_node(node)
    perception.close()
    robot.until(lambda: ours.isdisjoint(robot.node.get_node_names_and_namespaces()))
    assert {node.state for node in perception.nodes} == {"finalized"}


def test_with_a_topic(robot, start, tmp_path):
    perception, camera = start(model=release(tmp_path, "first")), robot.camera()
    assert_cleanup_frees(robot, perception, lambda: robot.ask(camera, image_message(GREY)))


def test_with_a_camera_in_the_process(robot, start, tmp_path):
    video = write_video(tmp_path / "camera.avi", 30, fps=20)
    perception = start(
        model=release(tmp_path, "first"), source=str(video), incident_folder=str(tmp_path / "saved")
    )
    outputs = robot.heard(), robot.heard("image", Image)

    def use():
        for heard in outputs:
            heard.clear()
        robot.until(lambda: min(map(len, outputs)) > 2)

    assert_cleanup_frees(robot, perception, use)


def test_with_scenes_the_overlay_the_recorder_telemetry_and_updates(robot, start, tmp_path):
    (folder := tmp_path / "models").mkdir()
    port, update = free_port(), Path(release(folder, "second", LABELS)).name
    perception = start(
        models=["things", "floor"],
        **{"things.model": release(tmp_path, "first", LABELS), "things.priority": 1},
        **{"floor.model": brightest_channel(tmp_path)},
        **dict.fromkeys(("track", "depth", "detections_3d", "obstacles", "speed_limit"), True),
        infer_every=2,
        incident_folder=str(tmp_path / "saved"),
        metrics_port=port,
        view_port=(view_port := free_port()),
        mask_people=True,
        model_folder=str(folder),
    )
    drivers, shot = Drivers(robot.node, CAMERA), CAMERA.render([Thing(3, 0)])
    outputs = robot.heard("obstacles", PointCloud2), robot.heard("things/overlay", Image)
    request = SetParametersAtomically.Request(
        parameters=[Parameter("model", value=update).to_parameter_msg()]
    )

    def send():
        drivers.send(replace(shot, stamp_ns=time.time_ns()), shot.picture // 2)  # White gives NaN.

    def use():
        for heard in outputs:
            heard.clear()
        urlopen(Request(f"http://127.0.0.1:{view_port}/state", headers={"X-Viewer": "a"})).close()
        robot.until(lambda: all(outputs), send, 0.05)
        drivers.image.publish(Image(width=64, height=64, step=192, encoding="bgr8"))  # Malformed.
        answer = robot.call(SetParametersAtomically, "things/update_model", request, send).result
        assert answer.successful, answer.reason
        assert robot.call(Trigger, "save_incident", Trigger.Request(), send).success
        robot.call(Trigger, "obstacles/reset", Trigger.Request())
        with urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            assert b"amr_trt_latency_seconds_count" in page.read()

    assert_cleanup_frees(robot, perception, use)


def test_with_lidars(robot, start, tmp_path):
    on = {"lidars": ["a", "b"], "obstacles": True, "odom_frame": "", "lidar_max_age_s": 0.0}
    port, model = free_port(), release(tmp_path, "first", LABELS)
    perception = start(model=model, incident_folder=str(tmp_path / "in"), metrics_port=port, **on)
    kinds = {"a": SPINNING, "b": PLANAR}
    lidars = [LidarDriver(robot.node, kind, f"{n}/lidar", [WALL]) for n, kind in kinds.items()]
    outputs = [robot.heard(f"{name}/lidar/obstacles", PointCloud2) for name in kinds]

    def use():
        for lidar, heard in zip(lidars, outputs, strict=True):
            heard.clear()
            robot.until(heard.__len__, lidar.send, 0.1)
            lidar.out.publish(lidar.turn.message()[:-400])  # Malformed.
        robot.spin(0.3)
        with urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            assert b'kind="lidar",name="b"' in page.read()

    assert_cleanup_frees(robot, perception, use)
