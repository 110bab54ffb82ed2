"""Whether a running Nav2 takes our marks, limits and stop. Most of its mistakes are silent."""

from collections.abc import Iterator

from amr_trt.doctor.chain import judge_chain, judge_stop
from amr_trt.doctor.costmaps import CameraOutputs, judge_costmaps
from amr_trt.doctor.finding import OK, SKIP, WARN, Finding, failure
from amr_trt.ros.probes.survey import Member
from amr_trt.scene.config import SceneConfig

_ASKED = ("controller_server", "local_costmap", "global_costmap", "postprocess")
_OUR_NODES = ("preprocess", "inference", "postprocess", "watchdog")
_TOP_SPEEDS = ("desired_linear_vel", "vx_max", "max_vel_x", "v_linear_max")  # By controller.


def is_asked(member: Member) -> bool:
    return member.name in (*_ASKED, "twist_mux")


def judge_graph(members: list[Member]) -> list[Finding]:
    controllers = [member for member in members if member.name == "controller_server"]
    if not controllers:
        return [Finding("Nav2", SKIP, "No controller_server is running."), *judge_stop(members)]
    findings: list[Finding] = []
    for controller in controllers:
        # Robots that share a domain each keep to a namespace.
        others = tuple(
            f"{other.namespace}/"
            for other in controllers
            if not f"{controller.namespace}/".startswith(f"{other.namespace}/")
        )
        findings += _judge_robot(controller, [m for m in members if not m.path.startswith(others)])
    return findings


def _judge_robot(controller: Member, members: list[Member]) -> list[Finding]:
    if silent := [m.path for m in members if m.name in _ASKED and not m.parameters]:
        found = f"No parameters came from {', '.join(silent)}."
        return [Finding("Nav2", WARN, found, "Let it finish starting, and try again.")]
    if not _limit_topics(controller.subscribes):
        found = f"{controller.path} is not configured."
        return [Finding("Nav2", WARN, found, "Let Nav2 finish starting, or read its log.")]
    ours = [member for member in members if member.name == "postprocess"]
    cameras = [
        CameraOutputs(node, topic)
        for node in ours
        for topic, kind in node.publishes.items()
        if kind == "PointCloud2" and topic.endswith("/obstacles")
    ]
    judged = {
        "commands": judge_chain(controller, members),
        "speed limit": _judge_limit(controller, members, ours),
        "progress": _judge_progress(controller, ours),
        "costmaps": judge_costmaps(members, cameras),
    }
    return [
        finding
        for check, findings in judged.items()
        for finding in list(dict.fromkeys(findings))
        or [Finding(check, OK, f"No mistake found for {controller.path}.")]
    ]


def _limit_topics(topics: dict[str, str]) -> list[str]:
    return [topic for topic, kind in topics.items() if kind == "SpeedLimit"]


def _judge_limit(
    controller: Member, members: list[Member], ours: list[Member]
) -> Iterator[Finding]:
    check, (obeyed, *_) = "speed limit", _limit_topics(controller.subscribes)
    watchdogs = [member for member in members if member.name == "watchdog"]
    offered = [topic for node in watchdogs or ours for topic in _limit_topics(node.publishes)]
    if offered and obeyed not in offered:
        found = f"{controller.path} obeys {obeyed}, and our limit is on {offered[0]}."
        yield failure(check, found, f"Set its `speed_limit_topic` to {offered[0]}.")
    heard = {topic for member in members for topic in _limit_topics(member.subscribes)}
    sources = {topic for node in watchdogs for topic in _limit_topics(node.subscribes)}
    zones = max(sources - set(offered), default="")
    fix = f"Set its `speed_limit_topic` to {zones}, first slash included."
    if not zones:
        fix = "Start the watchdog, and send this limit to one of its `speed_sources`."
    for member in members:
        if member.name in _OUR_NODES:
            continue
        for topic in _limit_topics(member.publishes):
            if topic not in heard:
                yield failure(check, f"Nothing hears the limit of {member.path}, on {topic}.", fix)
            elif topic == obeyed and topic in offered:
                found = (
                    f"{member.path} also writes {topic}, and Nav2 obeys the last limit it heard."
                )
                yield failure(check, found, fix)


def _judge_progress(controller: Member, ours: list[Member]) -> Iterator[Finding]:
    given = controller.parameters
    lowest = [
        v for node in ours for k, v in node.parameters.items() if k.endswith("people_min_percent")
    ]
    percent = min(lowest, default=SceneConfig.people_min_percent)
    keys = [f"{name}.{key}" for name in given.get("controller_plugins", ()) for key in _TOP_SPEEDS]
    if not (speeds_mps := [given[key] for key in keys if key in given]):
        yield Finding("progress", SKIP, f"The top speed of {controller.path} is not known.")
        return
    speed_mps = min(speeds_mps) * percent / 100
    for key, radius_m in given.items():
        checker, _, last = key.rpartition(".")
        allowance_s = given.get(f"{checker}.movement_time_allowance", 0)
        if last == "required_movement_radius" and speed_mps * allowance_s <= radius_m:
            yield failure(
                "progress",
                f"At {percent:g}% the robot goes {speed_mps * allowance_s:.2f} m in "
                f"{allowance_s:g} s, and {controller.path} fails a goal under {radius_m:g} m.",
                f"Set `{key}` to {speed_mps * allowance_s / 3:.2f}.",
            )
