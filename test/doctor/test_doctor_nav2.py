"""The doctor's judgement of a robot's graph, which is made here from our own Nav2 files."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from geometry_msgs.msg import Twist, TwistStamped
from rclpy.parameter import Parameter

from amr_trt.core.options import read_yaml
from amr_trt.doctor.nav2 import judge_graph
from amr_trt.ros.probes.survey import Member, survey_graph
from support.checkout import ROOT
from support.robot import Robot

LOCAL, GLOBAL = "/local_costmap/local_costmap", "/global_costmap/global_costmap"
CONTROLLER, MONITOR, MUX, OURS = (
    "/controller_server",
    "/collision_monitor",
    "/twist_mux",
    "/postprocess",
)
LIMIT, CLOUD = "SpeedLimit", "PointCloud2"


def flat(content, prefix=""):
    result = {}
    for key, value in content.items():
        result |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return result


def twists(*topics):
    return {f"/{topic}": "Twist" for topic in topics}


def robot(distro="jazzy"):
    """As nav2_bringup joins the nodes, with what Nav2 declares where our files say nothing."""
    files = read_yaml(ROOT / f"config/nav2_{distro}.yaml")
    mux = flat(read_yaml(ROOT / "config/twist_mux.yaml")["/**/twist_mux"]["ros__parameters"])
    monitor = files["collision_monitor"]["ros__parameters"]
    controller = flat(files["controller_server"]["ros__parameters"])
    controller |= {"controller_plugins": ["FollowPath"], "FollowPath.vx_max": 0.3}
    costmaps = {}
    for path in (LOCAL, GLOBAL):
        name = path.split("/")[1]
        costmaps[path] = flat(files[name][name]["ros__parameters"]) | {
            "robot_radius": 0.3,
            "footprint": "[]",
            "footprint_padding": 0.01,
            "track_unknown_space": path == GLOBAL,
            "static_layer.plugin": "nav2_costmap_2d::StaticLayer",
        }
    zones = costmaps[GLOBAL]["speed_filter.speed_limit_topic"]
    inputs = twists(
        *(mux[key] for key in mux if key.startswith("topics") and key.endswith("topic"))
    )
    members = [
        Member(CONTROLLER, twists("cmd_vel_nav"), {"/speed_limit": LIMIT}, controller),
        Member(
            "/velocity_smoother",
            twists("cmd_vel" if distro == "humble" else "cmd_vel_smoothed"),
            twists("cmd_vel_nav"),
        ),
        Member(
            MONITOR,
            twists(monitor["cmd_vel_out_topic"]),
            twists(monitor["cmd_vel_in_topic"]) | {monitor["camera"]["topic"]: CLOUD},
        ),
        Member(MUX, twists("base/cmd_vel"), inputs | {"/motion_lock": "Bool"}, mux),
        Member("/base", twists("base/measured"), twists("base/cmd_vel")),
        Member("/rosbag2_recorder", {}, twists("cmd_vel_nav") | {"/motion_lock": "Bool"}),
        Member(LOCAL, parameters=costmaps[LOCAL]),
        Member(GLOBAL, {zones: LIMIT}, parameters=costmaps[GLOBAL]),
        Member(
            "/watchdog",
            {"/speed_limit": LIMIT, "/motion_lock": "Bool", "/healthy": "Bool"},
            dict.fromkeys(("/speed_limit", "/speed_limit/zones", "/speed_limit/people"), LIMIT),
        ),
        Member(
            OURS,
            {"/obstacles": CLOUD, "/wipe": CLOUD, "/speed_limit/people": LIMIT},
            parameters={"footprint": "", "robot_radius_m": 0.3, "people_min_percent": 15.0},
        ),
    ]
    return {member.path: member for member in members}


def complaints(members):
    findings = judge_graph(list(members.values()))
    assert all(finding.fix for finding in findings if finding.level in ("warn", "FAIL"))
    return [f"{f.level} {f.found} {f.fix}" for f in findings if f.level not in ("ok", "skip")]


@pytest.mark.parametrize("distro", ["humble", "jazzy"])
def test_our_own_files_pass(distro):
    findings = judge_graph(list(robot(distro).values()))
    assert [finding.level for finding in findings] == ["ok"] * 4


@pytest.mark.parametrize(
    ("node", "key", "value", "level", "words"),
    [
        (CONTROLLER, "progress_checker.required_movement_radius", 0.5, "FAIL", "0.45 m in 10 s"),
        (OURS, "front.people_min_percent", 3.0, "FAIL", "At 3%"),
        (GLOBAL, "camera_layer.combination_method", 2, "FAIL", "unmapped"),
        (LOCAL, "camera_layer.combination_method", 0, "FAIL", "other layers"),
        (LOCAL, "plugins", ["voxel_layer"], "FAIL", "No layer"),
        (LOCAL, "camera_layer.enabled", False, "FAIL", "No layer"),
        (GLOBAL, "camera_layer.marks.topic", "obstacles", "FAIL", "No layer"),
        (GLOBAL, "plugins", ["camera_layer", "static_layer"], "FAIL", "overwrites"),
        (LOCAL, "camera_layer.marks.max_obstacle_height", 0.0, "FAIL", "drops our points"),
        (LOCAL, "camera_layer.marks.expected_update_rate", 0.0, "FAIL", "falls silent"),
        (LOCAL, "camera_layer.wipe.topic", "/clearing", "warn", "keeps marks"),
        (LOCAL, "camera_layer.wipe.raytrace_max_range", 3.0, "warn", "keeps marks"),
        (GLOBAL, "camera_layer.old_marks.observation_persistence", 0.0, "warn", "keeps marks"),
        (GLOBAL, "camera_layer.rays.marking", True, "FAIL", "layer of its own"),
        (LOCAL, "track_unknown_space", True, "warn", "unknown space"),
        (LOCAL, "robot_radius", 0.35, "FAIL", "strands"),
        (LOCAL, "footprint_padding", 0.05, "FAIL", "strands"),
        (LOCAL, "footprint", "[[0.3,0.3],[0.3,-0.3],[-0.3,-0.3],[-0.3,0.3]]", "FAIL", "0.14 m"),
        (LOCAL, "footprint", "[[0.3", "warn", "corners"),
        (OURS, "robot_radius_m", 0.5, "FAIL", "further off"),
        (MUX, "locks.perception.timeout", 0.0, "FAIL", "dead watchdog"),
        (MUX, "topics.navigation.priority", 90, "FAIL", "not below our lock"),
    ],
)
def test_a_wrong_parameter(node, key, value, level, words):
    members = robot()
    members[node].parameters[key] = value
    (said,) = complaints(members)
    assert said.startswith(level) and words in said


@pytest.mark.parametrize(
    ("node", "side", "old", "new", "level", "words"),
    [
        (MUX, "subscribes", "/cmd_vel_safe", "/elsewhere", "FAIL", "writes /cmd_vel_safe"),
        (MUX, "subscribes", "/cmd_vel_safe", "/cmd_vel", "FAIL", "miss the collision monitor"),
        (MUX, "subscribes", "/cmd_vel_dock", "/cmd_vel", "FAIL", "miss the collision monitor"),
        (MUX, "subscribes", "/motion_lock", "/other/motion_lock", "FAIL", "hears /healthy or"),
        (MUX, "subscribes", "/cmd_vel_stop", "/elsewhere", "warn", "no zero"),
        (MUX, "publishes", "/base/cmd_vel", "/cmd_vel_out", "FAIL", "remap `cmd_vel_out`"),
        ("/base", "subscribes", "/base/cmd_vel", "/cmd_vel_safe", "FAIL", "-> /base hears"),
        (MONITOR, "subscribes", "/obstacles", "/scan", "FAIL", "does not read /obstacles"),
        (CONTROLLER, "subscribes", "/speed_limit", "/limit", "FAIL", "obeys /limit"),
        (CONTROLLER, "subscribes", "/speed_limit", "/speed_limit/people", "FAIL", "obeys"),
        (GLOBAL, "publishes", "/speed_limit/zones", "/speed_limit", "FAIL", "also writes"),
        (GLOBAL, "publishes", "/speed_limit/zones", "/global_costmap/z", "FAIL", "first slash"),
    ],
)
def test_a_wrong_topic(node, side, old, new, level, words):
    members = robot("humble")
    topics = getattr(members[node], side)
    topics[new] = topics.pop(old)
    (said,) = complaints(members)
    assert said.startswith(level) and words in said


@pytest.mark.parametrize(
    ("member", "level", "words"),
    [
        (Member("/teleop", twists("base/cmd_vel")), "warn", "past our stop"),
        (Member("/docking_server", twists("cmd_vel")), "warn", "cmd_vel_dock:=/cmd_vel"),
        (Member("/logger", {}, twists("cmd_vel_safe")), "warn", "If /logger drives"),
        (Member("/base", {}, {"/base/cmd_vel": "TwistStamped"}), "FAIL", "use_stamped"),
        (Member(LOCAL), "warn", "No parameters"),
        (Member(CONTROLLER, parameters={"use_sim_time": False}), "warn", "not configured"),
    ],
)
def test_another_node(member, level, words):
    (said,) = complaints(robot() | {member.path: member})
    assert said.startswith(level) and words in said


def test_a_stop_that_nobody_hears_without_nav2():
    members = robot()
    del members[CONTROLLER]
    assert not complaints(members)
    del members[MUX]
    (said,) = complaints(members)
    assert said.startswith("warn Nothing hears /healthy or /motion_lock")


def test_each_robot_of_a_fleet_is_judged_alone():
    def moved(topics, name):
        return {f"/{name}{topic}": kind for topic, kind in topics.items()}

    fleet = {}
    for name in ("a", "b"):
        for path, member in robot().items():
            given = {
                key: f"/{name}{value}" if str(value).startswith("/") else value
                for key, value in member.parameters.items()
            }
            sides = moved(member.publishes, name), moved(member.subscribes, name)
            fleet[f"/{name}{path}"] = Member(f"/{name}{path}", *sides, given)
    fleet[f"/b{LOCAL}"].parameters["robot_radius"] = 0.4
    (said,) = complaints(fleet)
    assert f"/b{LOCAL}" in said


def test_the_survey_reads_topics_and_parameters_past_one_with_no_value():
    with Robot() as real, ThreadPoolExecutor(1) as pool:
        real.node.create_publisher(Twist, "cmd_vel", 1)
        real.node.create_subscription(TwistStamped, "other", print, 1)
        real.node.declare_parameter("unset", Parameter.Type.DOUBLE)
        real.node.declare_parameter("plugins", ["a", "b"])
        path = f"{real.namespace}/robot"
        asked = pool.submit(survey_graph, 3, lambda member: member.path == path)
        real.until(asked.done)
    (member,) = (member for member in asked.result() if member.path == path)
    assert member.publishes[f"{real.namespace}/cmd_vel"] == "Twist"
    assert member.subscribes[f"{real.namespace}/other"] == "TwistStamped"
    assert member.parameters["plugins"] == ["a", "b"] and "unset" not in member.parameters


@pytest.mark.parametrize("name", ["", "top"])
def test_a_lidar_is_read_by_a_costmap_or_has_its_marks_judged(name):
    members, marks = robot(), f"/{name}/lidar/obstacles".replace("//", "/")
    members[OURS].publishes[marks] = CLOUD
    members[OURS].parameters[f"{name}.lidar_topic".lstrip(".")] = "scan"
    (said,) = complaints(members)
    assert said.startswith(f"warn No costmap reads /scan, or its marks on {marks}")
    members[LOCAL].subscribes["/scan"] = "LaserScan"
    assert not complaints(members)
    members[LOCAL].subscribes[marks] = CLOUD
    said = " ".join(complaints(members))
    assert f"No layer of {GLOBAL} marks {marks}" in said and f"does not read {marks}" in said
