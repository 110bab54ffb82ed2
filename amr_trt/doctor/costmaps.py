"""Whether Nav2's costmaps and collision monitor hold our marks, and lose them when we do."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.doctor.finding import SKIP, WARN, Finding, failure
from amr_trt.ros.probes.survey import Member
from amr_trt.scene.footprint import Footprint
from amr_trt.scene.records import MARK_HEIGHT_M

_CHECK = "costmaps"
_MERGE = "Merge the nav2_humble.yaml or nav2_jazzy.yaml that `amr-trt init` writes for your topics."
_MOST_OVER_M, _MOST_UNDER_M = 0.02, 0.05  # Nav2's padded outline, against ours.


class CameraOutputs(NamedTuple):
    node: Member
    obstacles: str

    def setting(self, key: str) -> Any:
        name, given = self.obstacles.split("/")[-2], self.node.parameters
        return given.get(f"{name}.{key}", given.get(key))

    @property
    def is_lidar(self) -> bool:
        return self.obstacles.endswith("/lidar/obstacles")

    @property
    def sweeps(self) -> str:
        """The topic that a lidar's marks come from."""
        usual, given = self.obstacles.removesuffix("/obstacles"), self.node.parameters
        topic = given.get(f"{usual.split('/')[-2]}.lidar_topic") or given.get("lidar_topic")
        return self.node.resolved(topic) if topic else usual


class _Source(NamedTuple):
    costmap: Member
    layer: str
    name: str

    def get(self, key: str) -> Any:
        return self.costmap.parameters.get(f"{self.layer}.{self.name}.{key}")

    @property
    def topic(self) -> str:
        return self.costmap.resolved(self.get("topic") or self.name)


def judge_costmaps(members: list[Member], cameras: list[CameraOutputs]) -> Iterator[Finding]:
    if not cameras:
        yield Finding(_CHECK, SKIP, "No postprocess node publishes `obstacles`.")
    read = {topic for member in members if "costmap" in member.name for topic in member.subscribes}
    for camera in cameras:
        if camera.is_lidar and camera.obstacles not in read:
            if camera.sweeps not in read:
                found = f"No costmap reads {camera.sweeps}, or its marks on {camera.obstacles}."
                yield Finding(_CHECK, WARN, found, "Add `lidar_layer`, as docs/lidar.md shows.")
            continue
        for member in members:
            if member.name in ("local_costmap", "global_costmap"):
                yield from _judge_costmap(member, camera)
            if member.name == "local_costmap" and not camera.is_lidar:  # It has a camera's outline.
                yield from _judge_footprint(member, camera)
            if member.name == "collision_monitor" and camera.obstacles not in member.subscribes:
                yield failure(_CHECK, f"{member.path} does not read {camera.obstacles}.", _MERGE)


def _judge_costmap(costmap: Member, camera: CameraOutputs) -> Iterator[Finding]:
    given = costmap.parameters
    sources = [
        _Source(costmap, layer, name)
        for layer in given.get("plugins", ())
        if given.get(f"{layer}.enabled", True)
        for name in given.get(f"{layer}.observation_sources", "").split()
    ]
    marking = [each for each in sources if each.get("marking") and each.topic == camera.obstacles]
    if not marking:
        yield failure(_CHECK, f"No layer of {costmap.path} marks {camera.obstacles}.", _MERGE)
    for marks in marking:
        beside = [each for each in sources if each.layer == marks.layer]
        yield from _judge_layer(marks)
        yield from _judge_clearing(marks, beside)


def _judge_layer(marks: _Source) -> Iterator[Finding]:
    given, layer = marks.costmap.parameters, marks.layer
    where = f"`{layer}` of {marks.costmap.path}"
    method = given.get(f"{layer}.combination_method", 1)
    if method != 1:
        effects = {0: "erases other layers' marks", 2: "drops our marks on unmapped cells"}
        found = f"{where} {effects.get(method, 'drops our marks')}."
        yield failure(_CHECK, found, f"Set its `combination_method` to 1; it is {method}.")
    for prefix in (layer, f"{layer}.{marks.name}"):
        low, high = (f"{prefix}.{end}_obstacle_height" for end in ("min", "max"))
        if not given.get(low, 0) < MARK_HEIGHT_M < given.get(high, 0):
            found = f"{where} drops our points, which lie {MARK_HEIGHT_M} m above the floor."
            yield failure(_CHECK, found, f"Set `{low}` to -100.0 and `{high}` to 100.0.")
    if marks.costmap.name == "local_costmap" and not marks.get("expected_update_rate"):
        fix = f"Set `{layer}.{marks.name}.expected_update_rate` to 0.5."
        yield failure(_CHECK, f"{where} does not notice a sensor that falls silent.", fix)
    for later in given["plugins"][given["plugins"].index(layer) :]:
        if "StaticLayer" in given.get(f"{later}.plugin", "") and not given.get("use_maximum"):
            yield failure(_CHECK, f"`{later}` overwrites {where}.", "List it first in `plugins`.")


def _judge_clearing(marks: _Source, beside: list[_Source]) -> Iterator[Finding]:
    where = f"`{marks.layer}` of {marks.costmap.path}"
    wipe = marks.topic.removesuffix("obstacles") + "wipe"
    erasers = [
        each
        for each in beside
        if each.get("clearing")
        and each.get("raytrace_max_range") > marks.get("obstacle_max_range")
        and not each.get("raytrace_min_range")
        and (
            each.topic == wipe
            or (
                each.topic == marks.topic
                and each.get("observation_persistence") > marks.get("observation_persistence")
            )
        )
    ]
    if not erasers:
        found = f"{where} keeps marks that we have dropped, until a ray happens to cross them."
        yield Finding(_CHECK, WARN, found, _MERGE)
        return
    if others := [each.topic for each in beside if each.get("marking") and each != marks]:
        found = f"{where} also holds the marks of {others[0]}, and erases them."
        yield failure(_CHECK, found, "Give each camera and lidar a layer of its own.")
    if marks.costmap.parameters.get("track_unknown_space") and wipe in (e.topic for e in erasers):
        found = f"{where} makes all unknown space near the robot free."
        yield Finding(_CHECK, WARN, found, "Use the `camera_layer` of our global costmap there.")


def _judge_footprint(costmap: Member, camera: CameraOutputs) -> Iterator[Finding]:
    """The collision monitor uses the local costmap's."""
    given = costmap.parameters
    text, radius_m = given.get("footprint", ""), given.get("robot_radius", 0.1)
    try:
        theirs = Footprint(text, radius_m).corners_m
    except UserError as error:
        yield Finding(_CHECK, WARN, f"In {costmap.path}, {error}", "Correct it.")
        return
    ours = Footprint(camera.setting("footprint") or "", camera.setting("robot_radius_m")).corners_m
    theirs = theirs + np.sign(theirs.round(6)) * given.get("footprint_padding", 0.0)
    turns = np.radians(np.arange(360))
    directions = np.stack([np.cos(turns), np.sin(turns)])
    over_m = (theirs @ directions).max(0) - (ours @ directions).max(0)
    fix = f"Give {camera.node.path} the same `footprint` or `robot_radius_m`, padding included."
    if over_m.max() > _MOST_OVER_M:
        found = f"The footprint of {costmap.path} reaches {over_m.max():.2f} m beyond ours"
        yield failure(_CHECK, f"{found}, and a mark between the two strands the robot.", fix)
    elif -over_m.min() > _MOST_UNDER_M:
        found = f"Our footprint reaches {-over_m.min():.2f} m beyond that of {costmap.path}"
        yield failure(_CHECK, f"{found}, so near marks seem further off than they are.", fix)
