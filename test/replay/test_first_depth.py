import numpy as np

from replay.drives import DEPTH
from support.bags import Entry, make
from support.transports import rvl


def test_the_first_depth_may_repeat_for_a_moment(drive):
    """As a simulator's does while the robot stands. It is RVL, and comes before the first frame."""
    first = []

    def held(entry):
        if entry.topic != DEPTH:
            return entry
        raw = entry.message
        first.append(rvl(raw.data.view(np.uint16).reshape(raw.height, -1)))
        fields = {"header": raw.header, "format": "16UC1; compressedDepth rvl", "data": first[0]}
        message = make("sensor_msgs/CompressedImage", **fields)
        return Entry(f"{DEPTH}/compressedDepth", entry.logged_ns - 7 * 10**7, message)

    assert drive("out", *drive.all, "--end", 0.15, input=drive.bag("held", held))[0] == 0
    assert [line["detections"][0]["placed_by"] for line in drive.lines("out")] == ["depth"] * 2
