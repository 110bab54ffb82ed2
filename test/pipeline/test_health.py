"""Real frames through a real pipeline, judged by a clock that the test winds."""

import threading
import time
from itertools import cycle

import numpy as np
import pytest

from amr_trt.core.errors import GpuFault
from amr_trt.core.frame import Frame
from amr_trt.core.health import Fault, Health, Order, Problem, State
from amr_trt.core.image import Image
from amr_trt.core.sensor import CameraConfig
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.health.feed import Feed
from amr_trt.pipeline.health.monitor import GpuHung, Hangs, Monitor
from amr_trt.pipeline.health.timing import Clocks
from amr_trt.pipeline.startup import StartupStep
from support import images
from support.models import tiny_yolox
from support.pipelines import Recording

TICK_S, TICK_NS = 0.1, 10**8
ROOM = images.wall_and_floor(100, 128, 96)
BRIGHT = images.wall_and_floor(254, 128, 96)  # The tiny model gives NaN for it.
chance = np.random.default_rng(0)


def noisy(picture, sigma=2):
    if np.isscalar(picture):
        picture = np.full((96, 128, 3), picture)
    return np.uint8(np.clip(np.rint(picture + chance.normal(0, sigma, picture.shape)), 0, 255))


class Stage:
    act = None

    def enqueue(self, slot, stream):
        if self.act:
            self.act()
        slot.write_detections([])


class Bench:
    def __init__(self, model, cameras, models, stages, sight, loops):
        cameras = tuple(CameraConfig(**camera) for camera in cameras)
        models = tuple(ModelConfig(model=model, **each) for each in models)
        self.pipeline = Recording(PipelineConfig(cameras, models, "cpu"), stages)
        self.scheduler, self.clocks = self.pipeline.scheduler, Clocks()
        self.feeds = {c.name: Feed(c.name, self.scheduler, loops=loops) for c in cameras}
        self.monitor = Monitor(self.pipeline, self.feeds, self.clocks, {"": sight} if sight else {})
        self.steady_s, self.stamp_ns, self.simulated, self.drains = 0.0, 10**12, False, True
        self.run(0.1, None)
        assert not self.health.seeing and self.states() == {State.STARTING}
        self.run(1)
        assert self.health.seeing and self.states() == {State.OK}

    def send(self, picture=None, camera="", age_s=0, buffer=None, **fields):
        image = Image.from_array(noisy(ROOM) if picture is None else picture)
        if buffer:
            buffer.array[: image.data.size] = image.data
            image = image.stored_in(buffer.array)
        self.feeds[camera].received += 1
        self.feeds[camera].offer(Frame(image, self.stamp_ns - round(age_s * 1e9), **fields), buffer)
        if self.drains:
            self.scheduler.drain()

    def run(self, seconds, send=..., clock_ns=TICK_NS):
        """Each fault that was named, with when it first was."""
        faults = {}
        for tick in range(1, round(seconds / TICK_S) + 1):
            if send is ...:
                for camera in self.feeds:
                    self.send(camera=camera)
            elif send:
                send()
            self.steady_s, self.stamp_ns = self.steady_s + TICK_S, self.stamp_ns + clock_ns
            self.clocks.tick(self.steady_s, self.stamp_ns, self.simulated)
            self.health = Health(self.monitor.parts())
            for part in self.health.parts:
                if part.fault is not Fault.NONE:
                    faults.setdefault(part.fault, tick * TICK_S)
        return faults

    def states(self):
        return {part.state for part in self.health.parts}

    def part(self, label):
        return next(part for part in self.health.parts if part.label == label)


@pytest.fixture
def bench(tmp_path):
    made = []

    def make(cameras=({},), models=({},), stages=None, sight=None, loops=False):
        made.append(Bench(tiny_yolox(tmp_path), cameras, models, stages, sight, loops))
        return made[-1]

    yield make
    for each in made:
        each.pipeline.close()


STILL = noisy(ROOM)
RING = [noisy(ROOM) for _ in range(3)]


def malformed(rig):
    rig.feeds[""].received += 1
    rig.feeds[""].malformed += 1


