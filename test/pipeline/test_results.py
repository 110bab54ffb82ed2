"""Whatever the load, the memory path or the stages, a frame's result is its own."""

import numpy as np
import pytest

from amr_trt.bench.agreement import unmatched
from amr_trt.core.sensor import CameraConfig
from amr_trt.model.load import load_model
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.tasks.boxes.decode import postprocess
from support.models import LEVEL
from support.pipelines import Recording, config, detect, found, frame


@pytest.fixture(scope="module")
def serial(backend, yolox, pictures):
    """Each picture alone in the pipeline."""
    with Recording(config(yolox, backend)) as pipeline:
        for picture in pictures.values():
            pipeline.scheduler.offer("", frame(picture))
            pipeline.scheduler.drain()
    assert len({result.detections.rows.tobytes() for result in pipeline.results}) > 8
    return pipeline.results


@pytest.mark.parametrize("memory", ["auto", "mapped", "copy"])
def test_overload_gives_the_results_of_a_serial_run(backend, yolox, pictures, serial, memory):
    cameras = tuple(CameraConfig(name) for name in ("left", "right"))
    models = tuple(ModelConfig(name, yolox) for name in ("a", "b"))
    shown, wanted, number = list(pictures.values()), 20 if backend == "cpu" else 600, 0
    with Recording(PipelineConfig(cameras, models, backend, memory, LEVEL)) as pipeline:
        while len(pipeline.results) < wanted and not pipeline.faults:
            for camera in ("left", "right"):
                number += 1 + number % 7
                sent = frame(shown[number % len(shown)], number, frame_id=camera)
                pipeline.scheduler.offer(camera, sent)
        pipeline.scheduler.drain()
        counts = [route.counts for lane in pipeline.lanes.values() for route in lane.routes]
    assert not pipeline.faults and sum(c.replaced for c in counts) > 0
    assert all(c.delivered and c.offered == c.delivered + c.replaced for c in counts)
    last = {}
    for result in pipeline.results:
        expected = serial[result.frame.stamp_ns % len(shown)]
        assert np.array_equal(result.detections.rows, expected.detections.rows)
        assert result.frame.frame_id == result.camera
        assert result.frame.stamp_ns > last.get((result.camera, result.model), -1)
        last[result.camera, result.model] = result.frame.stamp_ns


def test_a_sideways_camera_gives_boxes_in_its_own_pixels(backend, yolox, pictures, serial):
    turned = [frame(np.rot90(picture)) for picture in pictures.values()]
    for upright, result in zip(
        serial, detect(config(yolox, backend, rotation=90), turned), strict=True
    ):
        width = upright.frame.image.width
        back = [(n, s, [width - b[3], b[0], width - b[1], b[2]]) for n, s, b in found(result)]
        assert not unmatched(found(upright), back, 0.25)


def test_users_own_host_stages(backend, yolox, pictures, serial):
    model = load_model(yolox)

    class Before:
        def enqueue(self, slot, stream):
            tensor = np.empty(model.input.shape, np.float32)
            model.input.fill(slot.image, slot.placement, tensor)
            slot.write(model.input.name, tensor)

    class After:
        def enqueue(self, slot, stream):
            outputs = {name: slot.read(name) for name in model.outputs}
            rows = postprocess(outputs, model.task.head, slot.placement, slot.selection).rows
            slot.write_detections(rows + np.float32([1000, 0, 1000, 0, 0, 0]))

    stages = {"preprocess": Before(), "postprocess": After()}
    results = detect(config(yolox, backend), map(frame, pictures.values()), stages)
    for expected, result in zip(serial, results, strict=True):
        result.detections.rows[:, [0, 2]] -= 1000
        assert not unmatched(found(expected), found(result), 0.25)


def test_a_stage_that_writes_nothing_is_an_error(backend, yolox):
    class Idle:
        def enqueue(self, slot, stream):
            pass

    with pytest.raises(ValueError, match="write_detections"):
        detect(config(yolox, backend), [], {"postprocess": Idle()})
