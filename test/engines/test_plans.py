"""The cache holds bytes, so it is tested with any bytes."""

import logging
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import fields, replace

import pytest
from filelock import FileLock

from amr_trt.core.errors import UserError
from amr_trt.engines.plans import CachedPlan, PlanKey
from support.pipelines import eventually

KEY = PlanKey("a" * 64, "fp16", 3, "tensorrt 10.3.0", "Orin, sm_87, 8 SMs")


@pytest.fixture
def builds(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path))
    caplog.set_level(logging.INFO, "amr_trt")
    return []


def plan(builds, key=KEY, **options):
    def build(_):
        builds.append(key)
        return b"plan\n%d" % len(builds) * 1000

    return CachedPlan("../my model", key, build, **options)


def test_it_builds_once(builds, tmp_path):
    assert plan(builds).get() == plan(builds).get()
    assert len(builds) == 1 and plan(builds).path.parent == tmp_path / "engines"


@pytest.mark.parametrize("name", [field.name for field in fields(PlanKey)][:-1])
def test_any_change_of_key_rebuilds_and_says_which(builds, caplog, name):
    first = plan(builds).get()
    assert plan(builds, replace(KEY, **{name: getattr(KEY, name) * 2})).get() != first
    assert f"the cached plan is for {name} {getattr(KEY, name)}, not" in caplog.text
    assert plan(builds).get() == first


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"x"])
def test_a_damaged_plan_is_rebuilt(builds, caplog, damage):
    cached = plan(builds)
    cached.get()
    cached.path.write_bytes(damage(cached.path.read_bytes()))
    assert cached.get() == cached.get() and len(builds) == 2 and "is damaged" in caplog.text


def test_a_plan_that_tensorrt_refuses_is_rebuilt(builds, caplog):
    first = plan(builds).get()
    assert plan(builds).get(refused=(first, "bad tag")) != first and "bad tag" in caplog.text


def test_two_at_once_build_once(builds, caplog):
    building = threading.Event()

    def slow_build(_):
        building.set()
        eventually(lambda: "Waiting for it" in caplog.text)
        return b"the first"

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(CachedPlan("../my model", KEY, slow_build).get)
        building.wait()
        assert plan(builds).get() == first.result() == b"the first"


def test_the_wait_for_another_build_can_be_cancelled(builds):
    def cancel():
        raise UserError("cancelled")

    cached = plan(builds, guard=lambda: nullcontext(cancel))
    cached.path.parent.mkdir()
    with ThreadPoolExecutor(1) as pool, FileLock(cached.path.with_suffix(".lock")):
        assert isinstance(pool.submit(cached.get).exception(timeout=30), UserError)
    assert not builds


def test_a_cache_that_cannot_be_written_still_gives_the_plan(builds, tmp_path):
    (tmp_path / "engines").write_text("a file, which even root cannot write into")
    cached = plan(builds)
    assert cached.get() and "AMR_TRT_CACHE" in cached.not_saved


def test_a_full_cache_is_left_with_no_half_plan(builds):
    cached, limits = plan(builds), resource.getrlimit(resource.RLIMIT_FSIZE)
    logging.disable()  # pytest's own capture file is over the limit.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        built = cached.get()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        logging.disable(logging.NOTSET)
    assert built and "Free space" in cached.not_saved
    assert {path.suffix for path in cached.path.parent.iterdir()} <= {".lock"}


def test_every_build_is_guarded_and_no_load_is(builds):
    guarded = []
    cached = plan(builds, guard=lambda: guarded.append(len(builds)) or nullcontext(bool))
    first = cached.get()
    assert cached.get() == first and guarded == [0]
    assert cached.get(refused=(first, "too old")) != first and guarded == [0, 1]