@pytest.mark.parametrize(
    ("inject", "fault", "timeout_s"),
    [
        (lambda rig: None, Fault.SILENT, 2),
        (lambda rig: rig.send(STILL), Fault.FROZEN, 3),
        (lambda rig: rig.send(noisy(4)), Fault.COVERED, 2),
        (lambda rig: rig.send(STILL * 0), Fault.COVERED, 2),
        (lambda rig: rig.send(noisy(90)), Fault.FEATURELESS, 2),
        (lambda rig: rig.send(np.full_like(ROOM, 90)), Fault.FEATURELESS, 2),
        (lambda rig: rig.send(chance.integers(0, 200, ROOM.shape, np.uint8)), Fault.GARBLED, 2),
        (lambda rig: rig.send(age_s=-1.5), Fault.FUTURE_STAMPS, 0),
        (malformed, Fault.MALFORMED, 0),
        (lambda rig: rig.send(noisy(BRIGHT)), Fault.BAD_OUTPUT, 0),
        (lambda rig: rig.send(arrived_ns=time.monotonic_ns() - 10**11), Fault.MISSED_DEADLINES, 0),
        (lambda rig: rig.send(age_s=2 * rig.steady_s), Fault.BACKWARD_STAMPS, 0),
    ],
)
def test_a_fault_is_named_in_time_blinds_and_clears(bench, inject, fault, timeout_s):
    rig = bench([{"deadline_ms": 60_000}])
    faults = rig.run(5, lambda: inject(rig))
    assert timeout_s <= faults.pop(fault) <= timeout_s + 0.6
    assert faults.keys() <= {Fault.NO_RESULTS} and not rig.health.seeing
    rig.run(3)
    assert rig.states() == {State.OK}


def test_a_ring_of_old_buffers_is_frozen_unless_it_is_a_file(bench):
    rig, ring = bench(), cycle(RING)
    assert rig.run(2, lambda: rig.send(next(ring))) == {}
    assert rig.run(3, lambda: rig.send(next(ring))).keys() == {Fault.FROZEN}
    rig.run(1)
    assert rig.health.seeing
    rig = bench(loops=True)
    assert rig.run(8, lambda: rig.send(next(ring))) == {}


def test_a_scene_can_explain_a_blank_picture_and_no_other(bench):
    wall, word = np.full_like(ROOM, 90), [True]
    rig = bench(sight=lambda: word[0])
    for picture in (wall, wall * 0):
        assert rig.run(5, lambda: rig.send(picture)) == {}  # noqa: B023
    word[0] = Problem(Fault.NO_VIEW, "Nothing is in view.")
    assert rig.run(0.1, lambda: rig.send(wall * 0)).keys() == {Fault.COVERED}
    assert rig.part("camera").state is State.FAILED
    word[0] = True
    noise = chance.integers(0, 200, ROOM.shape, np.uint8)
    assert rig.run(3, lambda: rig.send(noise)).keys() == {Fault.GARBLED}


def test_a_scenes_problem_degrades_and_then_blinds_under_its_own_name(bench):
    word = [True]
    rig = bench(sight=lambda: word[0])
    rig.run(0.1)
    word[0] = Problem(Fault.BAD_DEPTH, "Depth is frozen.")
    assert rig.run(1.8).keys() == {Fault.BAD_DEPTH} and rig.part("camera").state is State.DEGRADED
    assert rig.run(0.4).keys() == {Fault.BAD_DEPTH} and rig.part("camera").state is State.STALE
    assert rig.part("camera").reason == "Depth is frozen."


def test_stamps_that_fall_behind(bench):
    rig = bench()
    stuck_ns = rig.stamp_ns
    faults = rig.run(3, lambda: rig.send(age_s=(rig.stamp_ns - stuck_ns) / 1e9))
    assert faults.keys() == {Fault.OLD_STAMPS} and 1 <= faults[Fault.OLD_STAMPS] <= 1.6
    assert not rig.health.seeing


def test_a_camera_without_stamps_is_told_what_to_do(bench):
    rig = bench()
    rig.run(3, lambda: rig.send(age_s=rig.stamp_ns / 1e9))
    assert not rig.health.seeing and "stamps are 0" in rig.part("camera").reason


def test_one_bad_frame_degrades_and_does_not_blind(bench):
    rig = bench()
    completed = rig.part("model").completed
    rig.run(0.1, lambda: rig.send(noisy(BRIGHT)))
    assert rig.part("model").state is State.DEGRADED and "NaN" in rig.part("model").reason
    rig.run(1)
    assert rig.health.seeing and rig.part("camera").completed == completed + 10


