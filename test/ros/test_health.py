"""The pipeline's side of its link with the watchdog, whose part the test plays."""

import array
import signal
import sys
import time

import cv2
import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticArray
from rosgraph_msgs.msg import Clock
from std_srvs.srv import SetBool

from amr_trt.core.health import CAMERA, MODEL, Fault, Health, Order, Part, State
from amr_trt.ros import link
from support.images import in_bits, wall_and_floor
from support.models import manifest, tiny_yolox
from support.networks import CHAIN_SCORE, chain
from support.pipelines import as_variant
from support.robot import found_in, image_message

ROOM = wall_and_floor(101)


def health(robot, condition, meanwhile=lambda: None):
    heard = robot.heard(link.HEALTH_TOPIC, DiagnosticArray)
    heard.clear()

    def latest():
        return next(filter(condition, map(link.unpack_health, heard)), None)

    return robot.until(latest, meanwhile, 0.05)


def has(fault):
    return lambda health: any(part.fault is fault for part in health.parts)


def filming(robot, stamp=None):
    camera, message = robot.camera(), image_message(ROOM)

    def send():
        message.header.stamp = stamp or robot.node.get_clock().now().to_msg()
        message.data[0] = (message.data[0] + 1) % 100
        message.data[1] = (message.data[1] + (not message.data[0])) % 100  # Or it would loop.
        camera.publish(message)

    return send


def test_records_survive_the_wire_and_strangers_are_refused():
    order = Order("hot", "int8", 7.5, 1, True)
    parts = (
        Part(CAMERA, "", State.STALE, Fault.SILENT, "No frames.", False, 3),
        Part(MODEL, "people", State.OK, precision="int8", variants=("fp16", "int8")),
    )
    assert link.unpack_order(link.pack_order(order)) == order
    whole = Health(parts, order, True)
    assert link.unpack_health(link.pack_health(whole)) == whole
    for stranger in (DiagnosticArray(), link.pack_order(Order(max_rate_hz=float("nan")))):
        for unpack in (link.unpack_order, link.unpack_health):
            with pytest.raises(ValueError, match="it"):
                unpack(stranger)


def test_orders_apply_and_outlast_their_watchdog(robot, tmp_path):
    (tmp_path / "int8").mkdir()
    original = manifest(chain(tmp_path))
    int8 = as_variant(chain(tmp_path / "int8", int8=True), original)
    robot.run(original, int8_model=int8, require_cheaper=False, watchdog_timeout_s=0.5)
    send, results = filming(robot), robot.heard()
    assert health(robot, lambda h: h.seeing, send).parts[1].variants == ("fp16", "int8")
    robot.spin(1, send)
    assert "watchdog" not in robot.status("inference", meanwhile=send).message

    rung = robot.node.create_publisher(DiagnosticArray, link.RUNG_TOPIC, link.QOS)
    robot.until(lambda: "Ignored a message" in robot.log, lambda: rung.publish(DiagnosticArray()))

    def order(wanted):
        def both():
            send()
            rung.publish(link.pack_order(wanted))

        return health(robot, lambda h: h.order == wanted, both)

    def score_becomes(score):
        results.clear()
        near = pytest.approx(score, abs=0.001)
        robot.until(lambda: results and found_in(results[-1])[0][1] == near, send, 0.05)

    assert order(Order("hot", "int8", 2.0)).parts[1].precision == "int8"
    score_becomes(CHAIN_SCORE)
    lost = robot.status("inference", lambda s: "watchdog has been silent" in s.message, send)
    assert lost.level == lost.WARN
    score_becomes(CHAIN_SCORE)
    robot.status(
        "postprocess", lambda s: any("rate_lim" in v.key and int(v.value) for v in s.values)
    )
    assert order(Order("cool")).parts[1].precision == "fp16"
    score_becomes(CHAIN_SCORE + 0.0032)


def test_standby_silence_and_a_stopped_process(robot, tmp_path):
    robot.run(tiny_yolox(tmp_path), timeout_s=0.5, hang_timeout_s=1.0)
    send = filming(robot)
    health(robot, lambda h: h.seeing, send)
    assert robot.call(SetBool, "standby", SetBool.Request(data=True)).success
    robot.spin(1)
    docked = health(robot, lambda h: h.standby)
    assert {part.state for part in docked.parts} == {State.PAUSED} and not docked.seeing
    assert robot.status("preprocess").level == robot.status("preprocess: camera").level == b"\0"
    robot.spin(0.3, send)
    assert health(robot, lambda h: True).parts == docked.parts
    assert robot.call(SetBool, "standby", SetBool.Request(data=False)).success
    health(robot, lambda h: h.seeing, send)

    robot.process.send_signal(signal.SIGSTOP)
    time.sleep(1.5)
    robot.process.send_signal(signal.SIGCONT)
    health(robot, lambda h: h.seeing, send)
    status = robot.status("preprocess: camera", lambda s: s.level == s.ERROR)
    assert {v.key: v.value for v in status.values}["fault"] == "silent"
    assert robot.interrupt() == 0


