"""Only a new process recovers from a GPU fault, so the old one must end, and say why."""

import sys

import pytest

from support.models import LEVEL
from support.robot import image_message

NODES_WITH_A_TRAP = """
import functools, sys
import pycuda.driver as cuda
import amr_trt.ros.run as run
from amr_trt.cli.main import main

PTX = b".version 7.0\\n.target sm_75\\n.address_size 64\\n.visible .entry stop() { trap; }\\n"

class Trap:
    def enqueue(self, slot, stream):
        if slot.frame.frame_id != "warm_up":
            self.module = cuda.module_from_buffer(PTX)
            self.module.get_function("stop")(block=(1, 1, 1), stream=stream)

run.Perception = functools.partial(run.Perception, stages={"preprocess": Trap()})
sys.exit(main())
"""


@pytest.mark.gpu
def test_a_gpu_fault_publishes_nothing_and_exits_with_3(robot, yolox, pictures):
    command = [sys.executable, "-c", NODES_WITH_A_TRAP, "run", "--model", yolox]
    command += ["--optimization-level", str(LEVEL), "--ros-args", "-r", f"__ns:={robot.namespace}"]
    robot.start(command)
    heard, camera = robot.heard(), robot.camera()
    message = image_message(next(iter(pictures.values())))
    robot.until(lambda: robot.process.poll() is not None, lambda: camera.publish(message))
    assert robot.process.returncode == 3 and not heard, robot.log
    assert "amr-trt: CUDA failed" in robot.log and "Traceback" not in robot.log, robot.log


NODES_WITH_A_STAGE_THAT = """
import functools, sys, threading
import amr_trt.ros.run as run
from amr_trt import GpuFault
from amr_trt.cli.main import main

def fails(): raise GpuFault("my kernel failed.")
def hangs(): print("hanging", flush=True); threading.Event().wait()

class Stage:
    def enqueue(self, slot, stream):
        if slot.frame.frame_id != "warm_up":
            %s()

run.Perception = functools.partial(run.Perception, stages={"preprocess": Stage()})
run._CLEAN_UP_S = 1
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("does", "said"), [("fails", "my kernel failed"), ("hangs", "a frame never")]
)
def test_a_stage_that_faults_or_hangs_ends_with_3(robot, yolox, pictures, does, said):
    command = [sys.executable, "-c", NODES_WITH_A_STAGE_THAT % does, "run", "--model", yolox]
    robot.start([*command, "--backend", "cpu", "--ros-args", "-r", f"__ns:={robot.namespace}"])
    camera, message = robot.camera(), image_message(next(iter(pictures.values())))
    robot.until(
        lambda: "hanging" in robot.log or robot.process.poll(), lambda: camera.publish(message)
    )
    assert robot.interrupt() == 3 and f"amr-trt: {said}" in robot.log, robot.log
