"""TensorRT as its samples use it: pinned buffers, a copy each way, one stream."""

import math

import numpy as np
from numpy.typing import NDArray

from amr_trt.cuda.device import Device
from amr_trt.cuda.engine import Engine
from amr_trt.cuda.memory import Arena
from amr_trt.model.description import Model


class PlainGpuEngine:
    def __init__(self, device: Device, model: Model, engine: Engine, arena: Arena) -> None:
        self._device, self._stream = device, arena.stream()
        self._outputs: dict[str, NDArray[np.float32]] = {
            name: arena.pinned(4 * math.prod(shape))[0].view(np.float32).reshape(shape)
            for name, shape in model.tensors.items()
        }
        self._addresses = {name: arena.device(a.nbytes) for name, a in self._outputs.items()}
        self.input = self._outputs.pop(model.input_name)
        self._input_address = self._addresses[model.input_name]
        self._context = engine.context(self._addresses, arena.device(engine.scratch_size))
        arena.callback(self._context.close)

    def run(self) -> dict[str, NDArray[np.float32]]:
        self._device.bind()
        self._stream.upload(self._input_address, self.input.ctypes.data, self.input.nbytes)
        self._context.enqueue(self._stream)
        for name, host in self._outputs.items():
            self._stream.download(host.ctypes.data, self._addresses[name], host.nbytes)
        self._stream.wait()
        return self._outputs

    def time_layers(self, runs: int) -> list[list[tuple[str, float]]]:
        """For each run, its layers' names and milliseconds. Later runs stay slower."""
        self.run()  # The first loads code.
        return self._context.time_layers(self.run, runs)
