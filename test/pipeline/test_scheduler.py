"""A stage that the test holds shut stands for a busy GPU, so that nothing here depends on speed."""

import os
import threading
import time

import numpy as np
import pytest

from amr_trt.core.errors import UserError
from amr_trt.core.process import pin_process
from amr_trt.core.sensor import CameraConfig
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.routes import Route, in_a_gap, make_way_ns
from amr_trt.sensors.camera.sensor import CameraSensor
from support.models import constant_model, tiny_yolox, yolox_output
from support.pipelines import Recording, config, detect, eventually, frame

GREY = np.full((64, 64, 3), 100, np.uint8)
MS = 1_000_000


class Gate:
    def __init__(self):
        self.open, self.seen, self.error = threading.Event(), [], None

    def enqueue(self, slot, stream):
        if slot.frame.frame_id != "warm_up":
            self.seen.append((slot.frame.stamp_ns, slot.image))
            assert self.open.wait(60)
            if self.error:
                raise self.error


@pytest.fixture
def build(tmp_path):
    made, gate = [], Gate()

    def build(cameras=({},), models=({},)):
        path = tiny_yolox(tmp_path)
        cameras = tuple(CameraConfig(**camera) for camera in cameras)
        models = tuple(ModelConfig(model=path, **model) for model in models)
        made.append(Recording(PipelineConfig(cameras, models, "cpu"), {"preprocess": gate}))
        return made[-1], gate

    yield build
    gate.open.set()
    for pipeline in made:
        pipeline.close()


def finish(pipeline, gate):
    gate.open.set()
    pipeline.scheduler.drain()
    return [result.frame.stamp_ns for result in pipeline.results]


def test_the_newest_frame_wins(build):
    pipeline, gate = build()
    for stamp in range(10):
        pipeline.scheduler.offer("", frame(GREY, stamp))
    assert finish(pipeline, gate) == [0, 9]
    assert pipeline.lanes[""].routes[0].counts.replaced == 8


def test_the_higher_camera_goes_first_and_equals_take_turns(build):
    pipeline, gate = build([{"name": "a"}, {"name": "b"}, {"name": "c", "priority": 1}])
    for stamp, camera in enumerate("aabc"):
        pipeline.scheduler.offer(camera, frame(GREY, stamp))
    assert finish(pipeline, gate) == [0, 3, 2, 1]


def test_the_lower_model_is_shed_and_a_shared_frame_is_copied_once(build):
    pipeline, gate = build(models=[{"name": "low"}, {"name": "high", "priority": 1}])
    for stamp in range(2):
        pipeline.scheduler.offer("", frame(GREY, stamp))
    finish(pipeline, gate)
    order = [(result.model, result.frame.stamp_ns) for result in pipeline.results]
    assert order == [("high", 0), ("high", 1), ("low", 1)]
    assert gate.seen[1][1] is gate.seen[2][1]


def test_a_late_frame_is_dropped_before_or_after_its_work(build):
    pipeline, gate = build([{"deadline_ms": 60_000}], [{"deadline_ms": 500}])
    pipeline.scheduler.offer("", frame(GREY, 0, arrived_ns=time.monotonic_ns() - 501 * MS))
    pipeline.scheduler.offer("", frame(GREY, 1))
    time.sleep(0.51)
    assert finish(pipeline, gate) == []
    assert [stamp for stamp, _ in gate.seen] == [1] and pipeline.lanes[""].routes[
        0
    ].counts.late == 2
    pipeline.scheduler.offer("", frame(GREY, 2, arrived_ns=time.monotonic_ns() + 60_000 * MS))
    assert finish(pipeline, gate) == [2]


def test_a_frame_that_cannot_make_its_deadline_is_not_started_for_ever(build):
    pipeline, gate = build([{"deadline_ms": 60_000}])
    pipeline.lanes[""].service_ns = 70_000 * MS
    for stamp in range(5):
        pipeline.scheduler.offer("", frame(GREY, stamp))
    assert finish(pipeline, gate) == [4] and len(gate.seen) == 1


