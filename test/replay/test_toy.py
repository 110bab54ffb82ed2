"""A task and a sensor that the package has never heard of, as a regression test."""

import json

import numpy as np
from rosbags.highlevel import AnyReader

from support.bags import PERIOD_NS, START_NS, Entry, header, image_entries, make, write_bag
from support.models import sonar_model

_LIMITS = "angle_min angle_max angle_increment time_increment scan_time range_min range_max"


def scans():
    for number in range(6):
        stamp_ns, ranges = START_NS + number * PERIOD_NS, np.full(16, 5, np.float32)
        ranges[number] = 1
        fields = {"ranges": ranges, "intensities": ranges[:0], **dict.fromkeys(_LIMITS.split(), 0)}
        yield Entry(
            "/sonar", stamp_ns, make("sensor_msgs/LaserScan", header=header(stamp_ns), **fields)
        )


def test_a_bag_is_stored_and_compared(replays):
    entries = [*scans(), *image_entries([np.zeros((8, 8, 3), np.uint8)])]
    bag = write_bag(replays.folder / "bag", sorted(entries, key=lambda e: e.logged_ns), "mcap")
    replays.model = sonar_model(replays.folder)
    lines = (replays.golden("--video", input=bag) / "detections.jsonl").read_text().splitlines()
    assert [json.loads(line)["data"] for line in lines] == [
        {"nearest": [0.75, n]} for n in range(6)
    ]
    assert replays.against(input=bag)[0] == 0

    replays.model = sonar_model(replays.folder, radius_m=0.5)
    code, verdict = replays.against(input=bag)
    assert code == 1 and "changed in 6 frames" in verdict["reasons"][0]
    assert "`nearest`" in verdict["reasons"][0]
    assert "reads sonar ranges" in replays("pictures")[1]


def test_the_mcap_has_the_tasks_own_topic_and_no_empty_boxes(replays):
    replays.model = sonar_model(replays.folder)
    out = replays.golden("--mcap", input=write_bag(replays.folder / "bag", scans(), "mcap"))
    with AnyReader([out / "detections.mcap"]) as reader:
        assert list(reader.topics) == ["/nearest"]
        connections, times_ns, data = zip(*reader.messages(), strict=True)
        points = [reader.deserialize(one, connections[0].msgtype).point for one in data]
    assert [(point.x, point.y) for point in points] == [(0.75, n) for n in range(6)]
    assert times_ns == tuple(START_NS + n * PERIOD_NS for n in range(6))
