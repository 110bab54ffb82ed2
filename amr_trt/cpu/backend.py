"""The back end for machines with no GPU. A frame's stages run in the thread that waits for it."""

import os
import platform
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from amr_trt.cpu.postprocess import postprocess
from amr_trt.cpu.preprocess import preprocess
from amr_trt.frames.backend import STAGES, Slot, Stages
from amr_trt.frames.errors import UserError
from amr_trt.frames.results import Detections, checked_rows
from amr_trt.model.description import Model


class HostBuffer:
    def __init__(self, size: int) -> None:
        self.array = np.zeros(size, np.uint8)

    def commit(self, size: int, sparse: bool) -> None:
        """The stages read the array where it is."""


class CpuSlot(Slot):
    def __init__(self, model: Model) -> None:
        self.tensors = {name: np.zeros(shape, np.float32) for name, shape in model.tensors.items()}
        self.detections: Detections | None = None
        self._classes = model.head.classes

    def read(self, name: str) -> NDArray[np.float32]:
        return self.tensors[name].copy()

    def write(self, name: str, values: NDArray[np.float32]) -> None:
        self.tensors[name][...] = np.reshape(values, self.tensors[name].shape)

    def write_detections(self, rows: NDArray[np.float32]) -> None:
        self.detections = checked_rows(rows, self._classes)

    def address(self, name: str) -> int:
        return int(self.tensors[name].ctypes.data)


class CpuRunner:
    depth = 1

    def __init__(self, model: Model, session: onnxruntime.InferenceSession, stages: Stages) -> None:
        self.slots = [CpuSlot(model)]
        self.notes: list[str] = []
        self._model, self._session, self._stages = model, session, stages

    def submit(self, slot: CpuSlot) -> None:
        slot.detections = None

    def wait(self, slot: CpuSlot) -> Detections:
        for name in STAGES:
            self.run_stage(name, slot)
        if slot.detections is None:
            raise ValueError("the postprocess stage did not call slot.write_detections")
        return slot.detections

    def run_stage(self, name: str, slot: CpuSlot) -> None:
        model, pixels = self._model, slot.tensors[self._model.input_name]
        if name in self._stages:
            self._stages[name].enqueue(slot, None)
        elif name == "preprocess":
            preprocess(slot.image, slot.placement, model.preprocess, pixels)
        elif name == "inference":
            outputs = self._session.run(list(model.outputs), {model.input_name: pixels})
            for output, values in zip(model.outputs, outputs, strict=True):
                slot.write(output, values)
        else:
            slot.detections = postprocess(slot.tensors, model.head, slot.placement, slot.selection)

    def close(self) -> None:
        self.slots.clear()


class CpuBackend:
    name = "cpu"

    def __init__(self) -> None:
        self._sessions: dict[str, onnxruntime.InferenceSession] = {}

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self.name,
            "device": f"{platform.machine()} CPU",
            "runtime": f"ONNX Runtime {onnxruntime.__version__}",
        }

    def allocate(self, size: int) -> HostBuffer:
        return HostBuffer(size)

    def session(self, model: Model) -> onnxruntime.InferenceSession:
        if model.graph_sha256 not in self._sessions:
            options = onnxruntime.SessionOptions()
            # By default it takes every core of the machine, whatever our affinity, and spins.
            options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), 8)
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            options.log_severity_level = 4
            graph = model.read_graph()
            try:
                session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
            except Exception as error:  # Its errors share no base class.
                raise UserError(
                    f"ONNX Runtime cannot load {model.name}: {str(error).splitlines()[0]} "
                    "Export it again, with opset 17."
                ) from None
            self._sessions[model.graph_sha256] = session
        return self._sessions[model.graph_sha256]

    def open(self, model: Model, precision: str, urgency: int, stages: Stages) -> CpuRunner:
        """The reference is always FP32, and has no streams to rank."""
        return CpuRunner(model, self.session(model), stages)

    def close(self) -> None:
        self._sessions.clear()