def test_scenes_that_raise_no_alarm(bench, pictures):
    stage = Stage()  # White would make the tiny model give NaN.
    rig, scene = bench(stages={"postprocess": stage}), next(iter(pictures.values()))[::4, ::4]
    clock = scene.copy()

    def only_a_corner_changes():
        clock[0, 0, 0] ^= 1
        clock[0, 0, 1] = chance.integers(256)
        rig.send(clock.copy())

    for send in (
        lambda: rig.send(noisy(scene, 0.5)),
        lambda: rig.send(noisy(scene * 0.05)),
        lambda: rig.send(noisy(ROOM // 5, 1)),
        only_a_corner_changes,
        lambda: rig.send(age_s=-0.9),
    ):
        assert rig.run(5, send) == {} and rig.states() == {State.OK}


def test_checks_can_be_turned_off(bench):
    rig = bench([{"frozen_s": 0, "covered_s": 0, "max_age_s": 0}])
    rig.run(1.9, None)
    stuck_ns = rig.stamp_ns
    assert rig.run(5, lambda: rig.send(STILL * 0, age_s=(rig.stamp_ns - stuck_ns) / 1e9)) == {}
    assert rig.run(5, lambda: rig.send(STILL * 0 + 90, age_s=-3600)) == {}


def test_a_sample_keeps_its_buffer_until_it_is_read(bench):
    rig = bench()
    pool = rig.scheduler.pool
    rig.feeds[""].wanted = 1
    rig.send(buffer=(buffer := pool.borrow(STILL.size)))
    assert buffer not in pool._free
    assert Fault.FROZEN in rig.run(4, lambda: rig.send(STILL, buffer=pool.borrow(STILL.size)))
    rig.run(0.1, None)
    assert set(pool._free) == pool._own and len(pool._own) <= 2


def test_a_paused_slow_or_rewound_clock_is_no_fault(bench):
    rig = bench()
    rig.simulated = True
    assert rig.run(20, None, clock_ns=0) == {}
    assert rig.run(20, lambda: rig.send(STILL), clock_ns=0) == {}
    assert rig.run(1) == rig.run(10, None, clock_ns=TICK_NS // 10) == {}
    rig.stamp_ns -= 100 * 10**9
    assert rig.run(6) == {} and rig.health.seeing
    assert rig.run(3, None).keys() == {Fault.SILENT}


def test_a_rate_cap_is_no_fault_and_comes_off(bench):
    rig = bench([{"max_rate_hz": 1e5}])
    completed = rig.part("model").completed
    rig.scheduler.obey(Order(max_rate_hz=0.001))
    assert rig.run(20) == {} and rig.part("model").completed == completed + 1
    rig.scheduler.obey(Order())
    assert rig.run(1) == {} and rig.part("model").completed == completed + 11
    assert rig.pipeline.lanes[""].routes[0].min_period_ns == 10_000


def test_a_rung_pauses_low_models_but_leaves_each_camera_one(bench):
    rig = bench(
        [{"name": "front", "models": ("people", "things")}, {"name": "rear", "models": ("floor",)}],
        [{"name": "people", "priority": 1}, {"name": "things"}, {"name": "floor"}],
    )
    rig.scheduler.obey(Order(pause_below=100))
    assert rig.run(5) == {} and rig.health.seeing
    assert {p.name: p.completed for p in rig.health.parts if p.state is State.PAUSED} == {
        "things": 10
    }
    rig.scheduler.obey(Order())
    rig.run(0.1, None)
    assert rig.health.seeing and rig.part("model things").state is State.STARTING
    rig.run(0.1)
    assert rig.part("model things").required and rig.states() == {State.OK}


def test_only_a_required_camera_blinds(bench):
    rig = bench([{"name": "front"}, {"name": "rear", "required": False}])
    assert Fault.SILENT in rig.run(3, lambda: rig.send(camera="front"))
    assert rig.health.seeing and rig.part("camera rear").state is State.STALE
    rig.run(3, lambda: rig.send(camera="rear"))
    assert not rig.health.seeing


def test_a_hang_is_stale_and_then_fatal_but_a_stopped_process_is_not(bench):
    stage, gate = Stage(), threading.Event()
    rig = bench(stages={"postprocess": stage})
    stage.act, rig.drains = lambda: gate.wait(60), False
    try:
        rig.run(0.1)
        rig.steady_s += 1000
        faults = rig.run(11)
    finally:
        gate.set()
    assert 1.5 <= faults[Fault.NO_RESULTS] <= 2.5 and 9.5 <= faults[Fault.GPU_HUNG] <= 10.5
    assert [type(error) for error in rig.pipeline.faults] == [GpuHung]


def test_a_warm_up_can_hang_and_a_build_cannot():
    for may_hang in (True, False):
        hangs, step = Hangs(), StartupStep("", State.STARTING, "Warming up.", may_hang)
        found = [bool(hangs.in_startup(step, now_s, 10)) for now_s in (0, 99, 101)]
        assert found == [False, False, may_hang]


@pytest.mark.parametrize(
    ("error", "fault"), [(GpuFault("CUDA failed"), Fault.GPU_ERROR), (KeyError(), Fault.CRASHED)]
)
def test_an_error_fails_the_models(bench, error, fault):
    rig = bench()
    rig.scheduler.fail(error)
    assert fault in rig.run(0.1) and rig.part("model").state is State.FAILED
