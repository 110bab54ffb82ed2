"""Lost frames are counted, estimated or unknown."""

import numpy as np
import pytest

from amr_trt.ros.middleware.loss import LostFrames

PERIOD_NS = 33_333_333


def estimate(stamps_ns, was_idle=True):
    losses = LostFrames()
    for stamp_ns in stamps_ns:
        losses.add_stamped(int(stamp_ns), was_idle)
    assert losses.estimated
    return losses.count


def test_numbers_count_the_gaps_that_came_while_we_were_idle():
    losses = LostFrames()
    assert losses.count is None
    for sequence, was_idle, count in (7, True, 0), (10, True, 2), (15, False, 2):
        losses.add_numbered(sequence, was_idle)
        assert losses.count == count
    losses.restart()
    losses.add_numbered(100, True)
    assert losses.count == 2 and not losses.estimated


@pytest.mark.parametrize("share", [0, 0.02, 0.3, 0.6])
@pytest.mark.parametrize("seed", range(5))
def test_stamps_of_a_steady_camera_give_nearly_the_count(share, seed):
    random = np.random.default_rng(seed)
    numbers = np.flatnonzero(random.random(500) >= share)
    lost = numbers[-1] - numbers[0] + 1 - len(numbers)
    stamps_ns = (numbers + random.normal(0, 0.03, len(numbers))) * PERIOD_NS
    assert estimate(stamps_ns) == pytest.approx(lost, rel=0.15)


@pytest.mark.parametrize(
    "stamps_ns",
    [[0] * 50, range(0, 5 * PERIOD_NS, PERIOD_NS), np.cumsum([2, 3, 5, 7] * 20) * PERIOD_NS],
    ids=["unset", "few", "uneven"],
)
def test_stamps_that_tell_nothing_leave_it_unknown(stamps_ns):
    assert estimate(stamps_ns) is None


@pytest.mark.parametrize("jump", [-1000, 1000, 0.6])
def test_a_pause_a_clock_that_is_set_and_a_late_frame_are_no_loss(jump):
    numbers = np.arange(60.0)
    numbers[30:] += jump
    assert estimate(numbers * PERIOD_NS) == 0


def test_frames_that_a_newer_one_replaced_are_no_loss():
    assert estimate(np.delete(np.arange(60), [20, 30]) * PERIOD_NS, was_idle=False) == 0
