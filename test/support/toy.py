"""A task and a sensor from outside the package: a ring of sonars, and where the nearest thing is.

A manifest names this file as its family. The ranges come as a `sensor_msgs/LaserScan`.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from amr_trt.core.cdr import CdrReader, CdrWriter
from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.kernels import DecodeKernels, KernelSource, Launch
from amr_trt.core.results import Detections
from amr_trt.core.sensor import ModelInput, Sensor
from amr_trt.core.task import ResultTopic, Task
from amr_trt.model.family import TaskFamily

SCAN, SONARS = "sensor_msgs/msg/LaserScan", 16


@dataclass
class Ranges:
    data: np.ndarray

    def stored_in(self, memory):
        return type(self)(memory[: self.data.size])

    def decoded(self):
        return self

    def to_bgr(self):
        levels = (self.decoded().data.view(np.float32) * 25).clip(0, 255).astype(np.uint8)
        return np.tile(levels.repeat(4)[None, :, None], (32, 1, 3))


class PackedRanges(Ranges):
    def decoded(self):
        try:
            return Ranges(np.frombuffer(zlib.decompress(self.data), np.uint8))
        except zlib.error:
            raise FrameError("the ranges are damaged. Check the sonar's link.") from None


class Sonar(Sensor):
    message_types = (SCAN,)
    readings = "sonar ranges"

    @staticmethod
    def read(message, type, topic, arrived_ns):
        reader = CdrReader(message)
        header = reader.header()
        for _ in range(7):  # Angles, times and limits.
            reader.word("f")
        ranges_m = np.float32([reader.word("f") for _ in range(reader.word())])
        if len(ranges_m) != SONARS:
            raise FrameError(f"the scan has {len(ranges_m)} ranges. Send {SONARS}.")
        return Frame(Ranges(ranges_m.view(np.uint8)), *header, topic, arrived_ns)

    @staticmethod
    def blank():
        return Ranges(np.full(SONARS, 10, np.float32).view(np.uint8))


class SonarInput(ModelInput):
    sensor = Sonar

    def fill(self, payload, placement, tensor):
        tensor[0] = payload.data.view(np.float32)


class Nearest(Task):
    topics = (ResultTopic("nearest", "geometry_msgs/msg/PointStamped"),)

    def decode(self, outputs, placement, selection):
        (clearances_m,) = outputs["clearances"]
        return Detections.without_boxes(
            nearest=np.float32([clearances_m.min(), clearances_m.argmin()])
        )

    def pack(self, topic, result, ids=()):
        writer = CdrWriter().header(result.frame.stamp_ns, result.frame.frame_id)
        return writer.numbers("3d", *result.detections.data["nearest"], 0).finish()

    def draw(self, bgr, result, ids=()):
        picture = bgr.copy()
        picture[:, 4 * int(result.detections.data["nearest"][1]) :][:, :4] = 0, 0, 255
        return picture


class NearestOnGpu(Nearest):
    def kernels(self, memory):
        return NearestKernels(memory)


class NearestKernels(DecodeKernels):
    def __init__(self, memory):
        self._host, address = memory.mapped(8)
        source = KernelSource.of(Path(__file__).with_suffix(".cu"), {"SONARS": SONARS}, {}, {})
        self.work = [Launch(source, "nearest", 1, (memory.tensor("clearances"), address))]

    def prepare(self, slot):
        self._host[:] = 0

    def read(self, slot):
        return Detections.without_boxes(nearest=self._host.view(np.float32).copy())


class SonarFamily(TaskFamily):
    sensor = Sonar

    def task(self, facts, labels):
        return Nearest()

    def input(self, facts, preprocess):
        return SonarInput(facts.input_name, facts.input_shape)


class SonarFamilyWithKernel(SonarFamily):
    def task(self, facts, labels):
        return NearestOnGpu()