def test_a_rate_limit_holds_on_average_despite_jitter():
    route = Route.between(CameraSensor(CameraConfig(max_rate_hz=10)), ModelConfig(max_rate_hz=20))
    arrivals = 1e12 + np.arange(3000) * 1e9 / 30 + np.random.default_rng(0).normal(0, MS, 3000)
    assert sum(route.admit(int(arrived), int(arrived)) for arrived in arrivals) in (1000, 1001)


def test_a_low_model_keeps_to_the_gaps_unless_that_would_starve_it(build):
    pipeline, _ = build(models=[{"name": "low"}, {"name": "high", "priority": 1}])
    low, high = pipeline.lanes.values()
    low.service_ns, high.service_ns = 10 * MS, 2 * MS
    high.routes[0].admitted_ns, high.routes[0].period_ns = 1000 * MS, 33 * MS
    assert not make_way_ns(low, 1005 * MS)
    assert make_way_ns(low, 1030 * MS) and not make_way_ns(high, 1030 * MS)
    assert not make_way_ns(low, 1050 * MS)  # The camera has stopped.
    low.held_since_ns = 900 * MS
    assert not make_way_ns(low, 1030 * MS)
    low.held_since_ns, low.service_ns = 0, 40 * MS
    assert not make_way_ns(low, 1030 * MS)


def test_a_gap_is_clear_of_frames_in_hand_and_of_the_next(build):
    pipeline, _ = build()
    lanes = pipeline.scheduler.lanes
    lanes[0].routes[0].admitted_ns, lanes[0].routes[0].period_ns = 1000 * MS, 33 * MS
    gaps = [in_a_gap(lanes, at_ms * MS, 3 * MS) for at_ms in (1005, 1031, 1034, 1040)]
    assert gaps == [True, False, False, True]
    pipeline.scheduler.offer("", frame(GREY))
    assert not in_a_gap(lanes, 1005 * MS, 3 * MS)


def test_stop_sheds_what_waits_and_finishes_the_rest(build):
    pipeline, gate = build()
    for stamp in range(2):
        pipeline.scheduler.offer("", frame(GREY, stamp))
    stopping = threading.Thread(target=pipeline.scheduler.stop)
    stopping.start()
    eventually(lambda: pipeline.lanes[""].routes[0].counts.replaced)
    pipeline.scheduler.offer("", frame(GREY, 2))
    assert stopping.is_alive() and finish(pipeline, gate) == [0]
    stopping.join()


def test_a_bug_in_a_stage_stops_everything(build):
    pipeline, gate = build()
    gate.error = ZeroDivisionError()
    for stamp in range(3):
        pipeline.scheduler.offer("", frame(GREY, stamp))
        assert finish(pipeline, gate) == []
    assert pipeline.faults == [gate.error] and len(gate.seen) == 1


def test_nan_costs_one_frame_and_leaks_nothing(tmp_path):
    with Recording(config(tiny_yolox(tmp_path))) as pipeline:
        buffers = list(pipeline.scheduler.pool._free)
        for stamp in range(10):
            pipeline.scheduler.offer(
                "", frame(GREY if stamp % 2 else GREY + 155, stamp), patient=True
            )
        pipeline.scheduler.drain()
        assert pipeline.scheduler.pool._free == buffers
    assert [result.frame.stamp_ns for result in pipeline.results] == [1, 3, 5, 7, 9]
    assert len(pipeline.failures) == 5 and not pipeline.faults


def test_logits_do_not_pass_for_scores(tmp_path):
    model = constant_model(tmp_path / "logits.onnx", {"output": yolox_output() * 3})
    (outcome,) = detect(config(model), [frame(GREY)])
    assert "score of 6.48" in outcome.reason


def test_routes_are_checked(build):
    with pytest.raises(UserError, match=r"`a.models` names `peple`.*`people`"):
        build([{"name": "a", "models": ("peple",)}], [{"name": "people"}])
    with pytest.raises(UserError, match="No camera feeds the model `y`"):
        build([{"models": ("x",)}], [{"name": "x"}, {"name": "y"}])


def test_affinity_applies_or_says_why_not():
    before = os.sched_getaffinity(0)
    with pytest.raises(UserError, match="may use only"):
        pin_process((min(before), 4000))
    try:
        pin_process((min(before),))
        assert os.sched_getaffinity(0) == {min(before)}
    finally:
        pin_process(tuple(before))
