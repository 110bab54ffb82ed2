"""Swapping precision while frames flow, and what a variant must show first."""

import os
import threading
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from amr_trt.backends.cpu.backend import CpuBackend
from amr_trt.core.errors import UserError
from amr_trt.core.health import Order, State
from amr_trt.model.load import load_model
from amr_trt.optimize.quantize.gate import FAILED, Gate, Judge
from amr_trt.pipeline.startup import Startup
from support.models import manifest, tiny_yolox
from support.networks import chain
from support.pipelines import Recording, as_variant, config, detect, eventually, frame

SWAPS = 100
MIB = 2**20


def made(folder, **options):
    folder.mkdir()
    return chain(folder, **options)


@pytest.fixture
def pair(tmp_path):
    """The variant carries the verdict that the accuracy gate gives it."""
    original, quantized = manifest(made(tmp_path / "float")), made(tmp_path / "int8", int8=True)
    gate = Gate(score=0.25, iou=0.65, critical=(("1", 1),))
    greys = [frame(np.full((64, 64, 3), n, np.uint8)) for n in range(60, 124)]

    def rows(model):
        return [r.detections for r in detect(config(model, score=gate.selection.score), greys)]

    checks = Judge(gate, range(len(greys)), rows(original), None).checks(rows(manifest(quantized)))
    passed = all(check.enough and check.verdict != FAILED for check in checks)
    return original, as_variant(quantized, original, passed)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def check_swaps(backend, original, int8, pictures):
    references = {}
    for name, model in {"fp16": original, "int8": int8}.items():
        alone = detect(config(model, backend), map(frame, pictures))
        references[name] = [result.detections.rows.tobytes() for result in alone]
    assert all(a != b for a, b in zip(*references.values(), strict=True) if a or b)
    assert any(references["int8"])

    settings = config(original, backend, int8_model=int8, require_cheaper=False)
    with Recording(settings) as pipeline:
        scheduler, lane = pipeline.scheduler, pipeline.lanes[""]
        ran, wrong, done, mixed = Counter(), [], threading.Event(), []

        def check(result):
            name, number = lane.flying[0].variant.name, result.frame.stamp_ns
            rows = result.detections.rows.tobytes()
            if number != ran.total() or rows != references[name][number % len(pictures)]:
                wrong.append((number, name))
            ran[name] += 1

        def flood():
            for number in count():
                if done.is_set():
                    return
                scheduler.offer("", frame(pictures[number % len(pictures)], number), patient=True)

        def swap(times):
            for name in ("int8", "fp16") * (times // 2):
                wanted = ran[name] + 3
                scheduler.obey(Order(precision=name))
                mixed.append(any(job.variant.name != name for job in list(lane.flying)))
                eventually(lambda: ran[name] >= wanted or pipeline.faults)  # noqa: B023

        def held():
            return resident_bytes(), pipeline.backend.gpu_bytes_used() or 0

        scheduler.listener.result = check
        (camera := threading.Thread(target=flood)).start()
        try:
            swap(10)  # Touches every buffer and code path once.
            before = held()
            swap(SWAPS)
            after = held()
        finally:
            done.set()
            camera.join()
        scheduler.drain()
        counts = lane.routes[0].counts
        assert not (wrong or pipeline.faults or pipeline.failures)
        assert counts.offered == counts.delivered == ran.total() >= 3 * SWAPS
        assert any(mixed), "no swap came while a frame was in flight"
        assert after[0] - before[0] < 16 * MIB and after[1] - before[1] < 4 * MIB
        assert set(scheduler.pool._free) == scheduler.pool._own
        assert all(len(v.free) == len(v.runner.slots) for v in lane.variants.values())


def test_swaps_under_load_lose_and_leak_nothing(backend, pair):
    # INT8 rounds these greys to even ones, so each variant has results of its own.
    check_swaps(backend, *pair, [np.full((64, 64, 3), n, np.uint8) for n in (61, 81, 101, 121)])


@pytest.mark.gpu
@pytest.mark.skipif("AMR_TRT_TEST_INT8" not in os.environ, reason="AMR_TRT_TEST_INT8 is not set")
def test_swaps_of_a_real_model(shared, pictures):
    """The variable names the manifest that `quantize` wrote for one of the shared YOLOX models."""
    int8 = os.environ["AMR_TRT_TEST_INT8"]
    wanted = load_model(int8).accuracy["fp32_sha256"]
    candidates = map(str, sorted((shared / "models").glob("yolox*.onnx")))
    original = next(path for path in candidates if load_model(path).sha256 == wanted)
    check_swaps("tensorrt", original, int8, list(pictures.values()))


def test_no_setting_gets_a_variant_past_the_gate(tmp_path):
    original, quantized = manifest(made(tmp_path / "float")), made(tmp_path / "int8", int8=True)

    def refusal(int8, model=original):
        with pytest.raises(UserError, match=r"^`int8_model`") as caught:
            Recording(config(model, int8_model=int8, require_cheaper=False))
        return str(caught.value)

    assert "not passed the accuracy gate" in refusal(tiny_yolox(tmp_path))
    assert "not passed the accuracy gate" in refusal(manifest(quantized))
    assert "not passed the accuracy gate" in refusal(as_variant(quantized, original, passed=False))
    assert "another model" in refusal(as_variant(quantized, tiny_yolox(tmp_path)))
    assert "`labels`" in refusal(as_variant(quantized, original, labels=["a", "b", "c"]))
    assert "neither a file" in refusal(str(tmp_path / "none.yaml"))
    assert "quantized already" in refusal(original, model=manifest(quantized))


@pytest.mark.parametrize(("layers", "used"), [((12, 1), True), ((1, 12), False)])
def test_only_a_cheaper_variant_is_used(tmp_path, layers, used):
    original = manifest(made(tmp_path / "float", plain=layers[0]))
    int8 = as_variant(made(tmp_path / "int8", plain=layers[1], int8=True), original)
    with Recording(config(original, int8_model=int8)) as pipeline:
        pipeline.scheduler.obey(Order(precision="int8"))
        assert pipeline.lanes[""].variant.name == ("int8" if used else "fp16")
        assert ["saves nothing" in note for note in pipeline.notes] == [True] * (not used)
        assert len(pipeline.backend._sessions) == 1 + used


@pytest.fixture
def no_engines(backend, monkeypatch, tmp_path):
    """An empty cache. The CPU back end builds nothing, so there we only say that it would."""
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path / "cache"))

    def open_guarded(backend, request):
        with request.guard():
            return open_plainly(backend, request)

    open_plainly = CpuBackend.open
    monkeypatch.setattr(CpuBackend, "open", open_guarded)
    monkeypatch.setattr(CpuBackend, "must_build", lambda *_: True)
    return lambda: list((tmp_path / "cache").rglob("*.plan"))


def test_nothing_is_built_while_hot(backend, pair, no_engines):
    steps = []

    def is_hot():
        """Hot at first, cool for one build, and then hot again."""
        steps.append((startup.step, no_engines()))
        building = startup.step and startup.step.reason.startswith("Building")
        return len(steps) != 4 and not building

    startup = Startup(is_hot)
    settings = config(pair[0], backend, int8_model=pair[1], require_cheaper=False)
    with Recording(settings, startup=startup) as pipeline:
        assert list(pipeline.lanes[""].variants) == ["fp16"] and "is hot" in pipeline.notes[0]
    for step, plans in steps[1:4]:
        assert step.state is State.BUILDING and "too hot" in step.reason and not plans
    if backend != "cpu":
        assert len(no_engines()) == 1
        cached = replace(settings, models=(replace(settings.models[0], int8_model=""),))
        Recording(cached, startup=Startup(lambda: pytest.fail("it has an engine"))).close()
