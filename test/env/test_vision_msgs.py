"""Our own declarations of vision_msgs must be the real types on the wire."""

import json
from pathlib import Path

import pytest
from ament_index_python import get_package_share_directory

# Of vision_msgs 4.1.1. It covers every type that Detection2DArray nests.
RELEASED_HASH = "RIHS01_214274120007f4a683866481336b70310268cfa107aebe9d594a6acf75bda968"


def test_detection_array_has_the_released_type_hash() -> None:
    path = Path(get_package_share_directory("vision_msgs"), "msg", "Detection2DArray.json")
    if not path.with_suffix(".idl").exists():
        pytest.fail(f"vision_msgs declares no Detection2DArray in {path.parent}")
    if not path.exists():
        pytest.skip("this ROS has no type hashes, which came after Humble")
    hashes = json.loads(path.read_text())["type_hashes"]
    by_name = {entry["type_name"]: entry["hash_string"] for entry in hashes}
    assert by_name["vision_msgs/msg/Detection2DArray"] == RELEASED_HASH
