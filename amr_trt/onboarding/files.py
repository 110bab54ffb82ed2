"""A robot's parameter file, and our RViz layout and Nav2 keys with its topics and frames."""

import copy
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from amr_trt.core.files import shipped_folder
from amr_trt.core.options import read_yaml
from amr_trt.onboarding.inventory import FoundCamera, Inventory, Sampled
from amr_trt.onboarding.text import NOT_NAMES, Commented
from amr_trt.pipeline.config import CAMERA_OPTIONS
from amr_trt.scene.config import SCENE_OPTIONS
from amr_trt.sensors.camera.messages import base_topic
from amr_trt.sensors.lidar.messages import LASER_SCAN
from amr_trt.tasks.boxes.people import is_person

CONFIG, RVIZ = "perception.yaml", "perception.rviz"
NAV2 = ("nav2_humble.yaml", "nav2_jazzy.yaml")
_SAYS_NOTHING = re.compile(r"(image|colou?r|rgb|points|scan|cloud)(_.*)?|raw|rect")


class ChosenModel(NamedTuple):
    """`labels` are those of its boxes, and None if it has none."""

    name: str
    labels: tuple[str, ...] | None


class RobotFiles:
    """`outline` has `footprint` or `robot_radius_m`, if the user gave either."""

    def __init__(
        self, robot: Inventory, model: ChosenModel, namespace: str, outline: Mapping[str, Any]
    ) -> None:
        self._robot, self._model, self._namespace = robot, model, namespace
        names = _names([camera.image for camera in robot.cameras], "camera", ())
        self.cameras = dict(zip(names, robot.cameras, strict=True))
        self.lidars = dict(zip(_names(robot.lidars, "lidar", names), robot.lidars, strict=True))
        self._measuring = [name for name in self.cameras if self.measures(name)]
        # What each source of Nav2's marks is called there, and the start of its topics. Nav2 reads
        # a 2D lidar itself.
        self._marking = {name or "camera": name for name in self._measuring}
        for name, lidar in self.lidars.items() if self._measuring else ():
            if lidar.type != LASER_SCAN and robot.has_pose(lidar.frame):
                self._marking[name or "lidar"] = f"{name}/lidar".lstrip("/")
        self._text = text = Commented()
        text.comment("This robot's perception. docs/reference.md lists every other key.")
        for topic, reason in sorted(robot.left_out.items()):
            text.comment(f"Not used: {topic}. {reason}")
        with text.section("/**/preprocess", "ros__parameters"):
            self._sensors()
        with text.section("/**/inference", "ros__parameters"):
            text.comment("A shipped model's name, or a manifest's path from where the nodes start.")
            text.keys(model=model.name)
        with text.section("/**/postprocess", "ros__parameters"):
            self._scenes(outline)
            self._lidars()
        self.to_do = text.to_do

    def measures(self, camera: str) -> bool:
        return self._model.labels is not None and not self.cameras[camera].lacks

    def contents(self) -> dict[str, bytes]:
        """There are no Nav2 keys where nothing would publish what Nav2 then waits for."""
        files = {CONFIG: self._text.encoded(), RVIZ: _dumped(self._rviz())}
        for name in NAV2 if self._measuring else ():
            about = f"# Merge these keys into your Nav2 parameters. config/{name} explains them.\n"
            files[name] = about.encode() + _dumped(self._nav2(_shipped(name)))
        return files

    def _sensors(self) -> None:
        text = self._text
        if "" not in self.cameras:
            text.comment("Each name starts that camera's own topics.")
            text.keys(cameras=[*self.cameras])
        for name, camera in self.cameras.items():
            with text.section(*filter(None, [name])):
                text.comment(
                    "{} x {} pixels, in the frame `{}`.".format(
                        *camera.image.size, camera.image.frame
                    )
                )
                text.keys(topic=camera.image.topic)

    def _scenes(self, outline: Mapping[str, Any]) -> None:
        text, robot, labels = self._text, self._robot, self._model.labels
        if labels is None:
            text.ask("Add a detector to `models`. Tracks, obstacles and the speed limit need one.")
        text.comment("Whether each object keeps an ID from frame to frame.")
        text.keys(track=labels is not None)
        if robot.base_frame:
            text.comment("The robot's own frame, and the one that stands still.")
            text.keys(base_frame=robot.base_frame)
        text.keys(odom_frame=robot.odom_frame)
        for question in robot.to_do:
            text.ask(question)
        text.keys(**outline)
        if self._measuring and not outline:
            question = "Give the same `robot_radius_m` or `footprint` as Nav2's local costmap has."
            text.ask(question, robot_radius_m=0.3)
        if people := [*dict.fromkeys(filter(is_person, labels or ()))]:
            text.comment("The labels that slow the robot down.")
            text.keys(people_classes=people)
        elif self._measuring:
            text.ask(
                "No label is known to mean a person, so the robot does not slow down for people. "
                "Name one in `people_classes`, and turn `speed_limit` on."
            )
        for name, camera in self.cameras.items():
            with text.section(*filter(None, [name])):
                self._scene(name, camera, bool(people))

    def _scene(self, name: str, camera: FoundCamera, people: bool) -> None:
        text, on = self._text, self.measures(name)
        if camera.info_topic:
            text.keys(camera_info_topic=camera.info_topic)
        if camera.depth_topic:
            text.comment("Depth that is aligned to the picture.")
            text.keys(depth=True, depth_topic=camera.depth_topic)
        if camera.lacks:
            text.ask(f"{camera.image.topic}: {' '.join(camera.lacks)} Then turn its outputs on.")
        text.comment("Its outputs: points for Nav2, boxes in 3D, and a speed limit near people.")
        text.keys(obstacles=on, detections_3d=on, speed_limit=on and people)

    def _lidars(self) -> None:
        text = self._text
        if len(self.lidars) > 1:
            text.keys(lidars=[*self.lidars])
        for name, lidar in self.lidars.items():
            with text.section(*filter(None, [name])):
                if not (placed := self._robot.has_pose(lidar.frame)):
                    text.ask(
                        f"{lidar.topic}: TF has no pose for `{lidar.frame}`. Publish one, or set "
                        "`lidar_xyz_m` and `lidar_rpy_deg`. Then turn `lidar` on."
                    )
                text.comment("A lidar gives each box its range. The robot then stops if it fails.")
                text.keys(lidar=placed, lidar_topic=lidar.topic)

    def _topic(self, sensor: str, topic: str) -> str:
        return f"{self._namespace}{sensor and '/'}{sensor}{topic}"

    def _rviz(self) -> dict[str, Any]:
        layout, robot = _shipped(RVIZ), self._robot
        manager, own = layout["Visualization Manager"], robot.cameras[0].image.frame
        manager["Global Options"]["Fixed Frame"] = robot.odom_frame or robot.base_frame or own
        manager["Views"]["Current"]["Target Frame"] = robot.base_frame or own
        manager["Displays"] = [
            shown for display in manager["Displays"] for shown in self._displays(display)
        ]
        for lidar in robot.lidars:
            topic = {"Value": lidar.topic, "Depth": 1, "Reliability Policy": "Best Effort"}
            kind = f"rviz_default_plugins/{lidar.type.rpartition('/')[2]}"
            manager["Displays"].append(
                {"Class": kind, "Name": lidar.topic, "Enabled": True, "Topic": topic}
            )
        return layout

    def _displays(self, display: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """One for each sensor that publishes its topic."""
        if "Topic" not in display:
            yield display
        elif not (topic := display["Topic"]["Value"]).startswith("/floor"):
            names = {"/overlay": self.cameras, "/markers": self._measuring}
            for name in names.get(base_topic(topic), self._marking.values()):
                own = self._renamed(display, name)
                yield own | {"Name": f"{display['Name']} {name}".strip(), "Enabled": True}

    def _renamed(self, section: Any, sensor: str) -> Any:
        """A copy, with that sensor's name and the namespace in each topic."""
        if isinstance(section, dict):
            return {key: self._renamed(value, sensor) for key, value in section.items()}
        is_topic = isinstance(section, str) and section.startswith("/")
        return self._topic(sensor, section) if is_topic else copy.copy(section)

    def _nav2(self, keys: dict[str, Any]) -> dict[str, Any]:
        robot, sources = self._robot, self._marking
        for costmap in ("local_costmap", "global_costmap"):
            settings = keys[costmap][costmap]["ros__parameters"]
            layer, _ = settings.pop("camera_layer"), settings.pop("floor_layer")
            settings.update(self._renamed(settings, ""))
            layers = {
                _layer(source): self._renamed(layer, name) for source, name in sources.items()
            }
            at = settings["plugins"].index("camera_layer")
            settings["plugins"][at : at + 1] = layers
            settings |= layers
        monitor = keys["collision_monitor"]["ros__parameters"]
        cloud = monitor.pop("camera")
        monitor.update(self._renamed(monitor, ""), base_frame_id=robot.base_frame)
        monitor |= {"odom_frame_id": robot.odom_frame} if robot.odom_frame else {}
        monitor |= {source: self._renamed(cloud, name) for source, name in sources.items()}
        if "CameraApproach" in monitor:
            monitor["CameraApproach"]["sources_names"] = [*sources]
        scans = {name or "scan": s for name, s in self.lidars.items() if s.type == LASER_SCAN}
        monitor |= {name: {"type": "scan", "topic": scan.topic} for name, scan in scans.items()}
        monitor["observation_sources"] = [*scans, *sources]
        return keys


def _layer(source: str) -> str:
    """Nav2's own layers have names such as `static_layer`."""
    return f"{source}_layer" if source in ("camera", "lidar") else f"amr_trt_{source}_layer"


def _names(streams: list[Sampled], kind: str, taken: tuple[str, ...]) -> tuple[str, ...]:
    """From the parts of each topic that tell it from the others. An only one needs no name."""
    if len(streams) == 1:
        return ("",)
    paths = [base_topic(stream.topic).lower().split("/") for stream in streams]
    names: list[str] = []
    for path in paths:
        own = [part for part in path if not all(part in other for other in paths)]
        name = "_".join([part for part in own if not _SAYS_NOTHING.fullmatch(part)] or own)
        name = name.strip("_")[:50] or kind
        if not name[0].isalpha():
            name = f"{kind}_{name}"
        while name in (
            *names,
            *taken,
            *NOT_NAMES,
            *CAMERA_OPTIONS,
            *SCENE_OPTIONS,
            "lidar",
            "lidars",
        ):
            name += "_2" if kind in name else f"_{kind}"
        names.append(name)
    return tuple(names)


def _shipped(name: str) -> dict[str, Any]:
    return read_yaml(Path(shipped_folder("config"), name))


def _dumped(content: dict[str, Any]) -> bytes:
    return yaml.safe_dump(content, sort_keys=False).encode()
