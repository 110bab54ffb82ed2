"""The shipped Nav2 and RViz files, against what a scene gives by default."""

import pytest

from amr_trt.frames.options import read_yaml
from amr_trt.scene.config import SCENE_OPTIONS, SceneConfig
from amr_trt.scene.records import MARK_HEIGHT_M
from support.checkout import ROOT

OURS = SceneConfig()


@pytest.mark.parametrize("costmap", ["local_costmap", "global_costmap"])
@pytest.mark.parametrize("distro", ["humble", "jazzy"])
def test_nav2_would_keep_our_points_and_can_clear_every_mark(distro, costmap):
    content = read_yaml(ROOT / f"config/nav2_{distro}.yaml")
    settings = content[costmap][costmap]["ros__parameters"]
    assert settings["plugins"][-2:] == ["camera_layer", "inflation_layer"]
    for layer in (settings["camera_layer"], settings["floor_layer"]):
        sources = [layer[name] for name in layer["observation_sources"].split()]
        for each in (layer, *sources):
            assert each["min_obstacle_height"] < MARK_HEIGHT_M < each["max_obstacle_height"]
        (marks,), (rays,) = ([s for s in sources if s[job]] for job in ("marking", "clearing"))
        assert marks["obstacle_max_range"] < rays["raytrace_max_range"] <= OURS.max_range_m
        assert marks["expected_update_rate"] > 0 or costmap == "global_costmap"
        # Nav2 declares these as doubles, and refuses to start on a whole number.
        assert not [value for source in sources for value in source.values() if type(value) is int]
    camera = content["collision_monitor"]["ros__parameters"]["camera"]
    assert camera["min_height"] < MARK_HEIGHT_M < camera["max_height"]


def test_the_manual_has_every_option_and_every_topic_that_rviz_shows():
    manual = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("nav2", "topics"))
    displays = read_yaml(ROOT / "config/perception.rviz")["Visualization Manager"]["Displays"]
    topics = {display["Topic"]["Value"][1:] for display in displays if "Topic" in display}
    assert not [name for name in {*SCENE_OPTIONS, *topics} if f"`{name}`" not in manual]
