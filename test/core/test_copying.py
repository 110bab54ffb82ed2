"""A copy that two threads share."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from amr_trt.core import copying
from amr_trt.core.copying import TURNS, Copier, CopyHelper
from amr_trt.core.image import Image
from support.models import manifest
from support.networks import any_size
from support.pipelines import config, detect, found, frame

SHAPE = 601, 607, 3  # Large enough to share.


@pytest.fixture
def helper():
    with closing(CopyHelper()) as helper:
        yield helper


def asleep(given):
    """A helper that never wakes."""
    return SimpleNamespace(inbox=SimpleNamespace(put=given.append))


def check_copies(copier, rows, seed, frames=3 * TURNS):
    noise = np.random.default_rng(seed).integers(1, 200, SHAPE, np.uint8)
    for number in range(frames):
        source, target = noise + np.uint8(number % 50), np.zeros(SHAPE, np.uint8)
        copier.copy(Image.from_array(source), Image.from_array(target))
        wanted = source if rows is None else source * rows[:, None, None]
        assert np.array_equal(target, wanted), number


@pytest.mark.parametrize("rows", [None, np.arange(SHAPE[0]) % 5 < 2], ids=["all", "some"])
def test_both_ways_copy_the_rows_asked_for_and_no_others(helper, rows):
    check_copies(Copier(helper, rows), rows, seed=1)


def test_cameras_share_the_helper(helper):
    with ThreadPoolExecutor(3) as cameras:
        list(cameras.map(lambda seed: check_copies(Copier(helper, None), None, seed), range(3)))


def test_a_helper_that_wakes_late_delays_nothing_and_writes_nothing():
    given = []
    copier, target = Copier(asleep(given), None), np.zeros(SHAPE, np.uint8)
    for level in (1, 2):  # The second is shared.
        copier.copy(Image.from_array(np.full(SHAPE, level, np.uint8)), Image.from_array(target))
        assert (target == level).all()
    target[:] = 3
    given[0].finish()
    assert (target == 3).all()


def test_a_copy_waits_for_a_helper_that_has_begun(monkeypatch):
    begun, go_on, copyto = threading.Event(), threading.Event(), np.copyto

    def held_up(*arguments, **options):
        if threading.current_thread().name == "copy":
            begun.set()
            go_on.wait()
        else:
            begun.wait()
        copyto(*arguments, **options)

    source, target = np.ones(SHAPE, np.uint8), np.zeros(SHAPE, np.uint8)
    with closing(CopyHelper()) as helper, ThreadPoolExecutor(1) as camera:
        copier = Copier(helper, None)
        copier.copy(Image.from_array(source * 2), Image.from_array(target))
        monkeypatch.setattr(np, "copyto", held_up)
        copied = camera.submit(copier.copy, Image.from_array(source), Image.from_array(target))
        early = wait([copied], 0.2).done
        go_on.set()
        copied.result()
    assert not early and (target == 1).all()


def test_the_choice_follows_the_machine_and_not_one_stall(monkeypatch):
    monkeypatch.setattr(copying, "TRIAL_EVERY", 3 * TURNS)
    given = []
    copier = Copier(asleep(given), None)
    for takes_s, helped in (([10, 7], True), ([10, 9.5], False), ([10, 8], True)):
        turns = np.tile(takes_s, (TURNS, 1))
        turns[3, int(helped)] = 1000
        clock = iter(np.column_stack([0 * turns.ravel(), turns.ravel()]).ravel())
        monkeypatch.setattr(copying, "perf_counter", clock.__next__)
        check_copies(copier, None, seed=2)
        assert len(given) == TURNS * (1 + helped)
        given.clear()


def test_a_pipeline_finds_the_same_with_a_helper_and_ends_it(backend, tmp_path, monkeypatch):
    settings, results = config(manifest(any_size(tmp_path)), backend), []
    pictures = [np.zeros((768, 768, 3), np.uint8) for _ in range(11)]
    for number, picture in enumerate(pictures):
        picture[64 * number :][:64, 64 * number :][:, :64] = 255
    for helped in (False, True):
        monkeypatch.setattr(CopyHelper, "is_affordable", lambda helped=helped: helped)
        results.append([found(result) for result in detect(settings, map(frame, pictures * 4))])
    assert results[0] == results[1] and len(set(map(str, results[0]))) > 5
    assert "copy" not in [thread.name for thread in threading.enumerate()]
