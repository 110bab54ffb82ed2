"""`--start` and `--end` count from where the recording starts, whatever its clock did."""

import pytest

from amr_trt.sources.recording import open_recording
from sources.media import numbered
from support.bags import KINDS, TOPIC, Entry, image_message, make, numbers_in, write_bag

NOW = 1_700_000_000


def tenths(first_s, count=30):
    return [first_s + number / 10 for number in range(count)]


def bag_of(folder, kind, frames_s, others_s):
    def entry(topic, time_s, message):
        return Entry(topic, round(time_s * 1000) * 10**6, message)

    entries = [entry(TOPIC, s, image_message(numbered(n, 8, 8))) for n, s in enumerate(frames_s)]
    entries += [entry("/note", s, make("std_msgs/String", data="")) for s in others_s]
    return write_bag(folder / "bag", sorted(entries, key=lambda e: e.logged_ns), kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("frames_s", "others_s", "from_1_to_2_s"),
    [
        pytest.param(tenths(NOW), [0, 0], range(10, 20), id="latched at 0"),
        pytest.param(tenths(12), [0], range(10, 20), id="latched at 0, early in a simulation"),
        pytest.param(tenths(NOW), [0, 5, NOW - 3600], range(10, 20), id="several strays"),
        pytest.param(tenths(NOW), [2 * NOW], range(10, 20), id="in the future"),
        pytest.param([0, 0, 0, *tenths(NOW, 27)], [], range(13, 23), id="frames at 0"),
        pytest.param(tenths(40, 5) + tenths(NOW, 25), [], range(11, 21), id="the clock is set"),
        pytest.param(tenths(0), [], range(10, 20), id="it does start at 0"),
        pytest.param(tenths(NOW), [0, NOW - 0.5], range(5, 15), id="the camera starts late"),
    ],
)
def test_strays_do_not_move_an_excerpt(tmp_path, kind, frames_s, others_s, from_1_to_2_s):
    bag = bag_of(tmp_path, kind, frames_s, others_s)
    ranges_s = (0, 1), (1, 2), (2, None)
    parts = [numbers_in(open_recording(bag, "", *range_s)) for range_s in ranges_s]
    assert parts[1] == [*from_1_to_2_s]
    assert [*parts[0], *parts[1], *parts[2]] == numbers_in(open_recording(bag)) == [*range(30)]


@pytest.mark.parametrize("first_s", [0, NOW])
def test_a_slow_camera_s_frames_are_no_strays(tmp_path, first_s):
    bag = bag_of(tmp_path, "mcap", [first_s + 300 * number for number in range(5)], [])
    assert numbers_in(open_recording(bag, "", 500)) == [2, 3, 4]
