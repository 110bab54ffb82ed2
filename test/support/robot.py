"""The nodes in a process of their own, and the rest of a robot in this one."""

import array
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import SetParametersAtomically
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from amr_trt.ros.middleware.start import private_context
from amr_trt.ros.perception import Perception
from amr_trt.ros.probes.typed import read_detections, serialized
from support.checkout import ROOT
from support.images import encode
from support.models import LEVEL

PATIENCE_S = 90
_stamps = count(1)


def image_message(picture, encoding="bgr8", **options):
    sent = encode(picture, encoding, **options)
    message = Image(width=sent.width, height=sent.height, step=sent.step, encoding=encoding)
    message.is_bigendian, message.data = int(sent.big_endian), array.array("B", sent.data.tobytes())
    message.header.frame_id = "front_optical"
    return message


def found_in(message):
    return read_detections(serialized(message))


class Robot(ExitStack):
    def __init__(self):
        super().__init__()
        self.namespace = f"/test_{uuid.uuid4().hex[:8]}"
        self.context = private_context(self)
        self.node = rclpy.create_node("robot", namespace=self.namespace, context=self.context)
        self.callback(self.node.destroy_node)
        self.executor = SingleThreadedExecutor(context=self.context)
        self.executor.add_node(self.node)
        self.process, self._heard, self._clients = None, {}, {}
        self._statuses = self.heard("/diagnostics", DiagnosticArray)

    def run(self, model, *ros_args, **parameters):
        command = [sys.executable, "-m", "amr_trt", "run", "--model", model, "--ros-args"]
        command += ["-r", f"__ns:={self.namespace}", *ros_args]
        for key, value in {"backend": "cpu", "optimization_level": LEVEL, **parameters}.items():
            command += ["-p", f"{key}:={json.dumps(value)}"]
        return self.start(command)

    def start(self, command, **options):
        self._log = Path(self.enter_context(tempfile.TemporaryDirectory())) / "log"
        with self._log.open("w") as log:
            options = {"cwd": ROOT, "stdout": log, "stderr": log, **options}
            self.process = subprocess.Popen(command, start_new_session=True, **options)
        self.callback(self.interrupt)
        return self

    def host(self, values, **options):
        """The nodes in this process, on our executor."""
        ours = Perception(
            parameter_overrides=[Parameter(key, value=value) for key, value in values.items()],
            context=self.context,
            namespace=self.namespace,
            ros_args=[],
            **options,
        )
        self.enter_context(ours)
        for node in ours.nodes:
            self.executor.add_node(node)
            self.callback(self.executor.remove_node, node)
        return ours

    def interrupt(self):
        """As Ctrl-C does: to the whole group."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
        try:
            return self.process.wait(30)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            raise

    @property
    def log(self):
        return self._log.read_text() if self.process else ""

    def heard(self, topic="detections", kind=Detection2DArray):
        if topic not in self._heard:
            self._heard[topic] = []
            self.node.create_subscription(kind, topic, self._heard[topic].append, 100)
        return self._heard[topic]

    def camera(self, topic="image", kind=Image, qos=1):
        return self.node.create_publisher(kind, topic, qos)

    def until(self, condition, meanwhile=lambda: None, every_s=1.0):
        give_up, again = time.monotonic() + PATIENCE_S, 0
        while not (value := condition()):
            assert time.monotonic() < give_up, self.log
            assert self.process is None or self.process.poll() is None or condition(), self.log
            if time.monotonic() > again:
                meanwhile()
                again = time.monotonic() + every_s
            self.executor.spin_once(0.02)
        return value

    def spin(self, seconds, meanwhile=lambda: None, every_s=0.05):
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() > end, meanwhile, every_s)

    def ask(self, camera, message, topic="detections"):
        """Sends the frame until a result with its header comes."""
        heard = self.heard(topic)
        message.header.stamp.sec, message.header.stamp.nanosec = next(_stamps), 987654321
        replies = self.until(
            lambda: [reply for reply in heard if reply.header == message.header],
            lambda: camera.publish(message),
        )
        return replies[0]

    def status(self, node, condition=lambda status: True, meanwhile=lambda: None):
        self._statuses.clear()
        name = f"{self.namespace}/{node}"

        def latest():
            statuses = (status for message in self._statuses for status in message.status)
            return next((s for s in statuses if s.name == name and condition(s)), None)

        return self.until(latest, meanwhile, 0.1)

    def call(self, kind, name, request, meanwhile=lambda: None):
        if name not in self._clients:
            self._clients[name] = self.node.create_client(kind, name)
            self.until(self._clients[name].service_is_ready)
            self.spin(0.3)  # The server must also discover the client, or its answer is lost.
        future = self._clients[name].call_async(request)
        self.until(future.done, meanwhile, 0.02)
        return future.result()

    def transition(self, node, transition, meanwhile=lambda: None):
        request = ChangeState.Request()
        request.transition.id = transition
        return self.call(ChangeState, f"{node}/change_state", request, meanwhile).success

    def state(self, node):
        return self.call(GetState, f"{node}/get_state", GetState.Request()).current_state.label

    def set(self, node, **values):
        parameters = [Parameter(key, value=v).to_parameter_msg() for key, v in values.items()]
        request = SetParametersAtomically.Request(parameters=parameters)
        return self.call(
            SetParametersAtomically, f"{node}/set_parameters_atomically", request
        ).result