def test_a_paused_clock_raises_no_alarm(robot, tmp_path):
    robot.run(tiny_yolox(tmp_path), use_sim_time=True, timeout_s=1.0)
    clock, now = robot.node.create_publisher(Clock, "/clock", 1), Clock()
    send = filming(robot, now.clock)

    def tick():
        now.clock.nanosec = (now.clock.nanosec + 50_000_000) % 10**9
        now.clock.sec += not now.clock.nanosec
        clock.publish(now)

    robot.until(clock.get_subscription_count)
    health(robot, lambda h: h.seeing and h.parts[0].completed > 10, lambda: (tick(), send()))
    robot.spin(2.5)
    assert health(robot, lambda h: True).seeing
    health(robot, has(Fault.SILENT), tick)


NODES_WITH_A_STAGE = """
import functools, os, sys, threading, time
import amr_trt.ros.run as run
from amr_trt import GpuFault
from amr_trt.cli.main import main

def fails(): raise GpuFault("CUDA failed.")
def hangs(): threading.Event().wait()

class Stage:
    def enqueue(self, slot, stream):
        while not os.path.exists({go!r}):
            time.sleep(0.05)
        if slot.frame.frame_id != "warm_up":
            {does}()

run.Perception = functools.partial(run.Perception, stages={{"preprocess": Stage()}})
sys.exit(main())
"""


@pytest.mark.parametrize(("does", "fault"), [("fails", Fault.GPU_ERROR), ("hangs", Fault.GPU_HUNG)])
def test_health_speaks_from_start_up_to_a_fatal_call(robot, tmp_path, does, fault):
    script = NODES_WITH_A_STAGE.format(go=str(tmp_path / "go"), does=does)
    command = [sys.executable, "-c", script, "run", "--model", tiny_yolox(tmp_path)]
    command += ["--backend", "cpu", "--ros-args", "-r", f"__ns:={robot.namespace}"]
    robot.start([*command, "-p", "hang_timeout_s:=3.0"])
    if does == "fails":  # A long warm-up would excuse a hang for long.
        starting = health(robot, lambda h: "Warming up" in h.parts[1].reason)
        assert {part.state for part in starting.parts} == {State.STARTING} and not starting.seeing
        assert "Warming up" in robot.status("inference: model").message
    (tmp_path / "go").touch()
    assert not health(robot, has(fault), filming(robot)).seeing
    assert robot.process.wait(60) == 3 and "Traceback" not in robot.log


def test_a_camera_in_the_process_is_watched_and_comes_back_from_standby(robot, tmp_path):
    video = cv2.VideoWriter(
        str(tmp_path / "stuck.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 30, (64, 64)
    )
    for _ in range(300):
        video.write(ROOM)
    video.release()
    robot.run(tiny_yolox(tmp_path), source=str(tmp_path / "stuck.avi"), frozen_s=0.5)
    before = health(robot, has(Fault.FROZEN)).parts[0].completed
    for standby in (True, False):
        assert robot.call(SetBool, "standby", SetBool.Request(data=standby)).success
        health(robot, lambda h: h.standby == standby)  # noqa: B023
    assert health(robot, has(Fault.FROZEN)).parts[0].completed > before
    assert robot.interrupt() == 0 and "Traceback" not in robot.log


def test_a_short_video_that_starts_again_is_no_loop_of_old_buffers(robot, tmp_path):
    pictures = [np.roll(ROOM, 2 * number, axis=0) for number in range(7)]
    video = cv2.VideoWriter(
        str(tmp_path / "short.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (64, 64)
    )
    for picture in pictures:
        video.write(picture)
    video.release()
    robot.run(tiny_yolox(tmp_path), source=str(tmp_path / "short.avi"), frozen_s=1.0)
    assert health(robot, lambda h: h.parts[0].completed > 60).seeing


def test_bit_depth_is_asked_for_and_then_reaches_the_model(robot, tmp_path):
    robot.run(manifest(chain(tmp_path)), frozen_s=0.0, max_age_s=0.0, covered_s=0.5)
    camera, message = robot.camera(), image_message(ROOM, "mono16")
    message.data = array.array("B", in_bits(wall_and_floor(100), 10).data.tobytes())
    failed = health(robot, has(Fault.BIT_DEPTH), lambda: camera.publish(message))
    assert not failed.seeing and "`bit_depth`" in failed.parts[0].reason
    robot.interrupt()
    robot.run(manifest(chain(tmp_path)), frozen_s=0.0, max_age_s=0.0, bit_depth=10)
    assert found_in(robot.ask(camera, message))[0][1] == pytest.approx(CHAIN_SCORE, abs=0.001)
