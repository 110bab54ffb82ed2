from dataclasses import replace

import numpy as np
import pytest

from amr_trt.core.frame import Frame
from amr_trt.core.image import Image
from amr_trt.scene.tracking.config import ReuseConfig
from amr_trt.scene.tracking.reuse import Reuse
from amr_trt.sources.files import read_frames
from support.images import ALL, encode
from support.tracks import footage, reusing, score

MS = 10**6
FLOOR = np.full((242, 322, 3), 90, np.uint8)


def frame(stamp_ms, pixels=FLOOR):
    return Frame(Image.from_array(pixels), stamp_ms * MS)


def ages_ms(frames, failing=(), **settings):
    """0 for each frame that is given to the model."""
    reuse, ages = Reuse(ReuseConfig(**settings)), []
    for number, each in enumerate(frames):
        age_ns = reuse.reusable_age_ns(each)
        if age_ns is None and number not in failing:
            reuse.inferred(each)
        ages.append((age_ns or 0) // MS)
    return ages


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0] * 7),
        ({"infer_every": 1, "infer_on_change": 0.5}, [0] * 7),
        ({"infer_every": 3}, [0, 100, 200, 0, 100, 200, 0]),
        ({"infer_every": 100, "max_reuse_ms": 150}, [0, 100, 0, 100, 0, 100, 0]),
        ({"infer_on_change": 0.01}, [0, 100, 200, 300, 400, 500, 0]),
        ({"infer_on_change": 0.01, "infer_every": 2}, [0, 100, 0, 100, 0, 100, 0]),
    ],
)
def test_which_frames_of_a_still_scene_are_inferred(settings, expected):
    assert ages_ms(map(frame, range(0, 700, 100)), **settings) == expected


def test_a_chosen_frame_that_gives_no_result_does_not_count():
    frames = [frame(0), frame(10, FLOOR + 80), frame(20), frame(30)]
    assert ages_ms(frames, failing=[1], infer_on_change=0.01) == [0, 0, 0, 10]


def test_a_clock_that_stands_or_jumps_allows_no_reuse():
    stamps_ms = [900, 900, 910, 905, 0, 10, 5000]
    assert ages_ms(map(frame, stamps_ms), infer_every=100) == [0, 0, 10, 0, 0, 10, 0]


def test_another_size_or_a_reset_allows_no_reuse():
    assert ages_ms([frame(0), frame(10, FLOOR[:100])], infer_on_change=0.5) == [0, 0]
    reuse = Reuse(ReuseConfig(infer_every=5))
    reuse.inferred(frame(0))
    reuse.reset()
    assert reuse.reusable_age_ns(frame(10)) is None


def test_a_slow_change_adds_up_in_a_buffer_that_is_used_again():
    def fading(pixels):
        for step in range(5):
            pixels[:] = 10 * step
            yield frame(10 * step, pixels)

    assert ages_ms(fading(np.zeros((48, 64, 3), np.uint8)), infer_on_change=0.5) == [
        0,
        10,
        20,
        0,
        10,
    ]


@pytest.mark.parametrize(("encoding", "big_endian"), [*((e, False) for e in ALL), ("mono16", True)])
def test_an_object_is_a_change_and_noise_is_not_in_every_layout(encoding, big_endian):
    noisy = np.uint8(FLOOR + np.random.default_rng(0).normal(0, 4, FLOOR.shape))
    entered = FLOOR.copy()
    entered[180:, 290:, 1] = 160
    if encoding != "mono16" and not encoding.startswith(("rgb", "bgr", "bayer")):
        entered[180:, 290:] = 160  # Only the luma changes.
    images = [encode(p, encoding, 6, big_endian).image() for p in (FLOOR, noisy, entered)]
    frames = [Frame(image, 10 * MS * n) for n, image in enumerate(images)]
    assert ages_ms(frames, infer_on_change=0.01) == [0, 10, 0]


@pytest.mark.parametrize("encoding", ALL)
def test_a_tiny_image_is_sampled_too(encoding):
    images = [encode(FLOOR[:3, :3] + more, encoding).image() for more in (0, 0, 80)]
    frames = [Frame(image, 10 * MS * n) for n, image in enumerate(images)]
    assert ages_ms(frames, infer_on_change=1.0) == [0, 10, 0]


def test_on_real_footage_predicting_beats_repeating_the_last_boxes(shared):
    folder = shared / "tracking"
    shots = footage(folder / "det_frcnn.txt", folder / "gt.txt", 7)[:300]
    video = zip(shots, read_frames(folder / "vtest.avi"), strict=False)
    frames = (replace(each, stamp_ns=shot.stamp_ns) for shot, each in video)
    results, ages_ns = reusing(frames, shots, ReuseConfig(infer_on_change=0.02))
    assert 0.4 < (ages_ns > 0).mean() < 0.7 and ages_ns.max() <= 500 * MS
    inferred = np.maximum.accumulate(np.arange(len(shots)) * (ages_ns == 0))
    repeated = [results[index] for index in inferred]
    assert score(shots, results)["mota"] > score(shots, repeated)["mota"] + 0.05
