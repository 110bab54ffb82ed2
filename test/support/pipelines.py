"""Short ways to a pipeline, and to what it found."""

import time

from amr_trt.core.frame import Frame
from amr_trt.core.image import Image
from amr_trt.core.sensor import CameraConfig
from amr_trt.model.load import load_model
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.pipeline.scheduler import Listener
from amr_trt.pipeline.serial import SerialPipeline
from support.models import LEVEL, manifest


def config(model, backend="cpu", memory="auto", rotation=0, **settings):
    cameras, models = (CameraConfig(rotation=rotation),), (ModelConfig(model=model, **settings),)
    return PipelineConfig(cameras, models, backend, memory, LEVEL)


def as_variant(quantized, original, passed=True, **keys):
    """A manifest such as `quantize` writes."""
    sha256 = load_model(original).sha256
    return manifest(quantized, accuracy={"passed": passed, "fp32_sha256": sha256}, **keys)


def frame(bgr, stamp_ns=0, **fields):
    return Frame(Image.from_array(bgr), stamp_ns, **fields)


def found(result):
    return [(result.labels[int(r[5])], r[4], r[:4]) for r in result.detections.rows.tolist()]


def detect(settings, frames, stages=None):
    with SerialPipeline(settings, stages) as pipeline:
        return list(pipeline.process(frames))


class Recording(Pipeline):
    def __init__(self, settings, stages=None, startup=None):
        self.results, self.failures, self.faults = [], [], []
        listener = Listener(
            self.results.append, lambda *a: self.failures.append(a), self.faults.append
        )
        super().__init__(settings, listener, stages, startup)
        self.scheduler.accept()


def eventually(condition, patience_s=60):
    give_up = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.01)
    return value
