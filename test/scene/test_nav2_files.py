"""The shipped Nav2 and RViz files, against what a scene gives. test/nav2 runs them in Nav2."""

import pytest

from amr_trt.core.options import read_yaml
from amr_trt.scene.config import SCENE_OPTIONS, SceneConfig
from amr_trt.scene.records import MARK_HEIGHT_M
from support.checkout import ROOT

OURS = SceneConfig()
MUX = read_yaml(ROOT / "config/twist_mux.yaml")["/**/twist_mux"]["ros__parameters"]


@pytest.fixture(params=["humble", "jazzy"])
def content(request):
    return read_yaml(ROOT / f"config/nav2_{request.param}.yaml")


@pytest.mark.parametrize("costmap", ["local_costmap", "global_costmap"])
def test_nav2_would_keep_our_points_and_can_clear_every_mark(content, costmap):
    settings = content[costmap][costmap]["ros__parameters"]
    assert settings["plugins"][-2:] == ["camera_layer", "inflation_layer"]
    for layer in (settings["camera_layer"], settings["floor_layer"]):
        assert layer["combination_method"] == 1
        sources = [layer[name] for name in layer["observation_sources"].split()]
        for each in (layer, *sources):
            assert each["min_obstacle_height"] < MARK_HEIGHT_M < each["max_obstacle_height"]
        (marks,), (eraser, *_) = ([s for s in sources if s[job]] for job in ("marking", "clearing"))
        assert marks["obstacle_max_range"] < eraser["raytrace_max_range"]
        assert marks["expected_update_rate"] > 0 or costmap == "global_costmap"
        # Nav2 declares these as doubles, and refuses to start on a whole number.
        assert not [value for source in sources for value in source.values() if type(value) is int]
    assert settings["floor_layer"]["floor"]["obstacle_max_range"] < OURS.max_range_m
    camera = content["collision_monitor"]["ros__parameters"]["camera"]
    assert camera["min_height"] < MARK_HEIGHT_M < camera["max_height"]


def test_twist_mux_reads_the_monitor_and_lets_the_watchdogs_zero_past_its_lock(content):
    inputs = MUX["topics"]
    monitor = content["collision_monitor"]["ros__parameters"]
    assert inputs["navigation"]["topic"] == monitor["cmd_vel_out_topic"]
    lock = MUX["locks"]["perception"]["priority"]
    passing = [name for name in inputs if inputs[name]["priority"] >= lock]
    assert sorted(passing, key=lambda name: inputs[name]["priority"]) == ["stop", "joystick"]


def test_the_manual_has_every_option_and_every_topic_that_rviz_shows():
    manual = "".join(
        (ROOT / f"docs/{name}.md").read_text() for name in ("nav2", "topics", "reference")
    )
    displays = read_yaml(ROOT / "config/perception.rviz")["Visualization Manager"]["Displays"]
    topics = {display["Topic"]["Value"][1:] for display in displays if "Topic" in display}
    assert not [name for name in {*SCENE_OPTIONS, *topics} if f"`{name}`" not in manual]
